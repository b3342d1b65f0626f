"""A recurrent policy's hidden state, kept for each env between steps and between calls."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from mprunner.errors import SpaceMismatch
from mprunner.formats import checkpoint_1
from mprunner.policy.caller import Caller, Decision
from mprunner.policy.state_form import Convert, Nesting, StateForm, split
from mprunner.shm import Columns
from mprunner.spaces.casting import as_array, describe, fit, is_on_device, is_tensor

_LARGE_BYTES = 1 << 15  # from here on, a copy of a leaf costs more than the care that avoids it


class _Leaf:
    """One array of the state. During a call it is whatever the policy returned last, and no copy of that."""

    def __init__(self, array: np.ndarray, axis: int) -> None:
        """`array` is contiguous, batched on `axis`, and nobody else's."""
        self.value: Any = array
        self.axis = axis
        self.shape = array.shape
        self.dtype = array.dtype
        self.is_large = array.nbytes >= _LARGE_BYTES
        self._convert: Convert = np.asarray
        self._is_private = True  # whether its memory was allocated here
        self._is_disposable = True  # whether the policy at least keeps nothing else in it
        self._last_returned: Any = None

    def envs_first(self) -> np.ndarray:
        return self._turned(as_array(self.value))

    def _turned(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, self.axis, 0) if self.axis else array

    def rows_of(self, value: Any) -> Any:
        """`value`, which is like this leaf, with the envs first. It stays on the device if both are on one."""
        if is_on_device(value) and is_on_device(self.value):
            return value.movedim(self.axis, 0)
        return self._turned(as_array(value))

    def hand_to(self, convert: Convert) -> None:
        self.value, self._convert = convert(as_array(self.value)), convert

    def take(self, new: Any) -> None:
        """Go on with what the policy has returned."""
        given = self.value
        if new is given:
            return
        if (
            type(new) is not type(given)
            or new.dtype != given.dtype
            or new.shape != given.shape
            or not _is_like(new, given)
        ):
            self._own(self._made_alike(new))
            return
        self.value = new
        if not self.is_large:
            self._is_private = False
        elif _address(new) != _address(given):
            # What comes back twice, although it was not passed in, may be one of the policy's constants.
            last, self._last_returned = self._last_returned, new
            self._is_private, self._is_disposable = False, last is not None and _address(last) != _address(new)

    def _made_alike(self, new: Any) -> Any:
        given = self.value
        if is_on_device(given) and is_tensor(new) and new.shape == given.shape:  # noqa: SIM102
            if new.dtype == given.dtype or (new.is_floating_point() and given.is_floating_point()):
                return given.new_empty(given.shape).copy_(new.detach())
        return self._convert(np.array(fit(new, self.shape, self.dtype, "the policy's state"), order="C"))

    def write(self, rows: Any, new: Any, is_alone: bool = True) -> None:
        """`new` has the envs first. `is_alone` says that no other leaf lies in this one's memory."""
        if is_on_device(self.value):
            value = self.value.clone()
            value.movedim(self.axis, 0)[rows] = (new if is_tensor(new) else self._convert(new.copy())).to(value)
            self._own(value)
            return
        index, new = (*(slice(None),) * self.axis, rows), np.moveaxis(new, 0, self.axis) if self.axis else new
        in_place, value = self.is_large and self._is_disposable and is_alone, self.value
        if in_place and is_tensor(value) and value.dtype is sys.modules["torch"].bfloat16:
            with sys.modules["torch"].inference_mode():  # which the policy may have used
                value[index] = self._convert(np.ascontiguousarray(new))
        elif in_place and (is_tensor(value) or type(value) is np.ndarray):
            as_array(value)[index] = new  # several times quicker than torch's indexing
        else:
            array = as_array(self.value).copy()
            array[index] = new
            self._own(self._convert(array))

    def settle(self) -> None:
        """Hold the values in memory that the policy cannot reach, for it is about to serve someone else."""
        if not self._is_private:
            value = self.value
            self._own(value.clone() if is_tensor(value) else value.copy() if type(value) is np.ndarray else value)
        self._last_returned = None

    def _own(self, value: Any) -> None:
        self.value = value
        self._is_private = True
        self._is_disposable = True


def _is_like(new: Any, given: Any) -> bool:
    """Whether the policy may get `new` as it is. Strides choose kernels, and cuDNN demands a contiguous state."""
    if type(new) is np.ndarray:
        return new.flags.c_contiguous and new.flags.writeable
    return not is_tensor(new) or (new.is_contiguous() and not new.requires_grad and new.device == given.device)


