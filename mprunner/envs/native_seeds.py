"""Seeds natively vectorised envs, some of which take a seed only when they are made and ignore that of `reset`."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mprunner import arguments
from mprunner.envs.adapter import first_answer

_SEEDS = 1 << 31  # as many as C's int has

_ADVICE = (
    "Let the function take each runner's seed, as in "
    'lambda num_envs, seed: envpool.make_gymnasium("Pong-v5", num_envs=num_envs, seed=seed)'
)


class Start(NamedTuple):
    """What a native env which has just been reset shares with its clones."""

    value: Hashable
    is_proof: bool  # its settings and seed are. First observations may be alike by chance, or by design


def keywords_for(factory: Any, seed: int) -> dict[str, int]:
    """Return the keywords that pass `seed` to `factory`. There are none unless it has a `seed` without a default."""
    try:
        parameter = inspect.signature(factory).parameters.get("seed")
    except (TypeError, ValueError):
        return {}
    return {"seed": seed % _SEEDS} if parameter is not None and parameter.default is parameter.empty else {}


class Remake:
    """Gives such an env another seed by making it anew. An env inside wrappers is kept, for their statistics."""

    def __init__(self, make: Callable[[int], Any], seed: int) -> None:
        """Take a function from a seed to an env, and the seed with which it has just made one."""
        self._make, self._unused = make, seed

    def __call__(self, env: Any, seed: int) -> Any:
        """Return an env that was made with `seed`, or None if only `reset` can pass that seed."""
        unused, self._unused = self._unused, -1
        if seed == unused and _seeded_config(getattr(env, "unwrapped", env)) is not None:
            return env
        if _seeded_config(env) is None:
            return None
        new = self._make(seed)
        env.close()
        return new


def _seeded_config(env: Any) -> Hashable:
    config: Hashable = first_answer(lambda adapter: adapter.seeded_config(env))
    return config


def start_of(env: Any, obs: Sequence[np.ndarray]) -> Start | None:
    """Return the start of a native env which has just been reset, or None if it says nothing about clones."""
    if (config := _seeded_config(getattr(env, "unwrapped", env))) is not None:
        return Start(config, is_proof=True)
    columns = [column for column in obs if column.dtype != object]
    if all((column == column[:1]).all() for column in columns):  # it may always start so
        return None
    return Start(hashlib.sha256(b"".join(column.tobytes() for column in columns)).digest(), is_proof=False)


def require_no_clones(starts: Sequence[Start | None], seeds: Sequence[int]) -> None:
    """Raise if runners with different `seeds` have one env twice, and warn if they only seem to."""
    first_seeds: dict[Start, int] = {}
    pairs = zip(starts, seeds, strict=True)
    shared = [start for start, seed in pairs if start is not None and first_seeds.setdefault(start, seed) != seed]
    if any(start.is_proof for start in shared):
        raise ValueError(f"native=True: two runners' envs start alike, as they were made with one seed. {_ADVICE}")
    if shared:
        arguments.warn(f"native=True: two runners' envs start alike, so they may well collect the same data. {_ADVICE}")
