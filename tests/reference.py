"""A plain Gymnasium loop, with nothing of mprunner in it, and comparisons of nested results."""

from copy import deepcopy as copy

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate


def stack(space, values):
    return concatenate(space, values, create_empty_array(space, len(values)))


def plain_loop(make, policy, seeds, steps, max_steps=10**9):
    """For each field, a list over steps of lists over envs. The envs share one batched policy call."""
    envs = [make() for _ in seeds]
    space, actions = envs[0].observation_space, batch_space(envs[0].action_space, len(envs))
    obs = [copy(env.reset(seed=seed)[0]) for env, seed in zip(envs, seeds, strict=True)]
    clocks, rows = [0] * len(envs), []
    for _ in range(steps):
        rows.append([])
        for at, action in enumerate(iterate(actions, policy(stack(space, obs)))):
            following, reward, terminated, truncated, _ = envs[at].step(copy(action))
            first, clocks[at] = clocks[at] == 0, clocks[at] + 1
            truncated = truncated or clocks[at] >= max_steps
            rows[-1].append((obs[at], action, reward, copy(following), terminated, truncated, first))
            obs[at] = copy(following)
            if terminated or truncated:
                obs[at], clocks[at] = copy(envs[at].reset()[0]), 0
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "first")
    return {name: [[row[at] for row in step] for step in rows] for at, name in enumerate(names)}


def pick(field, index):
    """One row of a field, which may be a dict or tuple of arrays and `Ragged`s."""
    if isinstance(field, dict):
        return {key: pick(part, index) for key, part in field.items()}
    return tuple(pick(part, index) for part in field) if isinstance(field, tuple) else field[index]


def assert_same(found, expected):
    """Equal to the bit, in the same nesting."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, tuple | list):
        assert isinstance(found, gym.spaces.GraphInstance) == isinstance(expected, gym.spaces.GraphInstance)
        assert len(found) == len(expected)
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    elif expected is None or isinstance(expected, str):
        assert found == expected
    else:
        np.testing.assert_array_equal(found, expected, strict=isinstance(expected, np.ndarray))


def assert_matches(batch, expected, envs=slice(None)):
    """`batch`'s columns `envs` are what `plain_loop` gave."""
    columns = range(batch.done.shape[1])[envs]
    for name in ("obs", "action", "next_obs"):
        for step, row in enumerate(expected[name]):
            for env, value in zip(columns, row, strict=True):
                assert_same(pick(getattr(batch, name), (step, env)), value)
    assert_same(batch.reward[:, envs], np.array(expected["reward"], np.float32))
    for name in ("terminated", "truncated", "first"):
        assert_same(getattr(batch, name)[:, envs], np.array(expected[name], bool))
    assert_same(batch.done, batch.terminated | batch.truncated)


def fields(result):
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "first", "extras", "info", "seed")
    return {name: getattr(result, name) for name in names if hasattr(result, name)}
