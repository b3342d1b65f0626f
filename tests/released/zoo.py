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
from pettingzoo import ParallelEnv

from mprunner import BaseLearner, RunningNorm, ThreadEnvironment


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
