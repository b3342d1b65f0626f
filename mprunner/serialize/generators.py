"""The random generators inside a policy, each of which gets a stream of its own in each runner."""

from __future__ import annotations

import pickle
import random
from typing import Any

import numpy as np

from mprunner import libraries
from mprunner.serialize import pickling, walk

GeneratorKind = tuple[Any, ...]
"""The library's class of a generator, followed by its bit generator's if it has one. It names a stored stream."""

Found = tuple[GeneratorKind, Any]

NUMPY_DEFAULT: GeneratorKind = (np.random.Generator, np.random.PCG64)
_WITH_BITS = (np.random.Generator, np.random.BitGenerator)
_TYPES = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)


class RandomAdapter(libraries.Adapter):
    """Another library's random generators: those that a policy may hold, and its global ones."""

    generator_type: type | None = None

    def make(self, cls: Any, seed: int) -> Any:
        """Return a seeded generator of `generator_type` or of its subclass `cls`, whose `__init__` must not run."""
        raise NotImplementedError

    def seed(self, generator: Any, seed: int) -> None:
        """Start a generator over."""
        raise NotImplementedError

    def get_state(self, generator: Any) -> Any:
        """Return a generator's state, as something that `numpy.asarray` takes."""
        raise NotImplementedError

    def set_state(self, generator: Any, state: Any) -> None:
        """Give a generator a state that `get_state` returned."""
        raise NotImplementedError

    def save_globals(self, states: dict[Any, Any]) -> None:
        """Put the state of the global generators into `states`, under keys of this library's own."""

    def load_globals(self, states: dict[Any, Any], seed: int) -> None:
        """Give the global generators their state from `states`. Any that has none there starts from `seed`."""

    def make_portable(self, states: dict[Any, Any]) -> None:
        """Replace what `save_globals` has put into `states` by data that loads without this library."""


def _adapter_for(cls: type) -> Any:
    """Return the `RandomAdapter` of another library's generator type, and None for any other type."""
    for adapter in libraries.adapters(RandomAdapter):
        if adapter.generator_type is not None and issubclass(cls, adapter.generator_type):
            return adapter
    return None


def kind_of(obj: Any) -> GeneratorKind | None:
    """Return the kind of a generator, and None for any other object."""
    cls = type(obj)
    if issubclass(cls, _TYPES):
        if issubclass(cls, np.random.Generator):
            return (np.random.Generator, _native_base(type(obj.bit_generator)))
        return (random.Random,) if issubclass(cls, random.Random) else (_native_base(cls),)
    adapter = _adapter_for(cls)
    return None if adapter is None else (adapter.generator_type,)


def _native_base(cls: type) -> type:
    return next(base for base in cls.__mro__ if pickling.is_native(base) or base.__module__.startswith("numpy"))


def is_global(obj: Any) -> bool:
    """Tell whether `obj` is the generator behind the functions of `random` or of `numpy.random`."""
    return obj is random.random.__self__ or obj is np.random.random.__self__  # type: ignore[attr-defined]


def subclass_of(generator: Any, kind: GeneratorKind) -> type | None:
    """Return a generator's class if a copy must have that. `SystemRandom` has no state, so its copy is ordinary."""
    return None if type(generator) in (kind[0], random.SystemRandom) else type(generator)


def make(kind: GeneratorKind, seed: int, subclass: Any = None) -> Any:
    """Return a new generator of this kind. A subclass's `__init__` does not run, as with any copy."""
    base, cls = kind[0], subclass or kind[0]
    if not issubclass(base, _TYPES):
        return _adapter_for(base).make(cls, seed)
    generator = base.__new__(cls)
    if subclass is not None and base is random.Random:
        random.Random.seed(generator, seed)  # its own `seed` may need its attributes
    elif base is np.random.Generator:
        base.__init__(generator, kind[1](seed))
    else:
        base.__init__(generator, seed % 2**32 if base is np.random.RandomState else seed)
    return generator


def seed(generator: Any, kind: GeneratorKind, value: int) -> None:
    """Start a generator over, as a new one with this seed."""
    if isinstance(generator, random.Random):
        generator.seed(value)
    elif isinstance(generator, _TYPES):
        set_state(generator, get_state(make(kind, value)))
    else:
        _adapter_for(type(generator)).seed(generator, value)


def held_by(policy: Any) -> list[Found]:
    """Return the generators of a policy in this process that can be given another state."""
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
    """Return a generator's state, or None if a copy of it could not take that state."""
    return get_state(generator) if _has_usual_state(generator) else None


def state_bytes(generator: Any) -> bytes:
    """Return bytes that differ once the generator has been drawn from."""
    state = state_if_any(generator)
    return pickle.dumps(state if isinstance(generator, _TYPES) else np.asarray(state))


def get_state(generator: Any) -> Any:
    """Return a generator's state."""
    if isinstance(generator, _WITH_BITS):
        bits: Any = getattr(generator, "bit_generator", generator)
        return bits.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state()
    return _adapter_for(type(generator)).get_state(generator)


def set_state(generator: Any, state: Any) -> None:
    """Give a generator a state that `get_state` returned."""
    if isinstance(generator, _WITH_BITS):
        bits: Any = getattr(generator, "bit_generator", generator)
        bits.state = state | {"bit_generator": type(bits).__name__}  # numpy compares the names of the classes
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        _adapter_for(type(generator)).set_state(generator, state)
