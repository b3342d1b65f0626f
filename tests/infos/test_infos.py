"""Infos are the same at any number of runners, whatever their values do."""

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from mprunner import EpisodeRunner, MultiEpisodeRunner
from mprunner.multi import collector_of
from tests.envs import Counting, cycle
from tests.vector.envs import assert_same

VALUES = {
    "a number or None": lambda tag, t: None if tag == 2 and t == 2 else 1.5,
    "an int or a float": lambda tag, t: 0.5 if tag == 3 else t,
    "None, then a dict": lambda tag, t: {"score": tag} if tag == 1 and t == 3 else None,
    "a number or a dict": lambda tag, t: {"inner": {"t": t}} if tag == 4 else t,
    "a shape for each env": lambda tag, t: np.arange(tag - 1),
    "changing shapes": lambda tag, t: np.ones(t if tag == 1 else 2, np.float32),
    "large and unlike": lambda tag, t: np.full(9000 + tag % 2, t),
    "text or a number": lambda tag, t: "é" if tag == 2 else t,
    "new keys": lambda tag, t: {f"id{tag}-{t}": t, 7: True},
}


class Telling(Counting):
    def __init__(self, value):
        super().__init__(length=4)
        self.value = value

    def reset(self, *, seed=None, options=None):
        obs, _ = super().reset(seed=seed)
        return obs, {"x": self.value(self.tag, 1 + self.episode % 4)}

    def step(self, action):
        return *super().step(action)[:4], {} if self.t == 1 else {"x": self.value(self.tag, self.t)}


def value_at(info, key, index):
    value = info[key]
    if isinstance(value, dict):
        return {
            name: value_at(value, name, index) for name in value if f"_{name}" in value and value[f"_{name}"][index]
        }
    return value[index]


def collected(value, n_runners):
    layout = {"n_runners": n_runners, "envs_per_runner": 4 // n_runners, "n_workers": min(2, n_runners)}
    with MultiEpisodeRunner(lambda: Telling(value), info_keys=["x", "never"], **layout) as runner:
        results = [runner.rollout(cycle, 6) for _ in range(4)]
        spaces = runner.observation_space, runner.action_space
        histories = runner.collect(cycle, store=True)
        results += [*histories, EpisodeRunner.merge_histories(*spaces, *[one.copy() for one in histories])]
        return [*results, EpisodeRunner.merge_histories(*spaces, *histories)]


@pytest.mark.parametrize("case", VALUES)
def test_any_number_of_runners_gives_the_same_infos(case):
    results, *others = (collected(VALUES[case], n_runners) for n_runners in (1, 2, 4))
    for other in others:
        assert_same([(one.info, one.reset_info) for one in other], [(one.info, one.reset_info) for one in results])
    assert_same(results[-2].info, results[-1].info)
    for batch in results[:4]:
        assert not batch.info["_never"].any()
        for index in np.ndindex(batch.first.shape):
            tag, episode, t, _ = batch.next_obs[index].astype(int)
            for info, has_it, time in ((batch.info, t > 1, t), (batch.reset_info, t == 1, 1 + episode % 4)):
                expected = VALUES[case](tag, time) if has_it else None
                if info["_x"][index]:
                    assert has_it
                    np.testing.assert_equal(value_at(info, "x", index), expected)
                else:
                    assert expected is None


def test_none_beside_dicts_counts_as_absent():
    info = collected(VALUES["None, then a dict"], 2)[0].info
    assert info["x"]["score"][info["_x"]].tolist() == [1]


def test_room_is_kept_only_for_keys_that_come_again():
    class Ordering(Counting):
        orders = 0

        def step(self, action):
            self.orders += 1
            return *super().step(action)[:4], {"orders": {f"id{self.orders}": 1.0, "open": 2}}

    with MultiEpisodeRunner(Ordering, n_runners=1, info_keys=["orders"]) as runner:
        for _ in range(40):
            assert len(runner.rollout(cycle, 5).info["orders"]) == 12
        assert {key[2] for room in collector_of(runner).layouts.values() for key in room.optional if len(key) > 3} == {
            "open"
        }


def seen_at_reset(tag, episode):
    return np.array([tag, episode])


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_reset_info_lies_beside_the_first_observation(mode):
    def make(count=None):
        return SyncVectorEnv([make] * count, autoreset_mode=mode) if count else Telling(seen_at_reset)

    options = {"envs_per_runner": 2, "native": mode is not None, "info_keys": ["x"]}
    with MultiEpisodeRunner(make, **options) as runner, MultiEpisodeRunner(make, base_seed=9, **options) as other:
        for steps in (4, 1, 3, 2, 9):
            other.load_state_dict(runner.state_dict())
            for batch in (runner.rollout(cycle, steps), other.rollout(cycle, steps, next_obs=False).flat()):
                assert_same(batch.reset_info["_x"], batch.first)
                if batch.first.any():
                    tags, episodes = batch.obs[batch.first][:, :2].T
                    assert batch.reset_info["x"][batch.first].tolist() == np.stack([tags, 1 + episodes % 4], 1).tolist()


def test_an_episode_has_one_row_of_it():
    with MultiEpisodeRunner(lambda: Telling(seen_at_reset), envs_per_runner=2, info_keys=["x"]) as runner:
        for episode in runner.episodes(cycle, 3):
            assert episode.torch().reset_info["x"].tolist() == [[episode.seed % 1000, 1]]
            assert episode.reset_info["_x"].tolist() == [True]
