"""A recurrent policy's hidden state, kept for each env between steps and between calls."""

from __future__ import annotations

from typing import Any

import numpy as np

from mprunner import tree
from mprunner.envs.casting import as_array, describe
from mprunner.errors import SpaceMismatch
from mprunner.policy.calling import Caller, Decision


class HiddenState:
    """The state of `count` envs, as arrays with the envs first.

    The policy may batch on any axis (an LSTM uses the second). `axes` has the policy's nesting,
    with that axis for each leaf.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.axes: Any = None
        self.leaves: list[np.ndarray] = []

    def begin(self, caller: Caller | None, starting: Any) -> None:
        """Prepare for a call of `caller`. A state that another kind of policy left is dropped."""
        if caller is None or caller.initial_state is None:
            self.axes, self.leaves = None, []
            return
        one, axes = _initial(caller, self.count), batch_axes(caller)
        fresh = [np.moveaxis(leaf, axis, 0) for leaf, axis in zip(tree.leaves(one), tree.leaves(axes), strict=True)]
        if axes != self.axes or [(a.shape, a.dtype) for a in fresh] != [(a.shape, a.dtype) for a in self.leaves]:
            self.axes, self.leaves = axes, [leaf.copy() for leaf in fresh]
        for leaf, new in zip(self.leaves, fresh, strict=True):
            leaf[starting] = new[starting]

    def decide(self, caller: Caller, obs: list[np.ndarray], starting: Any, rows: Any = ...) -> Decision:
        """Call a recurrent policy, after resetting the envs in `starting`. Only `rows` keep their new state."""
        if len(starting):
            self._keep(_initial(caller, self.count), starting)
        decision = caller(obs, self.count, tree.apply(caller.to_input, arrange(self.axes, self.leaves)))
        if decision.state is None:
            raise SpaceMismatch('policy: it has initial_state, so expected a dict with "action" and "state"')
        self._keep(decision.state, rows)
        return decision

    def _keep(self, state: Any, rows: Any) -> None:
        try:
            given = tree.leaves(tree.apply(lambda _, leaf: leaf, self.axes, state))
        except (KeyError, ValueError, TypeError, IndexError):
            raise SpaceMismatch(
                f"the policy's state: expected initial_state's nesting, found {describe(state)}"
            ) from None
        for leaf, axis, new in zip(self.leaves, tree.leaves(self.axes), given, strict=True):
            kept, array = np.moveaxis(leaf, 0, axis), as_array(new)
            if array.shape != kept.shape or array.dtype != kept.dtype:
                raise SpaceMismatch(f"the policy's state: expected {describe(kept)}, found {describe(array)}")
            leaf[rows] = np.moveaxis(array, axis, 0)[rows]


def _initial(caller: Caller, count: int) -> Any:
    assert caller.initial_state is not None
    state = caller.without_gradients(caller.initial_state, count)
    return tree.apply(as_array, tuple(state) if isinstance(state, list) else state)


def batch_axes(caller: Caller) -> Any:
    """The axis of each leaf of the policy's state that grows with the batch."""
    return tree.apply(_batch_axis, _initial(caller, 2), _initial(caller, 3))


def arrange(axes: Any, leaves: list[np.ndarray]) -> Any:
    """A private copy of a state, as the policy has it. It is contiguous, which cuDNN demands."""
    pairs = zip(leaves, tree.leaves(axes), strict=True)
    return tree.refill(axes, (np.moveaxis(leaf, 0, axis).copy() for leaf, axis in pairs))


def _batch_axis(one: np.ndarray, other: np.ndarray) -> int:
    grown = [axis for axis, (a, b) in enumerate(zip(one.shape, other.shape, strict=False)) if a != b]
    if len(grown) != 1:
        raise SpaceMismatch(
            f"initial_state: expected one axis of size batch_size, found shapes {one.shape} and {other.shape}"
        )
    return grown[0]
