"""A step that relies on the layout of earlier ones gives what a full check gives, also when that layout changes."""

import array

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec

from mprunner import MultiEpisodeRunner, Policy, SpaceMismatch, accelerate
from tests.reference import assert_same, fields

SHARED = np.zeros(3, np.int8)


def zeros(obs, **_):
    return np.zeros(len(obs["a"] if isinstance(obs, dict) else obs), int)


class Ticking(gym.Env):
    """Shows `(t, seed)`, in the form that `change` gives it on step 5."""

    observation_space, action_space = gym.spaces.Box(0, 99, (2,)), gym.spaces.Discrete(3)

    def __init__(self, change=None):
        self.change = change

    def reset(self, *, seed=None, options=None):
        self.t, self.number = -1, self.number if seed is None else seed
        return self.step(0)[::4]

    def step(self, action):
        self.t += 1
        return self.shown(np.array([self.t, self.number], np.float32)), 0.0, False, False, self.info()

    def shown(self, obs):
        return self.change(obs) if self.change and self.t == 5 else obs

    def info(self):
        return {}


class InDict(Ticking):
    observation_space = gym.spaces.Dict(a=Ticking.observation_space, b=Ticking.observation_space)

    def shown(self, obs):
        return super().shown({"b": obs + 1, "a": obs})


class Masking(Ticking):
    """All envs write their masks into one array."""

    def shown(self, obs):
        return obs

    def info(self):
        SHARED[:] = np.arange(3) != (self.t + self.number) % 3
        return {"action_mask": super().shown(SHARED)}


def roll(env, policy=zeros):
    with MultiEpisodeRunner(env, n_runners=1, envs_per_runner=2, n_workers=0, base_seed=0) as runner:
        return runner.rollout(policy, 10)


EXPECTED = np.array([[[t, 1], [t, 2]] for t in range(10)], np.float32)
FORMS = [list, np.float64, np.int32, torch.tensor, lambda x: x.astype(">f4"), lambda x: x.repeat(2)[::2]]


@pytest.mark.parametrize("change", [*FORMS, lambda x: array.array("f", x)])
def test_an_observation_in_another_form_has_the_same_values(change):
    assert_same(roll(lambda: Ticking(change)).obs, EXPECTED)
    batch = roll(lambda: InDict(lambda obs: obs | {"b": change(obs["b"])}))
    assert_same(batch.obs, {"a": EXPECTED, "b": EXPECTED + 1})


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (Ticking, lambda obs: obs[:1]),
        (Ticking, lambda obs: obs[None]),
        (Ticking, lambda obs: obs.tobytes()),
        (InDict, lambda obs: obs | {"c": obs["a"]}),
        (InDict, lambda obs: {"a": obs["a"], "c": obs["b"]}),
    ],
)
def test_a_wrong_observation_is_refused_without_an_unrelated_cause(kind, change):
    with pytest.raises(SpaceMismatch, match="obs") as caught:
        roll(lambda: kind(change))
    assert caught.value.__cause__ is None
    assert caught.value.__suppress_context__


@pytest.mark.parametrize("change", [None, *FORMS, lambda x: x.astype(bool)])
def test_each_env_has_its_own_mask_in_any_form(change):
    masks = roll(lambda: Masking(change), Policy(zeros).with_inputs("action_mask")).inputs["action_mask"]
    assert_same(masks[1:], np.arange(3) != EXPECTED.sum(-1, keepdims=True)[1:] % 3)


def test_a_mask_with_another_number_is_refused_on_any_step():
    with pytest.raises(SpaceMismatch, match="found 2"):
        roll(lambda: Masking(lambda mask: mask * np.int8(2)), Policy(zeros).with_inputs("action_mask"))


def test_an_env_may_read_and_change_its_own_time_limit():
    class Extending(Ticking):
        def step(self, action):
            if self.t >= 0:
                assert self.limit._elapsed_steps == self.t
                self.limit._max_episode_steps += self.t == 0
            return super().step(action)

    def make():
        env = gym.make(EnvSpec("Extending-v0", Extending, max_episode_steps=3))
        env.unwrapped.limit = env
        return env

    with MultiEpisodeRunner(make, n_runners=1, base_seed=0) as runner:
        lengths = [runner.rollout(zeros, 20).episode_lengths.tolist() for _ in range(3)]
    assert lengths == [[4, 5, 6], [7, 8, 9], [10, 11]]


def test_an_accelerated_policy_has_each_calls_weights_from_the_first_step():
    network = torch.nn.Linear(3, 1)
    policy = accelerate(network)
    with MultiEpisodeRunner("Pendulum-v1", n_runners=2, n_workers=1) as runner:
        for steps in [3, 1, 1, 2] * 10:
            network.bias.data += 0.05
            batch = runner.rollout(policy, steps).torch()
            assert torch.allclose(batch.action, network(batch.obs), atol=1e-5)


def test_short_episodes_that_share_a_lease_equal_those_that_do_not():
    def policy(obs, prev_action):
        return {"action": np.random.randint(2, size=len(obs)), "seen": obs * 2}

    def play(**options):
        def make():
            return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))

        with MultiEpisodeRunner(make, envs_per_runner=6, info_keys=[("episode", "l")], **options) as runner:
            return list(runner.episodes(Policy(policy).with_inputs("prev_action"), 40, seed=3))

    joined, apart = play(), play(max_bytes=1 << 20)
    assert_same(list(map(fields, joined)), list(map(fields, apart)))
    assert len({id(episode.obs.base) for episode in joined}) < len({id(episode.obs.base) for episode in apart}) == 40
