"""Envs for the vector tests, and an exact comparison."""

import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.envs import Counting

INFOS = {
    "none": lambda rng: {},
    "numbers": lambda rng: {"a": rng.random(), "b": np.float32(rng.random()), "c": int(rng.integers(9)), "d": True},
    "changing": lambda rng: {"a": [1, 2.5, np.float32(3), False][rng.integers(4)]} if rng.random() < 0.8 else {},
    "anything": lambda rng: {"text": "é" * rng.integers(3), "deep": {"v": rng.random(2)}, "flag": np.bool_(True)},
}


class Noisy(gym.Env):
    """Draws everything from its `np_random`, and reports each action just as it was given."""

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012
    render_mode = "ansi"

    def __init__(self, observation_space, action_space, infos="none"):
        self.observation_space, self.action_space, self.infos = observation_space, action_space, infos
        self.scale, self.seen = 1.0, None

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), INFOS[self.infos](self.np_random) | (options or {})

    def step(self, action):
        self.seen, rng = action, self.np_random
        return (
            self.observe(),
            self.scale * rng.random(),
            rng.random() < 0.15,
            rng.random() < 0.1,
            INFOS[self.infos](rng),
        )

    def render(self):
        return f"scale {self.scale}"

    def draw(self, count, *, offset=0):
        return self.np_random.random(count) + offset


class Troubled(Counting):
    """Does what `trouble` says once `delay` more steps have gone well. `gate` is a pipe to wait on."""

    trouble, gate, delay = None, None, 0

    def step(self, action):
        trouble, self.delay = self.trouble if self.delay == 0 else None, self.delay - 1
        if trouble == "raise":
            raise KeyError("bad step")
        if trouble == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if trouble == "hang":
            signal.pause()
        if trouble == "wait":
            os.read(self.gate, 1)
        obs, *rest = super().step(action)
        return obs[:3] if trouble == "shape" else obs, *rest

    def arm(self, tag, trouble, delay=0):
        if tag == self.tag:
            self.trouble, self.delay = trouble, delay


def box(*shape, dtype=np.float32):
    return spaces.Box(0, 9, shape, dtype)


def assert_same(found, expected, path="result"):
    """Equal in structure, types, dtypes and bits."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key in expected:
            assert_same(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, tuple | list) or (isinstance(expected, np.ndarray) and expected.dtype == object):
        assert isinstance(found, type(expected)), path
        assert len(found) == len(expected), path
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{path}[{at}]")
    elif isinstance(expected, np.ndarray):
        assert (type(found), found.dtype, found.shape) == (np.ndarray, expected.dtype, expected.shape), path
        assert found.tobytes() == expected.tobytes(), f"{path}: {found} != {expected}"
    else:
        assert (type(found), found) == (type(expected), expected), path
