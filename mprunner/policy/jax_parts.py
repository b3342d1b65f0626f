"""How the parts of a JAX policy travel, so that a worker traces each of its functions once.

JAX keeps a trace for as long as the jitted function and its static arguments are the same objects.
A JAX array cannot be overwritten, so each call loads the policy again, and these must outlast that.
"""

from __future__ import annotations

import collections
import importlib
import inspect
import os
import sys
import types
import zlib
from typing import Any

import numpy as np

from mprunner.policy.jax_arrays import is_jitted, is_typed_key
from mprunner.serialize import walk
from mprunner.workers import deadlocks

LIBRARIES = ("jax", "jaxlib", "flax", "equinox", "haiku", "distrax")
_was_forked_too_late = False


def _after_fork() -> None:
    global _was_forked_too_late
    _was_forked_too_late = deadlocks.has_jax_run()


os.register_at_fork(after_in_child=_after_fork)


def belongs_to_jax(obj: Any) -> bool:
    is_code = isinstance(obj, type | types.FunctionType)
    name = obj.__name__ if type(obj) is types.ModuleType else obj.__module__ if is_code else type(obj).__module__
    return str(name).partition(".")[0] in LIBRARIES


def is_held_by(policy: Any) -> bool:
    return "jax" in sys.modules and any(belongs_to_jax(part.value) for part in walk.walk(policy, lambda _: True))


def runs_on_cpu() -> bool:
    return bool(sys.modules["jax"].default_backend() == "cpu")


def settings() -> dict[str, Any]:
    """Those of this process that decide what a policy computes."""
    names = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")
    return {name: sys.modules["jax"].config.values[name] for name in names} | {"pid": os.getpid()}


def prepare(wanted: dict[str, Any]) -> None:
    """Before a JAX policy is loaded. `wanted` are the `settings` of the process that it comes from."""
    if _was_forked_too_late:
        raise TypeError(f"policy: {deadlocks.JAX_WOULD_HANG}")
    jax = importlib.import_module("jax")
    if wanted["pid"] != os.getpid():
        # Each worker would otherwise claim most of a GPU's memory. This has no effect once JAX has run.
        for name, value in (wanted | {"jax_platforms": "cpu"}).items():
            if name != "pid" and jax.config.values[name] != value:
                jax.config.update(name, value)


def host_array(array: Any) -> tuple[np.ndarray, Any, bool]:
    """A JAX array's values, and the other two arguments of `load_array`."""
    if not is_typed_key(array):
        return np.asarray(array, order="C"), None, array.weak_type
    jax = sys.modules["jax"]
    return np.asarray(jax.random.key_data(array)), jax.random.key_impl(array), False


def load_array(values: np.ndarray, key_impl: Any, is_weak: bool) -> Any:
    jax = sys.modules["jax"]
    if key_impl is not None:
        return jax.random.wrap_key_data(values, impl=key_impl)
    if is_weak:  # only a Python number makes such an array, and an update keeps it so
        weak = jax.numpy.full(values.shape, values.dtype.type(0).item())
        if weak.dtype == values.dtype:
            return weak.at[...].set(values)
    return jax.device_put(values)


def reduce_jitted(jitted: Any) -> tuple[Any, tuple[Any, ...]]:
    """A worker has one device, so shardings stay behind."""
    info = jitted._jit_info
    return _jit, (jitted.__wrapped__, info.static_argnums, info.static_argnames, info.donate_argnums)


def _jit(function: Any, static_argnums: Any, static_argnames: Any, donate_argnums: Any) -> Any:
    return sys.modules["jax"].jit(
        function, static_argnums=static_argnums, static_argnames=static_argnames, donate_argnums=donate_argnums
    )


def has_jitted_methods(obj: Any) -> bool:
    """Whether traces may be tied to this very object, as with `self.act = jit(self._act)` or a static `self`."""
    return any(map(is_jitted, _attributes(obj).values()))


def digest_of_constants(obj: Any) -> int:
    """Of the numpy arrays in the attributes that its jitted methods name. A trace may keep only a copy of such."""
    attributes, named = _attributes(obj), set[str]()
    waiting = [value for value in attributes.values() if is_jitted(value)]
    while waiting:
        code = getattr(inspect.unwrap(waiting.pop()), "__code__", None)
        new = set() if code is None else (set(walk.names_in(code).attributes) & attributes.keys()) - named
        named |= new
        waiting += [attributes[name] for name in new if type(attributes[name]) is types.FunctionType]
    found = walk.walk([attributes[name] for name in sorted(named)], lambda part: not callable(part))
    return zlib.crc32(b"".join(part.value.tobytes() for part in found if type(part.value) is np.ndarray))


def _attributes(obj: Any) -> dict[str, Any]:
    return dict(collections.ChainMap(walk.fields_of(obj), *(dict(vars(cls)) for cls in type(obj).__mro__[:-1])))
