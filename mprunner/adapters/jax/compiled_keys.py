"""Refuses a policy that samples with a key which a jitted function has taken for a constant.

Such a key cannot be replaced, so every step and every runner would get the same noise. But a constant key may also be
unused, or make a fixed table such as a random projection. So the first step is watched, and a policy is refused only
if that step proves the fault. Any other gets a warning.
"""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from mprunner import interrupts, notices
from mprunner.adapters.jax import arrays
from mprunner.serialize import walk

_ROWS = 64  # enough for samples of a discrete action to differ
_ADVICE = "Make it a parameter, as in act(obs, params, key), and pass it: Policy(act, params=params, key=key)"

_passed: weakref.WeakSet[Any] = weakref.WeakSet()
"""The jitted functions of the policies that have been watched and not refused."""


def is_new(part: walk.Holding) -> bool:
    """Tell whether a place holds a jitted function that has not been watched yet."""
    return arrays.is_jitted(part.value) and part.value not in _passed


def warn(name: str) -> None:
    """Warn of a key that is compiled in."""
    notices.warn_once(
        f"the key {name!r} is compiled into a jitted function, so all steps and all runners share it. If the policy "
        f"samples with that key, its samples repeat. {_ADVICE}"
    )


class _JittedCall(NamedTuple):
    jitted: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


class Watched:
    """Calls a policy, and on the first step looks at each call that it makes of a jitted function."""

    def __init__(self, function: Any, name: str, is_compiled_in: bool) -> None:
        """`name` is that of the suspected key. `is_compiled_in` says that nothing but a jitted function holds it."""
        self._function, self._name, self._is_compiled_in = function, name, is_compiled_in
        self._has_passed = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_passed:
            return self._function(*args, **kwargs)
        root, calls = [self._function], list[_JittedCall]()
        found = list(walk.walk(root, arrays.may_hold_keys))
        with contextlib.ExitStack() as undo:
            for part in filter(is_new, found):
                undo.enter_context(_replaced(root, part, _noting_calls(part.value, calls)))
            output = root[0](*args, **kwargs)
        self._judge(calls, output, {id(part.value) for part in found})
        _passed.update(part.value for part in found if is_new(part))
        self._has_passed = True
        return output

    def _judge(self, calls: list[_JittedCall], output: Any, held: set[int]) -> None:
        is_suspect = self._is_compiled_in
        for call in calls:
            draws = _draws_of(call)
            if draws == {False} and _returns_noise(call, output, held):
                raise TypeError(
                    f"policy: the key {self._name!r} is compiled into a jitted function, so every step and every "
                    f"runner would sample with the same noise. {_ADVICE}"
                )
            is_suspect |= bool(draws) and not any(map(arrays.is_key, jax.tree.leaves((call.args, call.kwargs))))
        if is_suspect:
            warn(self._name)


def _noting_calls(jitted: Any, calls: list[_JittedCall]) -> Any:
    @functools.wraps(jitted)
    def noting(*args: Any, **kwargs: Any) -> Any:
        output = jitted(*args, **kwargs)
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(output)):
            calls.append(_JittedCall(jitted, args, kwargs, output))
        return output

    return noting


@contextlib.contextmanager
def _replaced(root: list[Any], part: walk.Holding, value: Any) -> Iterator[None]:
    """Put `value` into a place for a block."""
    path, before, after = _put(root, part.path, value)
    try:
        yield
    finally:
        with contextlib.suppress(LookupError):
            if walk.get(root, path) is after:
                walk.put(root, path, before)
            elif walk.get(root, part.path) is value:  # in a holder that the policy has made anew
                _put(root, part.path, part.value)


def _put(root: list[Any], path: walk.Route, value: Any) -> tuple[walk.Route, Any, Any]:
    """Put `value` at `path`, copying each holder that cannot change. Return the changed place, and both its values."""
    holder, before, (_, name) = walk.get(root, path[:-1]), walk.get(root, path), path[-1]
    copy: Any
    if type(holder) is functools.partial and name == "func":
        copy = functools.partial(value, *holder.args, **holder.keywords)
    elif type(holder) is types.MethodType and name == "__func__":
        copy = types.MethodType(value, holder.__self__)
    elif type(holder) in (staticmethod, classmethod, property):
        copy = type(holder)(value)
    else:
        copy = walk.put(holder, path[-1:], value)
    return (path, before, value) if copy is holder else _put(root, path[:-1], copy)


def _draws_of(call: _JittedCall) -> set[bool]:
    """Return for the random draws of a call whether their keys depend on any argument. JAX has kept the trace."""
    try:
        jaxpr = call.jitted.trace(*call.args, **call.kwargs).jaxpr.jaxpr
    except (RuntimeError, TypeError, ValueError):  # as for an argument that the call has donated
        return set()
    return set(_draws(jaxpr, [True] * len(jaxpr.invars)))


def _draws(jaxpr: Any, inputs_vary: list[bool]) -> Iterator[bool]:
    varying = {id(one) for one, varies in zip(jaxpr.invars, inputs_vary, strict=True) if varies}
    for equation in jaxpr.eqns:
        operands_vary = [id(one) in varying for one in equation.invars]
        if any(operands_vary):
            varying.update(map(id, equation.outvars))
        if equation.primitive.name in ("random_bits", "random_gamma"):
            yield operands_vary[0]
        passed_on = {"jit": operands_vary, "pjit": operands_vary, "cond": operands_vary[1:]}
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                body: Any = getattr(inner, "jaxpr", inner)
                yield from _draws(body, passed_on.get(equation.primitive.name, [any(operands_vary)] * len(body.invars)))


def _returns_noise(call: _JittedCall, output: Any, held: set[int]) -> bool:
    """Tell whether the policy's `output` has a result of `call` that differs among envs with the same observation.

    A fixed table gives all such envs the same result. `held` has the `id` of each of the policy's own arrays.
    """

    def first_row_repeated(leaf: Any) -> Any:
        is_batch = id(leaf) not in held and getattr(leaf, "ndim", 0) > 0 and not arrays.is_key(leaf)
        return leaf[:1].repeat(_ROWS, 0) if is_batch else leaf

    try:
        args, kwargs = jax.tree.map(first_row_repeated, (call.args, call.kwargs))
        pairs = list(zip(jax.tree.leaves(call.output), jax.tree.leaves(call.jitted(*args, **kwargs)), strict=True))
    except Exception as error:  # the user's code may raise anything for another size of batch
        if interrupts.came_from_handler(error):
            raise
        return False
    noisy = [result for result, repeated in pairs if _has_unlike_rows(repeated)]
    steady = [result for result, repeated in pairs if not _has_unlike_rows(repeated)]
    return any(_is_among(leaf, noisy) and not _is_among(leaf, steady) for leaf in jax.tree.leaves(output))


def _has_unlike_rows(array: Any) -> bool:
    if np.shape(array)[:1] != (_ROWS,) or arrays.is_key(array):
        return False
    return not jax.numpy.allclose(array, array[0], rtol=1e-3, atol=1e-4, equal_nan=True)


def _is_among(leaf: Any, results: list[Any]) -> bool:
    return not arrays.is_key(leaf) and any(np.array_equal(leaf, one) for one in results if not arrays.is_key(one))
