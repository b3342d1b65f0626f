"""`StateLeaf`: one array of a recurrent policy's state, kept as the policy's own kind of array between steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from mprunner import libraries
from mprunner.spaces.casting import as_array, fit

Convert: TypeAlias = Callable[[np.ndarray], Any]
"""Gives an array as the policy takes it, on the same memory where it can."""

_LARGE_BYTES = 1 << 15  # from here on, a copy of a leaf costs more than the care that avoids it


class StateLeaf:
    """During a call `value` is whatever the policy returned last, and no copy of that.

    This class serves numpy's arrays and those that cannot be changed. A `StateAdapter` gives one for other kinds.
    """

    def __init__(self, value: Any, like: np.ndarray, axis: int, convert: Convert) -> None:
        """`value` is `convert(like)`. That array is contiguous, batched on `axis`, and nobody else's."""
        self.value, self.axis, self.convert = value, axis, convert
        self.shape, self.size, self.dtype = like.shape, like.size, like.dtype
        self.is_large = like.nbytes >= _LARGE_BYTES
        self._envs_first = (axis, *range(axis), *range(axis + 1, like.ndim))
        self._is_private = True  # whether its memory was allocated here
        self._is_disposable = True  # whether the policy at least keeps nothing else in it
        self._last_returned: Any = None

    def turned(self, array: np.ndarray) -> np.ndarray:
        """Return a view of an array like this leaf, with the envs first."""
        return array.transpose(self._envs_first) if self.axis and array.ndim == len(self.shape) else array

    def rows_of(self, value: Any) -> Any:
        """Return `value`, which is like this leaf, with the envs first and in a form that `write` takes."""
        return self.turned(as_array(value))

    def take(self, new: Any) -> None:
        """Go on with what the policy has returned."""
        given = self.value
        if new is given:
            return
        is_alike = type(new) is type(given) and new.dtype == given.dtype and new.shape == given.shape
        if not (is_alike and self.can_pass_on(new)):
            self.own(self.made_alike(new))
            return
        self.value = new
        if not self.is_large:
            self._is_private = False
        elif self.address(new) != self.address(given):
            # What comes back twice, although it was not passed in, may be one of the policy's constants.
            last, self._last_returned = self._last_returned, new
            self._is_private = False
            self._is_disposable = last is not None and self.address(last) != self.address(new)

    def write(self, rows: Any, new: Any, is_alone: bool = True) -> None:
        """Set the envs `rows` to `new`, which has those first. `is_alone`: no other leaf lies in this one's memory."""
        if self.is_large and self._is_disposable and is_alone and self.write_in_place(rows, new):
            return
        array = as_array(self.value).copy()
        self.turned(array)[rows] = new
        self.own(self.convert(array))

    def settle(self) -> None:
        """Hold the values in memory that the policy cannot reach, for it is about to serve someone else."""
        if not self._is_private:
            self.own(self.copied())
        self._last_returned = None

    def own(self, value: Any) -> None:
        """Go on with a `value` that nothing else refers to."""
        self.value = value
        self._is_private = self._is_disposable = True

    # What depends on the kind of array

    def can_pass_on(self, new: Any) -> bool:
        """Tell whether the policy may get `new` as it is. Strides choose kernels, and so can change a last bit."""
        return type(new) is not np.ndarray or (new.flags.c_contiguous and new.flags.writeable)

    def made_alike(self, new: Any) -> Any:
        """Return a private copy of `new`, with the type, dtype and layout of `value`."""
        return self.convert(np.array(fit(new, self.shape, self.dtype, "the policy's state"), order="C"))

    def write_in_place(self, rows: Any, new: Any) -> bool:
        """Change `value` itself, and tell whether that was possible."""
        if type(self.value) is not np.ndarray:
            return False
        self.turned(self.value)[rows] = new
        return True

    def copied(self) -> Any:
        """Return a copy of `value` that the policy cannot change."""
        return self.value.copy() if type(self.value) is np.ndarray else self.value

    def address(self, value: Any) -> int:
        """Return a number that two values share only if they begin in the same memory."""
        return value.ctypes.data if type(value) is np.ndarray else id(value)


class StateAdapter(libraries.Adapter):
    """How the state is kept in a library's arrays, if those can be changed in place or lie on a device."""

    def leaf_class(self, value: Any) -> type[StateLeaf] | None:
        """Return the class for a leaf with this value, or None if that is not one of this library's."""
        return None


def make_leaf(array: np.ndarray, axis: int, convert: Convert = np.asarray) -> StateLeaf:
    """Return a leaf that takes over `array`, which is contiguous and batched on `axis`."""
    value = convert(array)
    for adapter in libraries.adapters(StateAdapter):
        if (kind := adapter.leaf_class(value)) is not None:
            return kind(value, array, axis, convert)
    return StateLeaf(value, array, axis, convert)
