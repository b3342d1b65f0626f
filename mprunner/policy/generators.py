"""The random generators inside a policy, each of which gets a stream of its own in each runner."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy as np

GeneratorKind = tuple[Any, ...]
"""A generator's class, followed by its bit generator's class if it has one."""

NUMPY_DEFAULT: GeneratorKind = (np.random.Generator, np.random.PCG64)
_TYPES = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)


def kind_of(obj: Any) -> GeneratorKind | None:
    """None unless `obj` is a generator."""
    if isinstance(obj, _TYPES):
        if isinstance(obj, np.random.Generator):
            return (np.random.Generator, type(obj.bit_generator))
        return (random.Random,) if isinstance(obj, random.Random) else (type(obj),)
    torch = sys.modules.get("torch")
    return (torch.Generator,) if torch is not None and isinstance(obj, torch.Generator) else None


def make(kind: GeneratorKind, seed: int) -> Any:
    if kind[0] is np.random.Generator:
        return np.random.Generator(kind[1](seed))
    if kind[0] is np.random.RandomState:
        return np.random.RandomState(seed % 2**32)
    return kind[0](seed) if issubclass(kind[0], _TYPES) else kind[0]().manual_seed(seed)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return _bits(generator).state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        _bits(generator).state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)
