"""The form of a recurrent policy's state: its nesting, each leaf's batch axis, and the kinds of array."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

from mprunner import tree
from mprunner.errors import SpaceMismatch
from mprunner.policy.caller import Caller
from mprunner.policy.state_leaf import Convert
from mprunner.spaces.casting import as_array, describe

_COPIED_BYTES = 1 << 16  # up to here a result's state is a copy, so that keeping it does not keep the whole result


class Nesting(NamedTuple):
    """Trees that are nested as the state is."""

    axes: Any  # each leaf's axis that grows with the batch
    is_bfloat16: Any = None  # None if no leaf is

    def arrange(self, leaves: list[np.ndarray]) -> Any:
        """Return a contiguous state, as the policy has it, from arrays with the envs first."""
        pairs = zip(leaves, split(self.axes, self.axes), strict=True)
        moved = (np.moveaxis(leaf, 0, axis) for leaf, axis in pairs)
        return join(self.axes, [a.copy() if a.nbytes <= _COPIED_BYTES else np.ascontiguousarray(a) for a in moved])


class States(NamedTuple):
    """A state before and after some steps, as arrays with the envs first."""

    nesting: Nesting
    initial: list[np.ndarray]
    final: list[np.ndarray]


def split(axes: Any, state: Any) -> list[Any]:
    """Return the leaves of `state`, which are wherever `axes` has one."""
    found: list[Any] = []
    tree.apply_with_lists(lambda _, leaf: found.append(leaf), axes, state)
    return found


def join(axes: Any, leaves: list[Any]) -> Any:
    remaining = iter(leaves)
    return tree.apply_with_lists(lambda _: next(remaining), axes)


class StateForm:
    """A state's nesting and batch axes, as read from the policy's initial states for two and for three envs."""

    def __init__(self, caller: Caller) -> None:
        two, three = caller.new_state(2), caller.new_state(3)
        if two is None:
            raise SpaceMismatch("initial_state: expected arrays or tensors, found None")
        self._nested = _axes(two, three)
        self._is_flat = type(self._nested) is tuple and all(type(axis) is int for axis in self._nested)
        self.axes: list[int] = self.split(self._nested)
        leaves = self.split(two)
        self.converters: list[Convert] = [caller.state_converter(leaf) for leaf in leaves]
        flags = ["bfloat16" in str(getattr(leaf, "dtype", "")) for leaf in leaves]
        self.nesting = Nesting(self._nested, self.join(flags) if True in flags else None)

    def split(self, state: Any) -> list[Any]:
        if state is None:
            raise SpaceMismatch('policy: it has initial_state, so expected a dict with "action" and "state"')
        if type(self._nested) is int:
            return [state]
        if self._is_flat and type(state) is tuple and len(state) == len(self._nested):
            return list(state)
        try:
            return split(self._nested, state)
        except (KeyError, ValueError, TypeError, IndexError):
            raise SpaceMismatch(
                f"the policy's state: expected initial_state's nesting, found {describe(state)}"
            ) from None

    def join(self, leaves: list[Any]) -> Any:
        if type(self._nested) is int:
            return leaves[0]
        return tuple(leaves) if self._is_flat else join(self._nested, leaves)

    def arrays(self, state: Any) -> list[np.ndarray]:
        return [as_array(leaf) for leaf in self.split(state)]


def _axes(two: Any, three: Any) -> Any:
    return tree.apply(_axes_of_node, two, three)


def _axes_of_node(two: Any, three: Any) -> Any:
    """Return the batch axis of a leaf. A list is a container, unless it is itself the batch or holds only numbers."""
    is_list = isinstance(two, list) and isinstance(three, list) and len(two) == len(three)
    if is_list and not (two and all(isinstance(item, numbers.Number) for item in two)):
        return list(map(_axes, two, three))
    one, other = as_array(two), as_array(three)
    if one.dtype == object and not one.ndim:
        raise SpaceMismatch(
            f"initial_state: expected arrays or tensors in tuples, lists and dicts, found {describe(two)}"
        )
    grown = [axis for axis, (a, b) in enumerate(zip(one.shape, other.shape, strict=False)) if a != b]
    if len(grown) != 1:
        raise SpaceMismatch(
            f"initial_state: expected one axis of size batch_size, found shapes {one.shape} and {other.shape}"
        )
    return grown[0]
