"""Envs that nearly follow an interface work, or are refused by their real cause."""

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from mprunner import EpisodeRunner, MultiEpisodeRunner, SpaceMismatch, ThreadEnvironment, datasets
from mprunner.replay import ReplayBuffer
from mprunner.vector import ShmVectorEnv
from tests.envs import Counting, check_rollout, cycle
from tests.reference import assert_same, fields
from tests.vector.test_like_sync import run


class Simulator:
    __slots__ = ()

    def step(self):
        pass

    reset = step


class Simulating(Counting):
    def __init__(self):
        super().__init__()
        self.env = Simulator()


class Hooked(Counting):
    possible_agents, agent_iter = ("a",), None

    def sample_action(self):
        raise AssertionError

    def __call__(self):
        raise AssertionError


class Demanding(Counting):
    def reset(self, seed, options):
        return super().reset(seed=seed)


class Passing(gym.Wrapper):
    def reset(self, **keywords):
        return list(self.env.reset(**keywords))


class Detaching(Counting):
    def step(self, action):
        obs, *rest = super().step(action)
        return obs.view(type("Attached", (np.ndarray,), {"detach": None})), *rest


class Biased(spaces.Discrete):
    def seed(self, seed=None):
        self.coin = np.random.RandomState(seed)

    def sample(self, mask=None, probability=None):
        return np.int64(self.coin.rand() < 0.5)


def biased():
    env = Counting()
    env.action_space = Biased(2, seed=0)
    return env


def flagging(form):
    class Flagging(Counting):
        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            return obs, reward, form(terminated), form(truncated), info

    return Flagging


NEARLY = [Simulating, Hooked, Demanding, lambda: Passing(Demanding()), Detaching, biased]
NEARLY += [flagging(form) for form in (int, lambda flag: [flag], lambda flag: torch.tensor([flag]))]


@pytest.mark.parametrize("make", [*NEARLY, lambda: ThreadEnvironment(Demanding).as_gymnasium()])
def test_it_works_as_the_plain_env_does(make, tmp_path):
    with MultiEpisodeRunner(make) as runner, MultiEpisodeRunner(Counting) as plain:
        assert_same(fields(runner.rollout(cycle, 20)), fields(plain.rollout(cycle, 20)))
        check_rollout(runner.rollout("random", 20))
        runner.set_attr("length", 2)
        runner.set_attr("new", 1)
        assert runner.evaluate("random", 3).lengths.tolist() == [2, 2, 2]
        with pytest.warns(RuntimeWarning, match="cannot be rebuilt from its spec") as warned:
            assert len(datasets.record(runner, "random", "near-v0", episodes=2, root=tmp_path)) == 2
        assert len(warned) == 1
    with ShmVectorEnv([make] * 2) as envs:
        both = envs, SyncVectorEnv([Counting] * 2)
        assert_same(*([one.reset(seed=0), *(one.step(np.ones(2, int)) for _ in range(20))] for one in both))


def test_a_reset_without_a_seed_may_return_an_info():
    class Unseeded(Counting):
        def reset(self):
            self.t = 0
            return self.observe(self.np_random.random()), {}

    assert_same(*(fields(EpisodeRunner(Unseeded(), seed=1).collect(cycle, store=True)) for _ in range(2)))


@pytest.mark.parametrize("policy", ["random", cycle])
@pytest.mark.parametrize(
    "flags", [(False, False), [False, True], {"__all__": False}, np.zeros(2, bool), torch.zeros(2)]
)
def test_several_flags_are_refused(flags, policy):
    with MultiEpisodeRunner(flagging(lambda _: flags), n_runners=1) as runner:  # noqa: SIM117
        with pytest.raises(SpaceMismatch, match="env 0: terminated: expected one bool"):
            runner.rollout(policy, 2)


def test_pettingzoo_without_possible_agents_is_refused():
    class Open(pettingzoo.ParallelEnv):
        observation_space = action_space = lambda self, agent: spaces.Discrete(2)

    with pytest.raises(TypeError, match="expected a PettingZoo env with possible_agents"):
        MultiEpisodeRunner(Open)


class Empty(gym.Env):
    observation_space = spaces.Dict(none=spaces.Box(0, 1, (0, 3)), t=spaces.Discrete(9), nothing=spaces.Dict())
    action_space = spaces.Tuple([spaces.Box(0, 1, (0,)), spaces.Discrete(2)])

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {"none": np.zeros(0)}

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t == 3, False, {"none": np.zeros(0)}

    def observe(self):
        return {"none": np.zeros((0, 3), np.float32), "t": self.t, "nothing": {}}


