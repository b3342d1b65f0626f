"""Envs and policies whose bits do not depend on the CPU type: they use integers and uniform draws alone.

Stored checkpoints and modules name the classes here, so none of them may be renamed or changed.
"""

import random

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.utils import EzPickle
from gymnasium.vector import SyncVectorEnv

from mprunner import BaseLearner, Policy, RunningNorm, ThreadEnvironment

try:
    from pettingzoo import ParallelEnv
except ModuleNotFoundError:  # in `make check`, which leaves out the envs with many agents
    ParallelEnv = object


class Dice(gym.Env):
    """Observes a draw from its own generator, one from each global one, its step and its last action."""

    level = 0

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(0, 999, (6,), np.float32), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, int(self.np_random.integers(2, 9))
        return self.observe((options or {}).get("start", 0)), {"length": self.length}

    def step(self, action):
        self.t += 1
        over, odd = self.t >= self.length, self.length % 2 == 1
        info = {"t": self.t} | ({"deep": {"half": self.t / 2}} if self.t % 2 else {})
        return self.observe(action), self.t / 4 + self.level, over and odd, over and not odd, info

    def observe(self, action):
        shared = [np.random.randint(999), random.randrange(999), int(torch.randint(999, ()))]
        return np.array([self.np_random.integers(999), *shared, self.t, action], np.float32)


class Unsaveable(Dice, EzPickle):
    def __init__(self):
        Dice.__init__(self)
        EzPickle.__init__(self)


class Mixed(Dice):
    """Observes every kind of space, and takes a text."""

    def __init__(self):
        box = spaces.Box(0, 9, (2,), np.int64)
        self.observation_space = spaces.Dict(
            fixed=spaces.Tuple([box, spaces.Discrete(4)]),
            graph=spaces.Graph(box, spaces.Discrete(3)),
            one=spaces.OneOf([box, spaces.Discrete(2)]),
            runs=spaces.Sequence(box, stack=True),
            text=spaces.Text(9, min_length=0, charset="aé漢"),
        )
        self.action_space = spaces.Dict(key=spaces.Discrete(3), say=spaces.Text(3, charset="xy"))

    def observe(self, action):
        rows = self.np_random.integers(9, size=(self.t + 1, 2))
        links = np.zeros((self.t, 2), np.int32)
        return {
            "fixed": (rows[0], self.t % 4),
            "graph": spaces.GraphInstance(rows, rows[1:, 0] % 3, links),
            "one": (0, rows[0]) if self.t % 2 else (1, 1),
            "runs": rows[1:],
            "text": "aé漢"[: self.t % 4] * (len(action["say"]) if isinstance(action, dict) else 1),
        }


class Old:
    """Old Gym's interface."""

    observation_space, action_space = spaces.Discrete(99), spaces.Discrete(3)

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        return int(self.rng.integers(99))

    def step(self, action):
        return int(self.rng.integers(99)), float(action), bool(self.rng.random() < 0.2), {}

    def render(self):
        pass

    def close(self):
        pass


class Pair(ParallelEnv):
    """Two agents with action masks, of which the first leaves early."""

    possible_agents = ("short", "long")

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Discrete(99), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.t, self.agents, self.length = 0, list(self.possible_agents), int(self.rng.integers(3, 6))
        return self.observe(), {agent: {} for agent in self.agents}

    def observe(self):
        mask = np.roll(np.array([1, 1, 0], np.int8), self.t)
        return {agent: {"observation": int(self.rng.integers(99)), "action_mask": mask} for agent in self.agents}

    def step(self, actions):
        self.t += 1
        obs, present = self.observe(), self.agents
        ended = {agent: self.t >= (2 if agent == "short" else self.length) for agent in present}
        self.agents = [agent for agent in present if not ended[agent]]
        rewards = {agent: float(actions[agent]) for agent in present}
        return obs, rewards, ended, dict.fromkeys(present, False), {agent: {} for agent in present}


def on_a_thread():
    return ThreadEnvironment(Old).as_gymnasium()


