"""How a JAX policy travels, so that a worker traces each of its functions once.

JAX keeps a trace for as long as the jitted function and its static arguments are the same objects.
A JAX array cannot be overwritten, so each call loads the policy again, and these must outlast that.
"""

from __future__ import annotations

import collections
import copyreg
import dataclasses
import functools
import inspect
import os
import types
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mprunner.adapters.jax import arrays, nodes, process
from mprunner.policy.adapter import FrameworkAdapter
from mprunner.policy.structure import LoadedPolicy, PicklingAdapter, Reducer, SerializedPolicy, deferred
from mprunner.policy.weights import SharedWeights
from mprunner.serialize import pickling, walk

_LIBRARIES = ("jax", "jaxlib", "flax", "equinox", "haiku", "distrax")
_SETTINGS = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")  # which decide the results
_LARGEST_CACHED = 1 << 20  # bytes of an inner part that is kept for other structures too
_was_forked_too_late = False
_last_dataclasses: list[str] = []  # of the last policy with any that this process has loaded


def _after_fork() -> None:
    global _was_forked_too_late
    _was_forked_too_late = process.has_jax_run()


os.register_at_fork(after_in_child=_after_fork)


class JaxDevices(FrameworkAdapter):
    def needs_spawn(self, parts: list[Any]) -> bool:
        if not any(map(_belongs_to_jax, parts)):
            return False
        if jax.default_backend() != "cpu":
            raise TypeError("JAX keeps its device for one process")
        return True


class JaxPickling(PicklingAdapter):
    def reducer(self, root: Any) -> Reducer:
        return _JaxReducer(root)


class _HoldsItself(Exception):
    """A jitted function refers to itself, so it cannot travel as an inner part."""


class _JaxReducer(Reducer):
    def __init__(self, root: Any) -> None:
        self._root = root
        self._root_was_met = False
        self._is_used = False
        self._static: dict[int, Any] = {}  # the callables of pytrees, by their `id`
        self._numbers: dict[int, int] = {}  # of each object that traces are tied to, by its `id`
        self._constants: list[int] = []  # digests, so that other constants make another structure, which is traced anew
        self._dataclasses: set[str] = set()  # their names

    def preparation(self) -> Callable[[], Any] | None:
        if not self._is_used:
            return None
        settings = {name: jax.config.values[name] for name in _SETTINGS}
        return functools.partial(_prepare, os.getpid(), settings, self._constants, sorted(self._dataclasses))

    def reduce(self, obj: Any, policy: SerializedPolicy) -> Any:
        self._is_used = self._is_used or _belongs_to_jax(obj)
        if arrays.is_array(obj):
            return _reduce_array(obj, policy)
        if isinstance(obj, type):
            if dataclasses.is_dataclass(obj) and not policy.is_inner:
                self._dataclasses.add(f"{obj.__module__}.{obj.__qualname__}")
            return nodes.reduce_class(obj, policy.reduce_as_usual(obj))
        if arrays.is_jitted(obj):
            return obj.__qualname__ if pickling.by_reference(obj) else self._reduce_jitted(obj, policy)
        if policy.is_inner:
            return None
        if id(obj) in self._static and not pickling.by_reference(obj):
            return self._reduce_inner(obj, policy)
        self._static |= {id(function): function for function in nodes.static_callables(obj)}
        if not pickling.is_native(type(obj)) and any(map(arrays.is_jitted, _attributes(obj).values())):
            return self._reduce_instance(obj)
        return None

    def _reduce_instance(self, obj: Any) -> Any:
        """Reduce an object to which traces may be tied, as with `self.act = jit(self._act)` or a static `self`."""
        make, args, *rest = obj.__reduce_ex__(5)
        if make is not copyreg.__newobj__:  # type: ignore[attr-defined]
            return None
        self._is_used = True
        self._constants.append(_digest_of_constants(obj))
        return *deferred(_load_instance, self._number(obj), make, args), *rest

    def _reduce_jitted(self, jitted: Any, policy: SerializedPolicy) -> Any:
        info = jitted._jit_info  # a worker has one device, so shardings stay behind
        args = jitted.__wrapped__, info.static_argnums, info.static_argnames, info.donate_argnums
        if not policy.is_inner:
            return self._reduce_inner(jitted, policy) or deferred(_load_jitted, self._number(jitted), args)
        if jitted is self._root and self._root_was_met:
            raise _HoldsItself
        self._root_was_met |= jitted is self._root
        return _jit, args

    def _reduce_inner(self, function: Any, policy: SerializedPolicy) -> Any:
        """Reduce a function together with its arrays, which are constants of its trace and so part of the structure."""
        try:
            inner = SerializedPolicy(function, is_inner=True, search=policy.search)
        except _HoldsItself:
            return None
        if inner.generators:
            return None
        self._is_used = True
        policy.parameter_bytes += inner.parameter_bytes
        return deferred(_load_inner, self._number(function), inner.structure, inner.weights.read().tobytes())

    def _number(self, obj: Any) -> int:
        return self._numbers.setdefault(id(obj), len(self._numbers))