@pytest.mark.parametrize("options", [{}, {"inference": "central"}])
def test_entries_of_size_0(options):
    def policy(obs):
        return {"action": (np.zeros((len(obs["t"]), 0), np.float32), obs["t"] % 2), "extra": obs["none"]}

    with MultiEpisodeRunner(Empty, info_keys=["none"], envs_per_runner=2, **options) as runner:
        for _ in range(3):
            batch = runner.rollout(policy, 3).flat().torch()
            assert (batch.obs["none"].shape, batch.info["none"].shape) == ((12, 0, 3), (12, 0))
            assert runner.rollout("random", 3, next_obs=False).flat().next_obs["none"].shape == (12, 0, 3)
        for steps in (2, 2, 2, None):
            assert runner.collect(policy, steps, store=True)[1].extras["extra"].shape == (steps or 3, 0, 3)
            runner.reset()
        assert next(runner.episodes(policy, 1)).obs["none"].shape == (4, 0, 3)
        buffer = ReplayBuffer(99, runner.observation_space, runner.action_space)
        runner.fill(buffer, policy, 5)
        runner.load_state_dict(runner.state_dict())
        assert buffer.sample(4).next_obs["none"].shape == (4, 0, 3)
    assert_same(run(ShmVectorEnv([Empty] * 3), 9), run(SyncVectorEnv([Empty] * 3), 9))


class Narrowing(Counting):
    """Only one action is legal. It says so by a new space, or by changing the old one."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def observe(self, action):
        if self.how == "in place":
            self.action_space.n, self.action_space.start = np.int64(2), np.int64(10 * self.t)
        else:
            self.action_space = self.how(2, start=10 * self.t)
        return super().observe(action)


@pytest.mark.parametrize("how", ["in place", spaces.Discrete, type("Own", (spaces.Discrete,), {})])
def test_random_follows_the_action_space(how):
    with MultiEpisodeRunner(lambda: Narrowing(how)) as runner:
        runner.rollout("random", 2)
        state, batch = runner.state_dict(), runner.rollout("random", 40)
        assert set((batch.action - 10 * batch.obs[..., 2]).flat) == {0, 1}
        runner.load_state_dict(state)
        assert_same(runner.rollout("random", 40).action, batch.action)
        first, _, again = runner.episodes("random", 3, seed=[4, 5, 4])
        assert_same(again.action, first.action)


def test_random_follows_a_part_of_the_action_space():
    class Shrinking(Counting):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Dict(key=spaces.Discrete(50))

        def step(self, action):
            self.action_space["key"] = spaces.Discrete(2)
            return super().step(action["key"])

    with MultiEpisodeRunner(Shrinking) as runner:
        assert set(runner.rollout("random", 30).action["key"][1:].flat) == {0, 1}


def test_an_equal_space_keeps_the_stream():
    class Renewing(Counting):
        def observe(self, action):
            self.action_space = spaces.Discrete(3)
            return super().observe(action)

    with MultiEpisodeRunner(Renewing) as runner, MultiEpisodeRunner(Counting) as plain:
        assert_same(runner.rollout("random", 30).action, plain.rollout("random", 30).action)


class Elimination(pettingzoo.AECEnv):
    """Three take turns. The first move ends the last of them, who is retired only when its turn comes."""

    possible_agents = ("a", "b", "c")
    observation_space = action_space = lambda self, agent: spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = list(self.possible_agents), "a", 0
        self.rewards, self.infos = dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)

    def observe(self, agent):
        return 0

    def step(self, action):
        agent = self.agent_selection
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        if action is None:
            self.agents.remove(agent)
            del self.terminations[agent]
        else:
            self.moves += 1
            self.terminations |= {1: {"c": True}, 5: {"a": True, "b": True}}.get(self.moves, {})


@pytest.mark.parametrize(
    ("max_steps", "rows"), [(9, {"a": [4], "b": [4], "c": [0]}), (3, {"a": [2], "b": [2], "c": [0]})]
)
def test_an_agents_end_is_flagged_on_one_row(max_steps, rows):
    with MultiEpisodeRunner(Elimination, max_steps, n_runners=1) as runner:
        done = runner.rollout("random", min(max_steps, 5)).done
    assert {agent: np.flatnonzero(column).tolist() for agent, column in done.items()} == rows


def test_max_steps_ends_the_agents_that_wait_for_their_turn():
    class Peaceful(Elimination):
        def step(self, action):
            self.moves = 9
            super().step(action)

    with MultiEpisodeRunner(Peaceful, max_steps=2, n_runners=1) as runner:
        truncated = runner.rollout("random", 4).truncated
    assert [np.flatnonzero(column).tolist() for column in truncated.values()] == [[1, 3]] * 3