def monitored():
    return gym.wrappers.RecordEpisodeStatistics(Dice())


def native(count, mode):
    return SyncVectorEnv([Dice] * count, autoreset_mode=mode)


class Noisy:
    """Draws from a generator of its own and from the global ones, and has extras."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, obs):
        noise = self.rng.integers(9, size=len(obs)) + np.random.randint(9, size=len(obs)) + random.randrange(9)
        return {"action": (obs[:, 0].astype(np.int64) + noise) % 3, "noise": noise}


def shared_noise(obs):
    """Draws from the global generators alone, as a policy for central inference must to be repeatable."""
    noise = np.random.randint(9, size=len(obs)) + torch.randint(9, (len(obs),)).numpy()
    return {"action": noise % 3, "more": {"noise": noise}}


class Recurrent(torch.nn.Module):
    """Its state is batched on the second axis, as an LSTM's is."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(2.0))

    def initial_state(self, count):
        return torch.zeros(2, count), {"steps": torch.ones(count, dtype=torch.int64)}

    def forward(self, obs, state):
        total = state[0] + self.gain * obs[:, 0]
        action = (total[0].long() + torch.randint(3, (len(obs),))) % 3
        return {"action": action, "total": total[1], "state": (total, {"steps": state[1]["steps"] + 1})}


def talker(obs):
    keys = obs["fixed"][0][:, 0] % 3
    return {"key": keys, "say": tuple("xyx"[: key + 1] for key in keys)}


def legal(obs):
    return {"action": (np.random.random(obs["action_mask"].shape) + obs["action_mask"]).argmax(1)}


class Coin(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, obs):
        return (torch.rand_like(obs[:, 0]) > self.bias).long()


class Normed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = RunningNorm(6)

    def forward(self, obs):
        return (self.norm(obs)[:, 0] > 0).long()


class Learner(BaseLearner):
    def __init__(self):
        super().__init__(Dice().observation_space, Dice().action_space)
        self.net = Coin()
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.25, momentum=0.5)

    def act(self, obs):
        return self.net(obs)[:, None]


class Maze(Dice):
    """Observes a nested Dict. Every info has a mask, an array and a text, and the env reuses those arrays."""

    def __init__(self):
        box = spaces.Box(0, 999, (6,), np.float32)
        parts = spaces.Tuple([spaces.Discrete(9), spaces.MultiBinary(2)])
        self.observation_space = spaces.Dict(dice=box, image=spaces.Box(0, 255, (2, 2), np.uint8), parts=parts)
        self.action_space = spaces.Discrete(3)
        self.mask, self.goal = np.zeros(3, np.int8), np.zeros(2, np.int64)

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed, options=options)
        return obs, info | self.common_info()

    def step(self, action):
        *results, info = super().step(action)
        return *results, info | self.common_info()

    def common_info(self):
        self.mask[:], self.goal[:] = np.roll([1, 1, 0], self.t + self.length), (self.t, self.length)
        return {"action_mask": self.mask, "task": {"goal": self.goal}, "word": "ab"[self.t % 2] * self.t}

    def observe(self, action):
        dice = super().observe(action)
        image = (dice[:4] % 256).astype(np.uint8).reshape(2, 2)
        return {"dice": dice, "image": image, "parts": (self.t, np.array([self.t % 2, 1], np.int8))}