def _address(value: Any) -> int:
    if type(value) is np.ndarray:
        return value.ctypes.data
    return int(value.data_ptr()) if is_tensor(value) else id(value)


class HiddenState:
    """The state of `count` envs. The policy may batch each leaf on any axis (an LSTM uses the second)."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.nesting: Nesting | None = None
        self._leaves: list[_Leaf] = []
        self._starts_alike: bool | None = None  # whether a large state's initial rows are all the same, in this call

    def leaves(self) -> list[np.ndarray]:
        """Arrays with the envs first, which are valid until the next step."""
        return [leaf.envs_first() for leaf in self._leaves]

    def axes(self) -> list[int]:
        """The batch's axis in each leaf."""
        return [leaf.axis for leaf in self._leaves]

    def saved(self) -> tuple[Any, list[np.ndarray]]:
        """A private copy, as checkpoints store it: `Nesting.axes`, and the leaves."""
        return self.nesting and self.nesting.axes, [leaf.copy() for leaf in self.leaves()]

    def restore(self, axes: Any, leaves: list[np.ndarray]) -> None:
        self.nesting = None if axes is None else Nesting(axes)
        pairs = zip(leaves, split(axes, axes), strict=True)
        self._leaves = [_Leaf(np.moveaxis(leaf, 0, axis).copy(), axis) for leaf, axis in pairs]

    def forget(self) -> None:
        self.nesting, self._leaves = None, []

    def begin(self, caller: Caller, starting: Any) -> None:
        """Prepare for a call of a recurrent policy. A state that another kind of policy left is dropped."""
        initial, form = caller.new_state(self.count), StateForm(caller)
        fresh, axes = form.arrays(initial), form.axes
        kinds = [(array.shape, array.dtype) for array in fresh]
        if self.nesting is not None and self.nesting.axes != form.nesting.axes:
            kept = checkpoint_1.unstacked_state(form.nesting.axes, self.nesting.arrange(self.leaves()))
            self._leaves = list(map(_Leaf, kept, axes))
        if [(leaf.shape, leaf.dtype) for leaf in self._leaves] != kinds:
            self._leaves, starting = [_Leaf(array.copy(), axis) for array, axis in zip(fresh, axes, strict=True)], ()
        self.nesting = form.nesting
        self._form = form
        self._starts_alike = None
        for leaf, array, convert in zip(self._leaves, fresh, form.converters, strict=True):
            leaf.hand_to(convert)
            if len(starting):
                leaf.write(starting, np.moveaxis(array, leaf.axis, 0)[starting])

    def decide(self, caller: Caller, obs: list[np.ndarray], starting: Any, inputs: Columns, idle: Any) -> Decision:
        """Call the policy, after resetting the envs in `starting`. The state of those in `idle` stays as it is."""
        leaves, form = self._leaves, self._form
        if len(starting):
            self.write(starting, self._initial_rows(caller, starting))
        kept = [leaf.rows_of(leaf.value)[idle] for leaf in leaves] if len(idle) else None
        decision = caller(obs, self.count, inputs, (form.join([leaf.value for leaf in leaves]),))
        for leaf, new in zip(leaves, form.split(decision.state), strict=True):
            leaf.take(new)
        if kept is not None:
            self.write(idle, kept)
        return decision

    def write(self, rows: Any, new: list[Any]) -> None:
        """Set the state of the envs `rows`, from arrays with those envs first."""
        addresses = [_address(leaf.value) for leaf in self._leaves if leaf.is_large]
        for leaf, array in zip(self._leaves, new, strict=True):
            leaf.write(rows, array, len(set(addresses)) == len(addresses))

    def _initial_rows(self, caller: Caller, rows: Any) -> list[Any]:
        """Making a whole KV cache for the sake of one env would cost as much as a step."""
        count = len(rows) if self._starts_alike else self.count
        pairs = zip(self._form.split(caller.new_state(count)), self._leaves, strict=True)
        arrays = [leaf.rows_of(value) for value, leaf in pairs]
        if self._starts_alike:
            return arrays
        for array, leaf in zip(arrays, self._leaves, strict=True):
            if math.prod(array.shape) != math.prod(leaf.shape):
                raise SpaceMismatch(f"initial_state: expected shape {leaf.shape} as before, found {describe(array)}")
        if self._starts_alike is None:
            is_large = any(leaf.is_large for leaf in self._leaves) and not any(map(is_on_device, arrays))
            self._starts_alike = is_large and all(np.array_equal(array[1:], array[:-1]) for array in arrays)
        return [array[rows] for array in arrays]

    def settle(self) -> None:
        """Call this before the policy acts for anyone else."""
        for leaf in self._leaves:
            leaf.settle()
