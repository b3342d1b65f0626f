"""Steps an env to find the layer that remembers its past through a seeded reset."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from mprunner import handlers
from mprunner.envs import compatibility, wrappers
from mprunner.spaces.casting import as_reward
from mprunner.spaces.codec import Codec

_STEPS = 3
_MOST_STEPS_TO_FINISH = 100_000


def remembering(env: Any, seed: int, restart_rng: Callable[[], None], beat: Callable[[], None]) -> str | None:
    """The class name of the innermost such layer, or None. Leaves the env mid-episode."""

    def repeats(layer: Any) -> bool:
        runs = []
        for _ in range(2):
            restart_rng()
            runs.append(_short_run(layer, seed, beat))
        return runs[0] == runs[1]

    if repeats(env):
        return None
    inner = reversed(wrappers.layers(env)[1:])
    return type(next((layer for layer in inner if not repeats(layer)), env)).__name__


def finish_episode(env: Any, seed: int, max_steps: int, beat: Callable[[], None]) -> None:
    """Try to play on until the episode ends, for an env that refuses to be reset before that."""
    with handlers.suppress(Exception):
        sample = _sampler(env, seed)
        for _ in range(min(max_steps, _MOST_STEPS_TO_FINISH)):
            beat()
            if any(env.step(sample())[2:4]):
                return


def _sampler(env: Any, seed: int) -> Callable[[], Any]:
    space = copy.deepcopy(env.action_space)
    space.seed(seed)
    return space.sample  # type: ignore[no-any-return]


def _short_run(env: Any, seed: int, beat: Callable[[], None]) -> list[Any]:
    codec, sample = Codec(env.observation_space, "obs"), _sampler(env, seed)
    env.action_space.seed(seed)
    seen = [_fingerprint(codec, compatibility.reset_of(env)(seed=seed)[0])]
    for _ in range(_STEPS):
        beat()
        obs, reward, terminated, truncated, _ = env.step(sample())
        seen += [_fingerprint(codec, obs), repr(as_reward(reward))]
        if terminated or truncated:
            break
    return seen


def _fingerprint(codec: Codec, obs: Any) -> Any:
    columns = codec.empty(1)
    codec.write(columns, 0, obs)
    return [column.tobytes() for column in codec.pack(("obs",), columns).values()]
