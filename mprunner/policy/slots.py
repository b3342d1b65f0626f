"""`Slots`: copies a policy's tensors or arrays straight into columns, for as long as its outputs keep one form."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from mprunner import handlers
from mprunner.policy.caller import Caller
from mprunner.shm import Columns


class Slots:
    """The columns `[rows, envs, ...]` of an output's tensors, by their keys in that dict or tuple.

    It stores only an output for which `Caller.read` would give the very same arrays.
    """

    def __init__(self, container: type | None, size: int, columns: Mapping[Any, np.ndarray], leaf: type | None) -> None:
        """`container` is the output's type and `size` its length. A bare `leaf` has the key None."""
        self._container: Any = container
        self._size, self._of_arrays = size, leaf is np.ndarray
        self._slots = [(key, column, column.dtype, column.shape[1:]) for key, column in columns.items()]

    @classmethod
    def for_actions(cls, caller: Caller, action: np.ndarray) -> Slots:
        """For bare actions of the kind that the policy is given."""
        leaf = sys.modules["torch"].Tensor if caller.takes_tensors else np.ndarray
        return cls(leaf, 0, {None: action}, leaf) if caller.outputs is None else NO_SLOTS

    @classmethod
    def like(cls, output: Any, caller: Caller, action: np.ndarray, extras: Columns) -> Slots:
        """For outputs like this one, which has been read as `action` and `extras`."""
        known = {np.ndarray, getattr(sys.modules.get("torch"), "Tensor", np.ndarray)}
        columns = {key[1]: column for key, column in extras.items() if len(key) == 2} | {"action": action}
        names: dict[Any, Any] = {}
        if type(output) in known:
            return cls(type(output), 0, {None: action}, type(output))
        if type(output) is dict and caller.outputs is None:
            names = {key: key for key in output}
        elif type(output) is tuple and caller.outputs is not None:
            names = {at: name for at, name in enumerate(caller.outputs) if name is not None}
        leaves = {type(output[key]) for key in names}
        if set(names.values()) != set(columns) or len(leaves) != 1 or not leaves <= known:
            return NO_SLOTS
        return cls(type(output), len(output), {key: columns[name] for key, name in names.items()}, leaves.pop())

    def sources(self, output: Any) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each column with its array, of an output of arrays that `store` has taken."""
        return [(column, output[key] if self._size else output) for key, column, _, _ in self._slots]

    def store(self, output: Any, row: int) -> bool:
        """Whether `output` had the expected form. If not, some of it may have been stored."""
        if type(output) is not self._container or (self._size and len(output) != self._size):
            return False
        try:
            for key, column, dtype, shape in self._slots:
                values = output[key] if self._size else output
                values = values if self._of_arrays else values.numpy()
                if type(values) is not np.ndarray or values.dtype is not dtype or values.shape != shape:
                    return False
                column[row] = values
        except (AttributeError, KeyError, RuntimeError, TypeError) as error:  # no plain tensor on the CPU
            handlers.pass_on(error)
            return False
        return True


NO_SLOTS = Slots(None, 0, {}, None)