def _belongs_to_jax(obj: Any) -> bool:
    is_code = isinstance(obj, type | types.FunctionType)
    name = obj.__name__ if type(obj) is types.ModuleType else obj.__module__ if is_code else type(obj).__module__
    return str(name).partition(".")[0] in _LIBRARIES


def _prepare(pid: int, settings: dict[str, Any], _constants: list[int], dataclass_names: list[str]) -> None:
    """Make this process ready to load a JAX policy from the process `pid`, which has these settings."""
    if _was_forked_too_late:
        raise TypeError(f"policy: {process.JAX_WOULD_HANG}")
    if dataclass_names and dataclass_names != _last_dataclasses:
        # JAX 0.10 now and then gives a dataclass the trace of another with as many fields. So policies with different
        # dataclasses must not share a jitted function that was two in the parent.
        _load_part_once.cache_clear()
        _last_dataclasses[:] = dataclass_names
    if pid != os.getpid():
        # Each worker would otherwise claim most of a GPU's memory. This has no effect once JAX has run.
        for name, value in (settings | {"jax_platforms": "cpu"}).items():
            if jax.config.values[name] != value:
                jax.config.update(name, value)


def _reduce_array(array: Any, policy: SerializedPolicy) -> Any:
    values, is_key = arrays.host_values(array), arrays.is_typed_key(array)
    start = policy.weights.add(array, values.nbytes, values.reshape(-1).view(np.uint8), None)
    policy.parameter_bytes += values.nbytes
    key_impl = jax.random.key_impl(array) if is_key else None
    return deferred(_load_array, start, values.shape, values.dtype, key_impl, not is_key and array.weak_type)


def _load_array(loaded: LoadedPolicy, start: int, shape: Any, dtype: Any, key_impl: Any, is_weak: bool) -> Any:
    values = np.ndarray(shape, dtype, *loaded.weights.place_of(start))
    return loaded.add_array(_from_host(values, key_impl, is_weak), start, 0)  # nothing can be a view of it


def _from_host(values: Any, key_impl: Any, is_weak: bool) -> Any:
    if key_impl is not None:
        return jax.random.wrap_key_data(values, impl=key_impl)
    if is_weak:  # only a Python number makes such an array, and an update keeps it so
        weak = jax.numpy.full(values.shape, values.dtype.type(0).item())
        if weak.dtype == values.dtype:
            return weak.at[...].set(values)
    return jax.device_put(values)


def _jit(function: Any, static_argnums: Any, static_argnames: Any, donate_argnums: Any) -> Any:
    return jax.jit(
        function, static_argnums=static_argnums, static_argnames=static_argnames, donate_argnums=donate_argnums
    )


def _load_jitted(loaded: LoadedPolicy, number: int, args: tuple[Any, ...]) -> Any:
    return loaded.lasting(number, lambda: _jit(*args))


def _load_instance(loaded: LoadedPolicy, number: int, make: Any, args: tuple[Any, ...]) -> Any:
    """Return the object without its attributes, which follow in the pickle."""
    return loaded.lasting(number, lambda: make(*args), lambda earlier: walk.fields_of(earlier).clear())


def _load_inner(loaded: LoadedPolicy, number: int, structure: bytes, weights: bytes) -> Any:
    load = _load_part_once if len(structure) + len(weights) <= _LARGEST_CACHED else _load_part
    return loaded.lasting(number, lambda: load(structure, weights))


def _load_part(structure: bytes, weights: bytes) -> Any:
    return LoadedPolicy(structure, SharedWeights(np.frombuffer(weights, np.uint8)), {}).policy


_load_part_once = functools.lru_cache(maxsize=64)(_load_part)


def _digest_of_constants(obj: Any) -> int:
    """Return a digest of the numpy arrays that an object's jitted methods name. A trace may keep a copy of those."""
    attributes, named = _attributes(obj), set[str]()
    waiting = [value for value in attributes.values() if arrays.is_jitted(value)]
    while waiting:
        code = getattr(inspect.unwrap(waiting.pop()), "__code__", None)
        new = set() if code is None else (set(walk.names_in(code).attributes) & attributes.keys()) - named
        named |= new
        waiting += [attributes[name] for name in new if type(attributes[name]) is types.FunctionType]
    found = walk.walk([attributes[name] for name in sorted(named)], lambda part: not callable(part))
    return zlib.crc32(b"".join(part.value.tobytes() for part in found if type(part.value) is np.ndarray))


def _attributes(obj: Any) -> dict[str, Any]:
    return dict(collections.ChainMap(walk.fields_of(obj), *(dict(vars(cls)) for cls in type(obj).__mro__[:-1])))