class Masked(Dice):
    """Has masks in the manner of sb3-contrib, for two choices at once."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.MultiDiscrete([3, 2])

    def step(self, action):
        return super().step(int(action.sum()))

    def action_masks(self):
        return np.array([*np.roll([True, True, False], self.t), self.t % 2, 1 - self.t % 2], bool)


class Still(gym.Env):
    """Never changes, so that a policy's actions change only with its noise."""

    observation_space, action_space = spaces.Box(-9, 9, (2,), np.float32), spaces.Box(-99, 99, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        return np.ones(2, np.float32), {}

    def step(self, action):
        return np.ones(2, np.float32), 0.0, False, False, {}


def in_turns():
    from pettingzoo.utils import parallel_to_aec

    return parallel_to_aec(Rendered())


class Rendered(Pair):
    """Has what PettingZoo's conversion to turns asks for."""

    metadata, render_mode = {"name": "pair"}, None


class Halved(gym.RewardWrapper):
    def reward(self, reward):
        return reward / 2


def scaled():
    """A monitor with a time limit and other rewards outside it."""
    return gym.wrappers.TimeLimit(Halved(monitored()), 6)


def sb3_monitored():
    from stable_baselines3.common.monitor import Monitor

    return Monitor(Dice())


def native_mazes(count, mode):
    return SyncVectorEnv([Maze] * count, autoreset_mode=mode)


def breakout():
    return gym.make("ale_py:ALE/Breakout-v5", obs_type="ram")


def navigator(obs):
    keys = obs["dice"][:, 0].astype(np.int64) + obs["image"][:, 1, 1] + obs["parts"][0] + obs["parts"][1][:, 0]
    return {"action": (keys + np.random.randint(3, size=len(keys))) % 3, "keys": keys}


def _informed(obs, first, prev_action, prev_reward, env_id, episode_step, action_mask, goal):
    key = first + prev_action + (4 * prev_reward).astype(np.int64) + env_id + episode_step + goal.sum(1)
    scores = (key[:, None] + np.arange(3) + np.random.randint(3, size=(len(key), 1))) % 3
    return {"action": (scores + 9 * action_mask).argmax(1), "key": key}


def informed():
    """A policy whose actions depend on every kind of input."""
    sources = ("first", "prev_action", "prev_reward", "env_id", "episode_step", "action_mask")
    return Policy(_informed).with_inputs(*sources, goal="info.task.goal")


class Remembering(torch.nn.Module):
    """Has a Dict observation, inputs, and a state with lists in it."""

    def initial_state(self, count):
        return [torch.zeros(count, 2), [torch.ones(count), torch.ones(count)]]

    def forward(self, obs, state, prev_action, mask):
        total = state[0] + obs["dice"][:, :2] + prev_action[:, None]
        action = ((total[:, :1].long() + torch.arange(3)) % 3 + 9 * mask).argmax(1)
        return {"action": action, "state": [total, [state[1][0] + 1, state[1][1] + state[1][0]]]}


def remembering():
    return Policy(Remembering()).with_inputs("prev_action", mask="action_mask")


class Counting:
    """A recurrent policy on arrays, for one of `Pair`'s agents or for both."""

    def initial_state(self, count):
        return np.zeros(count, np.int64)

    def __call__(self, obs, state, prev_action, prev_reward):
        state = state + obs["observation"] + prev_action + prev_reward.astype(np.int64)
        return {"action": ((state[:, None] + np.arange(3)) % 3 + 9 * obs["action_mask"]).argmax(1), "state": state}


def counting():
    return Policy(Counting()).with_inputs("prev_action", "prev_reward")


class Table:
    """Has numpy weights of several dtypes and layouts, some of which share memory."""

    def __init__(self):
        self.table = np.arange(999) % 3
        self.head = self.table[:5]
        self.rest = {"columns": np.arange(6, dtype=np.float32).reshape(2, 3).T, "odd": np.arange(7, dtype=np.int8)[::2]}

    def __call__(self, obs):
        return self.table[obs[:, 0].astype(np.int64)]


class Layers(torch.nn.Module):
    """Has torch weights of several dtypes and layouts, one of them twice, and an array beside them."""

    def __init__(self):
        super().__init__()
        self.first = self.tied = torch.nn.Parameter(torch.arange(18.0).reshape(6, 3) % 5)
        self.inner = Coin()
        self.register_buffer("turned", torch.arange(6, dtype=torch.int16).reshape(2, 3).T)
        self.array = np.arange(3.0)

    def forward(self, obs):
        return (obs @ self.tied).sum(1).long() % 3
