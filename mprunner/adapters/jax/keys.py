"""Gives a policy new JAX keys on each step, so that it does not draw the same numbers again."""

from __future__ import annotations

import contextlib
import random
from typing import Any

import jax
import numpy as np

from mprunner import notices
from mprunner.adapters.jax import arrays
from mprunner.policy.adapter import Call, FrameworkAdapter, Function
from mprunner.policy.binding import Setting
from mprunner.serialize import walk


class FreshKeys(FrameworkAdapter):
    def around(self, function: Function, call: Call, setting: Setting) -> Function:
        return _with_fresh_keys(function, setting.keeps_own_streams)


def _with_fresh_keys(function: Function, only_arguments: bool) -> Function:
    """Wrap `function` so that each key it holds is new on each call. `only_arguments` means only a partial's."""
    found = list(walk.walk(function, _may_hold_keys))
    keys = [part for part in found if arrays.is_key(part.value)]
    paths = [key.path for key in keys if not only_arguments or _is_argument(key.path)]
    held = {id(key.value) for key in keys}
    for jitted in (part.value for part in found if arrays.is_jitted(part.value)):
        for part in walk.walk(jitted.__wrapped__, _may_hold_keys):
            if arrays.is_key(part.value) and id(part.value) not in held:
                notices.warn_once(
                    f"the key {walk.name_of(part.path)!r} is compiled into a jitted function, which therefore draws "
                    "the same numbers on every step. Pass it as an argument: Policy(act, params=params, key=key)"
                )
    if paths:
        return _Rekeyed(function, paths)
    return _UsingOwnKeys(function, [key.path for key in keys]) if keys else function


def _may_hold_keys(obj: Any) -> bool:
    return not (arrays.is_array(obj) or arrays.is_jitted(obj) or type(obj).__module__.startswith(("torch", "logging")))


def _is_argument(path: walk.Route) -> bool:
    while path[0] == (walk.Way.ATTRIBUTE, "func"):
        path = path[1:]
    return path[0] in ((walk.Way.ATTRIBUTE, "args"), (walk.Way.ATTRIBUTE, "keywords"))


class _UsingOwnKeys:
    """Warns if a call leaves all of the policy's keys as they were."""

    def __init__(self, function: Any, paths: list[walk.Route]) -> None:
        self._function = function
        self._paths = paths

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        paths, self._paths = self._paths, []
        before = [walk.get(self._function, path) for path in paths]
        output = self._function(*args, **kwargs)
        with contextlib.suppress(LookupError):
            if paths and all(walk.get(self._function, path) is key for path, key in zip(paths, before, strict=True)):
                notices.warn_once(
                    f'with inference="central" the key {walk.name_of(paths[0])!r} is used as it is, and the policy '
                    "does not renew it. If it samples with that key, it draws the same numbers on every step. Pass it "
                    "as an argument: Policy(act, params=params, key=key)"
                )
        return output


class _Rekeyed:
    """Calls a function with new keys, and then puts its own back. They come from the runner's stream of `random`."""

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
        return {path: key for path, key in keys.items() if arrays.is_key(key)}


def _key_like(key: Any) -> Any:
    is_typed = arrays.is_typed_key(key)
    like = jax.random.key_data(key) if is_typed else key
    data: Any = np.frombuffer(random.randbytes(like.nbytes), np.uint32).reshape(like.shape)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key)) if is_typed else jax.numpy.asarray(data)
