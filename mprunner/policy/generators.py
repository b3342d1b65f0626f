"""The random generators inside a policy, each of which gets a stream of its own in each runner."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy as np

from mprunner.serialize import pickling, walk

GeneratorKind = tuple[Any, ...]
"""The library's class of a generator, followed by its bit generator's if it has one. It names a stored stream."""

Found = tuple[GeneratorKind, Any]

NUMPY_DEFAULT: GeneratorKind = (np.random.Generator, np.random.PCG64)
_TYPES = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)


def kind_of(obj: Any) -> GeneratorKind | None:
    """None unless `obj` is a generator."""
    cls = type(obj)
    if issubclass(cls, _TYPES):
        if issubclass(cls, np.random.Generator):
            return (np.random.Generator, _native_base(type(obj.bit_generator)))
        return (random.Random,) if issubclass(cls, random.Random) else (_native_base(cls),)
    torch = sys.modules.get("torch")
    return (torch.Generator,) if torch is not None and issubclass(cls, torch.Generator) else None


def _native_base(cls: type) -> type:
    return next(base for base in cls.__mro__ if pickling.is_native(base) or base.__module__.startswith("numpy"))


def subclass_of(generator: Any, kind: GeneratorKind) -> type | None:
    """Its class, if a copy must have that. `SystemRandom` has no state, so a copy is an ordinary one."""
    return None if type(generator) in (kind[0], random.SystemRandom) else type(generator)


def make(kind: GeneratorKind, seed: int, subclass: Any = None) -> Any:
    """A subclass's `__init__` does not run, as with any copy."""
    base, cls = kind[0], subclass or kind[0]
    if not issubclass(base, _TYPES):
        return base.__new__(cls).manual_seed(seed)
    generator = base.__new__(cls)
    if subclass is not None and base is random.Random:
        random.Random.seed(generator, seed)  # its own `seed` may need its attributes
    elif base is np.random.Generator:
        base.__init__(generator, kind[1](seed))
    else:
        base.__init__(generator, seed % 2**32 if base is np.random.RandomState else seed)
    return generator


def seed(generator: Any, kind: GeneratorKind, value: int) -> None:
    """Start it over, as a new one with this seed."""
    if isinstance(generator, random.Random):
        generator.seed(value)
    elif isinstance(generator, _TYPES):
        set_state(generator, get_state(make(kind, value)))
    else:
        generator.manual_seed(value)


def held_by(policy: Any) -> list[Found]:
    """The generators of a policy in this process that can be given another state."""
    found = {}
    for part in walk.walk(policy, lambda obj: kind_of(obj) is None):
        if (kind := kind_of(part.value)) is not None and _has_usual_state(part.value):
            found[id(part.value)] = (kind, part.value)
    return list(found.values())


def _has_usual_state(generator: Any) -> bool:
    if isinstance(generator, np.random.RandomState):
        return bool(generator.get_state(legacy=False)["bit_generator"] == "MT19937")
    return not isinstance(generator, random.SystemRandom)


def state_if_any(generator: Any) -> Any:
    return get_state(generator) if _has_usual_state(generator) else None


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return _bits(generator).state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits = _bits(generator)
        bits.state = state | {"bit_generator": type(bits).__name__}  # numpy compares the names of the classes
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)
