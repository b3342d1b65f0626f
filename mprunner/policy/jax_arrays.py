"""JAX's arrays and random keys. Nothing here imports JAX unless the user has."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from mprunner.policy.notices import Notices
from mprunner.serialize import walk


def is_array(obj: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and type(obj).__module__.startswith("jax") and isinstance(obj, jax.Array)


def is_typed_key(obj: Any) -> bool:
    jax = sys.modules["jax"]
    return bool(jax.dtypes.issubdtype(obj.dtype, jax.dtypes.prng_key))


def is_key(obj: Any) -> bool:
    """What `jax.random.key` or `jax.random.PRNGKey` gives, or a batch of either."""
    if not is_array(obj):
        return False
    return is_typed_key(obj) or (obj.dtype == np.uint32 and obj.ndim <= 2 and obj.shape[-1:] == (2,))


def is_jitted(obj: Any) -> bool:
    return type(obj).__name__ == "PjitFunction" and type(obj).__module__.startswith("jaxlib")


def with_fresh_keys(function: Any, only_arguments: bool, notices: Notices) -> Callable[..., Any]:
    """`function`, with new keys on each call in the places where it holds some. `only_arguments` are a partial's."""
    if "jax" not in sys.modules:
        return function  # type: ignore[no-any-return]
    found = list(walk.walk(function, _may_hold_keys))
    paths = [part.path for part in found if is_key(part.value) and (not only_arguments or _is_argument(part.path))]
    held = {id(part.value) for part in found if is_key(part.value)}
    for jitted in (part.value for part in found if is_jitted(part.value)):
        for part in walk.walk(jitted.__wrapped__, _may_hold_keys):
            if is_key(part.value) and id(part.value) not in held:
                notices.tell(
                    f"the key {walk.name_of(part.path)!r} is compiled into a jitted function, which therefore draws "
                    "the same numbers on every step. Pass it as an argument: Policy(act, params=params, key=key)"
                )
    if paths:
        return _Rekeyed(function, paths)
    own = [part.path for part in found if is_key(part.value)]
    return _UsingOwnKeys(function, own, notices) if own else function


def _may_hold_keys(obj: Any) -> bool:
    return not (is_array(obj) or is_jitted(obj) or type(obj).__module__.startswith(("torch", "logging")))


def _is_argument(path: walk.Route) -> bool:
    while path[0] == (walk.Way.ATTRIBUTE, "func"):
        path = path[1:]
    return path[0] in ((walk.Way.ATTRIBUTE, "args"), (walk.Way.ATTRIBUTE, "keywords"))


class _UsingOwnKeys:
    """Warns if a call leaves all of the policy's keys as they were."""

    def __init__(self, function: Any, paths: list[walk.Route], notices: Notices) -> None:
        self._function = function
        self._paths = paths
        self._notices = notices

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        paths, self._paths = self._paths, []
        before = [walk.get(self._function, path) for path in paths]
        output = self._function(*args, **kwargs)
        with contextlib.suppress(LookupError):
            if paths and all(walk.get(self._function, path) is key for path, key in zip(paths, before, strict=True)):
                self._notices.tell(
                    f'with inference="central" the key {walk.name_of(paths[0])!r} is used as it is, and the policy '
                    "does not renew it. If it samples with that key, it draws the same numbers on every step. Pass it "
                    "as an argument: Policy(act, params=params, key=key)"
                )
        return output


class _Rekeyed:
    """The keys come from `random`, which has a stream in each runner. Afterwards the policy has its own again."""

    def __init__(self, function: Any, paths: list[walk.Route]) -> None:
        self._function, self._paths = function, paths

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        own = self._keys()
        try:
            for path, key in own.items():
                self._function = walk.put(self._function, path, _key_like(key))
            return self._function(*args, **kwargs)
        finally:
            for path in self._keys().keys() & own.keys():
                self._function = walk.put(self._function, path, own[path])

    def _keys(self) -> dict[walk.Route, Any]:
        keys = {}
        for path in self._paths:
            try:
                keys[path] = walk.get(self._function, path)
            except LookupError:
                continue
        return {path: key for path, key in keys.items() if is_key(key)}


def _key_like(key: Any) -> Any:
    jax, is_typed = sys.modules["jax"], is_typed_key(key)
    like = jax.random.key_data(key) if is_typed else key
    data = np.frombuffer(random.randbytes(like.nbytes), np.uint32).reshape(like.shape)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key)) if is_typed else jax.numpy.asarray(data)
