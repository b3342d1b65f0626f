"""Finds the layer of an env that remembers its past through a seeded reset."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from mprunner.envs import adapters
from mprunner.envs.casting import as_reward
from mprunner.envs.spaces import Codec

_STEPS = 3


def remembering(env: Any, seed: int, restart_streams: Callable[[], None], beat: Callable[[], None]) -> str | None:
    """The class name of the innermost such layer, or None. Leaves the env mid-episode."""

    def repeats(layer: Any) -> bool:
        runs = []
        for _ in range(2):
            restart_streams()
            runs.append(_short_run(layer, seed, beat))
        return runs[0] == runs[1]

    layers = adapters.layers(env)
    for layer in reversed(layers):  # these show only later than a short run looks
        keeps_statistics = any(name.endswith("_rms") for name in vars(layer))
        if (keeps_statistics and getattr(layer, "update_running_mean", True)) or "EpisodicLife" in type(layer).__name__:
            return type(layer).__name__
    if repeats(env):
        return None
    return type(next((layer for layer in reversed(layers[1:]) if not repeats(layer)), env)).__name__


def _short_run(env: Any, seed: int, beat: Callable[[], None]) -> list[Any]:
    codec, sampler = Codec(env.observation_space, "obs"), copy.deepcopy(env.action_space)
    sample = getattr(env, "sample_action", lambda space: space.sample())
    sampler.seed(seed)
    env.action_space.seed(seed)
    seen = [_fingerprint(codec, env.reset(seed=seed)[0])]
    for _ in range(_STEPS):
        beat()
        obs, reward, terminated, truncated, _ = env.step(sample(sampler))
        seen += [_fingerprint(codec, obs), repr(as_reward(reward))]
        if terminated or truncated:
            break
    return seen


def _fingerprint(codec: Codec, obs: Any) -> Any:
    columns = codec.empty(1)
    codec.write(columns, 0, obs)
    return [column.tobytes() for column in codec.pack(("obs",), columns).values()]
