"""Follows a policy's changing numbers through a recording, so that their next values need no new one.

A `Followed` takes the place of such a number. Arithmetic on it gives another, with the formula for its value. Where
one enters a tensor operation, the graph gets that formula. Any other use of it becomes a *condition*, under which alone
the recording holds: that a comparison turns out the same way, or that the value is the same.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from mprunner.infos.entries import NUMBER_TYPES
from mprunner.policy.structure import LoadedPolicy

Formula: TypeAlias = Callable[[], Any]


class Conditions:
    """What the numbers must be like for one recording to hold."""

    def __init__(self, loaded: LoadedPolicy) -> None:
        self._loaded, self._count = loaded, len(loaded.numbers)
        self._checks: list[tuple[Formula, Any]] = []

    def require(self, formula: Formula) -> Any:
        """Require a formula to keep its present value, and return that."""
        self._checks.append((formula, formula()))
        return self._checks[-1][1]

    def hold(self) -> bool:
        if len(self._loaded.numbers) != self._count:
            return False
        try:
            for formula, expected in self._checks:
                if formula() != expected:
                    return False
        except ArithmeticError:  # a new recording shows it in the policy's own code
            return False
        return True


class Followed:
    """Stands for a number. It is no subclass of `float`, whose value C code could read unseen."""

    __array_ufunc__ = None

    def __init__(self, formula: Formula, conditions: Conditions) -> None:
        self.formula, self.conditions = formula, conditions
        self.kind = conditions.require(lambda: type(formula()))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # for `isinstance`
        return self.kind

    def fixed(self) -> Any:
        """Return its value, which from now on is a condition."""
        self.conditions.require(lambda: repr(self.formula()))  # which tells -0.0 from 0.0
        return self.formula()

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.kind, name):
            raise AttributeError(name)
        return getattr(self.fixed(), name)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Make torch accept it as an argument. The recorder's mode sees the call first, and replaces it."""
        return NotImplemented


def _formula_of(operand: Any) -> Formula | None:
    if type(operand) is Followed:
        return operand.formula
    return (lambda: operand) if type(operand) in NUMBER_TYPES else None


def _binary(function: Callable[[Any, Any], Any], is_comparison: bool = False, is_reflected: bool = False) -> Any:
    def method(self: Followed, other: Any) -> Any:
        left, right = self.formula, _formula_of(other)
        if right is None:
            if hasattr(type(other), "__torch_function__"):
                return NotImplemented
            return function(other, self.fixed()) if is_reflected else function(self.fixed(), other)
        first, second = (right, left) if is_reflected else (left, right)
        if is_comparison:
            return self.conditions.require(lambda: function(first(), second()))
        return Followed(lambda: function(first(), second()), self.conditions)

    return method


def _unary(function: Callable[[Any], Any]) -> Any:
    return lambda self: Followed(lambda: function(self.formula()), self.conditions)


def _reading(function: Callable[..., Any]) -> Any:
    return lambda self, *args: function(self.fixed(), *args)


def _define_operators() -> None:
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        setattr(Followed, f"__{name}__", _binary(getattr(operator, name)))
        setattr(Followed, f"__r{name}__", _binary(getattr(operator, name), is_reflected=True))
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(Followed, f"__{name}__", _binary(getattr(operator, name), is_comparison=True))
    for name in ("neg", "pos", "abs"):
        setattr(Followed, f"__{name}__", _unary(getattr(operator, name)))
    for function in (float, int, complex, round, hash, repr, str, format, operator.index):
        setattr(Followed, f"__{function.__name__}__", _reading(function))
    Followed.__bool__ = lambda self: self.conditions.require(lambda: bool(self.formula()))  # type: ignore[attr-defined]


_define_operators()


@contextlib.contextmanager
def followed(loaded: LoadedPolicy) -> Iterator[Conditions]:
    """Put a `Followed` into each place that has been amended. The policy's settings must be in place."""
    conditions = Conditions(loaded)
    try:
        for table, key, _ in loaded.numbers.values():
            number = Followed(lambda table=table, key=key: table.before[key], conditions)  # type: ignore[misc]
            table.put(table.store, key, number if number.kind is not bool else number.fixed())
        loaded.pass_on_keywords()
        yield conditions
    finally:
        for table, key, _ in loaded.numbers.values():
            table.put(table.store, key, table.before[key])
        loaded.pass_on_keywords()
