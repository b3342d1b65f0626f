"""The check before `record`."""

import gymnasium as gym
import pytest

from mprunner import MultiEpisodeRunner, datasets
from tests.envs import Counting, cycle

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be rebuilt from its spec")


class Drifting(gym.ObservationWrapper):
    seen = 0

    def observation(self, obs):
        self.seen += 1
        return obs + self.seen


class Strict(gym.Wrapper):
    """Refuses a reset in an episode that has had a step."""

    playing = False

    def reset(self, **kwargs):
        assert not self.playing, "too early"
        return super().reset(**kwargs)

    def step(self, action):
        result = super().step(action)
        self.playing = not any(result[2:4])
        return result


@pytest.mark.parametrize(
    ("wrapper", "words"), [(Drifting, "Drifting remembers"), (Strict, "could not check.*too early")]
)
def test_record_warns_and_goes_on(wrapper, words, tmp_path):
    with (
        MultiEpisodeRunner(lambda: gym.wrappers.TimeLimit(wrapper(Counting(7)), 9)) as runner,
        pytest.warns(RuntimeWarning, match=words),
    ):
        assert datasets.record(runner, cycle, "probed-v0", episodes=3, root=tmp_path).total_steps == 21
