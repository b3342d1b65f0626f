"""Seeding native envs. EnvPool takes its seed only when it is made, and ignores the one of `reset`."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from mprunner.envs.known import is_envpool

_SEEDS = 1 << 31  # as many as C's int has

CLONES = (
    "native=True: two runners' envs start alike, so they may well collect the same data. Let the function take each "
    'runner\'s seed, as in lambda num_envs, seed: envpool.make_gymnasium("Pong-v5", num_envs=num_envs, seed=seed)'
)


def keywords_for(factory: Any, seed: int) -> dict[str, int]:
    """With the seed, if the factory has a parameter `seed` without a default."""
    try:
        parameter = inspect.signature(factory).parameters.get("seed")
    except (TypeError, ValueError):
        return {}
    return {"seed": seed % _SEEDS} if parameter is not None and parameter.default is parameter.empty else {}


class Remake:
    """Gives an EnvPool another seed by making it anew. Not one inside wrappers, whose statistics would be lost."""

    def __init__(self, make: Callable[[int], Any], seed: int) -> None:
        """`seed` is the one with which the env has just been made."""
        self._make, self._unused = make, seed

    def __call__(self, env: Any, seed: int) -> Any:
        """An env with this seed, or None if only `reset` can pass it."""
        unused, self._unused = self._unused, -1
        if is_envpool(getattr(env, "unwrapped", env)) and seed == unused:
            return env
        if not is_envpool(env):
            return None
        new = self._make(seed)
        env.close()
        return new


def start_of(env: Any, obs: Sequence[np.ndarray]) -> Hashable:
    """Something that only a clone shares with a native env that has just been reset. None if nothing tells."""
    core = getattr(env, "unwrapped", env)
    if is_envpool(core):
        return repr(sorted(core.config.items()))
    columns = [column for column in obs if column.dtype != object]
    if all((column == column[:1]).all() for column in columns):  # it may always start so
        return None
    return hashlib.sha256(b"".join(column.tobytes() for column in columns)).digest()
