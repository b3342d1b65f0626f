"""A replay buffer made of Python lists, against which the real one is compared row by row."""

import functools

import gymnasium as gym
import numpy as np

from mprunner import tree
from mprunner.replay import ReplayBuffer
from tests.envs import Counting


def stacked(padding="reset", length=None):
    return gym.wrappers.FrameStackObservation(Counting(length), 3, padding_type=padding)


class Constant(Counting):
    """Always observes zeros, so only the bookkeeping can tell one sequence from another."""

    def observe(self, action):
        return np.zeros(4, np.float32)


def buffer_for(runner, capacity, **options):
    return ReplayBuffer(capacity, runner.observation_space, runner.action_space, **options)


def everything(buffer):
    """Each transition once, in order of index."""
    batch = buffer.sample(30 * len(buffer), np.random.default_rng(0))
    _, where = np.unique(batch.index, return_index=True)
    assert len(where) == len(buffer)
    return batch._make(tree.apply(lambda array: array[where], field) for field in batch)


def assert_same(one, other):
    for field, expected in zip(one, other, strict=True):
        tree.apply(functools.partial(np.testing.assert_array_equal, strict=True), field, expected)


class Model:
    def __init__(self):
        self.rows, self.last = [], {}

    def cut(self, source=0):
        """The next rollout from `source` does not continue the one before."""
        self.last = {key: row for key, row in self.last.items() if key[0] != source}

    def add(self, batch, source=0):
        batch = batch.copy()
        for step, env in np.ndindex(batch.done.shape):
            row = {"batch": batch, "at": (step, env), "next": None} if batch.valid[step, env] else None
            before = self.last.get((source, env))
            if row and before and not batch.first[step, env] and not _field(before, "done"):
                before["next"] = row
            self.last[source, env] = row
            self.rows.append(row)

    def check(self, buffer):
        capacity, gamma = buffer.capacity, buffer.gamma
        kept = {number % capacity: row for number, row in list(enumerate(self.rows))[-capacity:] if row}
        assert len(buffer) == len(kept)
        if not kept:
            return
        found = everything(buffer)
        assert found.index.tolist() == sorted(kept)
        for at, index in enumerate(sorted(kept)):
            span = [kept[index]]
            while len(span) < buffer.n_step and span[-1]["next"]:
                span.append(span[-1]["next"])
            for name, row in [("obs", span[0]), ("action", span[0]), ("next_obs", span[-1]), ("terminated", span[-1])]:
                pairs = zip(tree.leaves(getattr(found, name)), tree.leaves(_field(row, name)), strict=True)
                assert all(got[at].tobytes() == wanted.tobytes() for got, wanted in pairs), (name, index)
            reward = sum(gamma**k * float(_field(row, "reward")) for k, row in enumerate(span))
            assert abs(found.reward[at] - reward) <= 1e-6 * abs(reward), index
            assert abs(found.discount[at] - (0 if found.terminated[at] else gamma ** len(span))) < 1e-6, index


def _field(row, name):
    return tree.apply(lambda array: array[row["at"]], getattr(row["batch"], name))
