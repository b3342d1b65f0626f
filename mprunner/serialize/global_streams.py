"""Saves and loads the global generators of `random` and `numpy.random`, quickly enough for every step.

Their own methods make a Python integer of each of 624 words. Copying the memory makes a swap of streams about eight
times as quick, and a step of central inference with several runners in a process two to three times.

Where the state lies is tried out on private generators, and if that fails the methods are used.
"""

from __future__ import annotations

import ctypes
import functools
import pickle
import random
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mprunner import libraries
from mprunner.serialize.generators import RandomAdapter

_TWISTER_BYTES = 625 * 4  # the words, and the position among them
_global_bits: Callable[[], Any] = np.random.get_bit_generator  # type: ignore[attr-defined]
_SPARE = struct.Struct("id")  # whether numpy has a normal number left over from a pair, and that number


class Copied(NamedTuple):
    """A generator's state as it lies in memory, in a layout that has been checked. Envs' logs store its parts."""

    twister: bytes
    spare: Any


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


class _PythonMemory:
    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._twister = _memory(id(generator) + object.__basicsize__, _TWISTER_BYTES)

    def read(self) -> Copied:
        return Copied(self._twister.tobytes(), self._generator.gauss_next)

    def write(self, state: Copied) -> None:
        self._twister[:], self._generator.gauss_next = state

    def position(self) -> memoryview:
        """Return a view of one number, which is made of the position and a word."""
        return self._twister[:8].cast("q")


class _NumpyMemory:
    def __init__(self, generator: Any, spare_offset: int) -> None:
        self._generator, bits = generator, generator._bit_generator
        self._twister = _memory(bits.ctypes.state_address, _TWISTER_BYTES)
        self._spare, self._lock = _memory(id(generator) + spare_offset, _SPARE.size), bits.lock

    def read(self) -> Copied:
        return Copied(self._twister.tobytes(), self._spare.tobytes())

    def write(self, state: Copied) -> None:
        with self._lock:  # another thread may be drawing without the GIL
            self._twister[:], self._spare[:] = state

    def position(self) -> tuple[memoryview, memoryview]:
        """Return a view of one number, which is made of a word and the position, and one that begins with the spare."""
        return self._twister[-8:].cast("q"), self._spare


@functools.cache
def _python_memory() -> _PythonMemory | None:
    probe = random.Random(1)
    probe.random()
    *words, position = probe.getstate()[1]
    is_large_enough = random.Random.__basicsize__ >= object.__basicsize__ + _TWISTER_BYTES
    if is_large_enough and _PythonMemory(probe).read().twister == struct.pack("i624I", position, *words):
        return _PythonMemory(random.random.__self__)  # type: ignore[attr-defined]
    return None


@functools.cache
def _spare_offset() -> int | None:
    """Return where a `RandomState` keeps `_SPARE`, or None unless all of its state is as `_NumpyMemory` expects."""
    probe = np.random.RandomState(1)
    probe.standard_normal()
    _, words, position, _, spare = probe.get_state()
    whole = _memory(id(probe), np.random.RandomState.__basicsize__).tobytes()
    offset = whole.find(struct.pack("d", spare)) - struct.calcsize("i0d")
    if offset < 0 or _SPARE.unpack_from(whole, offset) != (1, spare) or not hasattr(probe, "_bit_generator"):
        return None
    return offset if _NumpyMemory(probe, offset).read().twister == struct.pack("624Ii", *words, position) else None


@functools.lru_cache(maxsize=1)
def _numpy_memory(bits: Any) -> _NumpyMemory | None:
    """Return the memory of numpy's global generator. `bits` is its bit generator, which users can replace."""
    offset = _spare_offset() if type(bits) is np.random.MT19937 else None
    return None if offset is None else _NumpyMemory(np.random.random.__self__, offset)  # type: ignore[attr-defined]


def save_python() -> Any:
    """Return the state of `random`."""
    memory = _python_memory()
    return random.getstate() if memory is None else memory.read()


def load_python(state: Any) -> None:
    """Give `random` a state from `save_python` or from `random.getstate`."""
    memory = _python_memory()
    if memory is not None and type(state) is Copied:
        memory.write(state)
    else:
        random.setstate(portable_python(state))


def portable_python(state: Any) -> Any:
    """Return a saved state as `random.getstate` gives it."""
    if type(state) is not Copied:
        return state
    position, *words = struct.unpack("i624I", state.twister)
    return random.Random.VERSION, (*words, position), state.spare


def save_numpy() -> Any:
    """Return the state of `numpy.random`."""
    memory = _numpy_memory(_global_bits())
    return _listed(np.random.get_state) if memory is None else memory.read()


def load_numpy(state: Any) -> None:
    """Give `numpy.random` a state from `save_numpy` or from `numpy.random.get_state`."""
    memory = _numpy_memory(_global_bits())
    if memory is not None and type(state) is Copied:
        memory.write(state)
    else:
        np.random.set_state(portable_numpy(state))


def portable_numpy(state: Any) -> Any:
    """Return a saved state as `numpy.random.get_state` gives it."""
    if type(state) is not Copied:
        return state
    *words, position = struct.unpack("624Ii", state.twister)
    has_spare, spare = _SPARE.unpack(state.spare)
    return {
        "bit_generator": "MT19937",
        "state": {"key": words, "pos": position},
        "has_gauss": has_spare,
        "gauss": spare,
    }


def _listed(get_state: Callable[..., Any]) -> Any:
    state = get_state(legacy=False)
    if "key" in state["state"]:  # `set_state` reads a list many times faster than an array
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


def position_reader() -> Callable[[], Any]:
    """Return a function whose result changes with each draw from `random` or `numpy.random`. It copies nothing."""
    python, numpy = _python_memory(), _numpy_memory(_global_bits())
    if python is None or numpy is None:
        return lambda: (save_python(), save_numpy())
    generator: Any = random.random.__self__  # type: ignore[attr-defined]
    one, (other, has_spare) = python.position(), numpy.position()
    return lambda: (one[0], other[0], has_spare[0], generator.gauss_next)


def save_libraries() -> bytes:
    """Return the state of the global generators of other libraries."""
    states: dict[Any, Any] = {}
    for adapter in libraries.adapters(RandomAdapter):
        adapter.save_globals(states)
        adapter.make_portable(states)
    return pickle.dumps(states)


def save_all(with_libraries: bool = True) -> tuple[Any, Any, bytes | None]:
    """Return the states of the global generators: numpy's, Python's, and other libraries' or None."""
    return save_numpy(), save_python(), save_libraries() if with_libraries else None


def load_all(numpy: Any, python: Any, others: bytes | None) -> None:
    """Give the global generators what `save_all` returned, but for any part that is None."""
    if numpy is not None:
        load_numpy(numpy)
    if python is not None:
        load_python(python)
    if others is not None:
        for adapter in libraries.adapters(RandomAdapter):
            adapter.load_globals(pickle.loads(others), 0)
