"""A policy's outputs: how they are checked, and how they get into the columns of a stretch of steps.

The first output of a policy is checked in full by `OutputReader`, which gives a `Decision`. From that output an
`OutputForm` learns where its arrays lie. A later output of the same form is checked only for its types, dtypes and
shapes, and any other goes back to the reader.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mprunner import interrupts, tree
from mprunner.errors import SpaceMismatch
from mprunner.policy.binding import named_outputs
from mprunner.results.extras import EXTRAS, as_items
from mprunner.shm import Columns, Key
from mprunner.spaces.casting import as_array, converter_for, describe, is_tensor, mismatch
from mprunner.spaces.codec import Codec, Leaf

MEMBER = "member"  # the extra that says which member of a `Mixture` has acted. Its others come and go with that
_NAME_THE_PARTS = '. Name the parts of a tuple: Policy(policy, outputs=("action", ...))'


@dataclass(slots=True)
class Decision:
    """A policy's checked answer for a batch. Its arrays may be the policy's own, so copy them before the next call."""

    action: list[np.ndarray]
    extras: Columns
    state: Any = None


class Decisions:
    """The columns `[steps, envs, ...]` that an actor writes: the actions, and the extras that step 0 has fixed."""

    def __init__(
        self,
        action: list[np.ndarray],
        rows: tuple[int, int],
        make_column: Callable[[Key, tuple[int, ...], Any], np.ndarray] | None = None,
        has_gaps: bool = False,
    ) -> None:
        """`has_gaps` lets extras come and go, as they do while a policy's agents are absent."""
        self.action = action
        self.steps, self.n_envs = rows
        self.extras: Columns = {}
        self._make_column = make_column or (lambda key, shape, dtype: np.zeros(rows + shape, dtype))
        self._has_gaps = has_gaps

    def lay_out(self, extras: list[tuple[Key, tuple[int, ...], Any]]) -> list[np.ndarray]:
        """Make a column for each extra, given its key, shape and dtype. Return all columns, the actions' first."""
        self.extras = {key: self._make_column(key, shape, dtype) for key, shape, dtype in extras}
        return [*self.action, *self.extras.values()]

    def store(self, t: int, decision: Decision) -> None:
        """Write step `t`. Raises `SpaceMismatch` if its extras differ from those of step 0."""
        for column, rows in zip(self.action, decision.action, strict=True):
            column[t] = rows
        if t == 0:
            self.extras = {}
        columns, extras = self.extras, decision.extras
        is_mixed = (EXTRAS, MEMBER) in extras
        if t == 0 or self._has_gaps or is_mixed:
            for key, rows in extras.items():
                if key not in columns:
                    columns[key] = self._make_column(key, rows.shape[1:], rows.dtype)
                    if is_mixed:
                        columns[key].fill(0)
        elif len(extras) != len(columns):
            raise self._mismatch(extras)
        for key, rows in extras.items():
            if key not in columns or rows.dtype != columns[key].dtype or rows.shape != columns[key].shape[1:]:
                raise self._mismatch(extras)
            columns[key][t] = rows

    def _mismatch(self, extras: Columns) -> SpaceMismatch:
        before = {key[-1]: f"{column.dtype}{column.shape[1:]}" for key, column in self.extras.items()}
        now = {key[-1]: f"{rows.dtype}{rows.shape}" for key, rows in extras.items()}
        hint = ". Return one whose length varies as a list, with an array for each env" * (before.keys() == now.keys())
        return SpaceMismatch(f"the policy's extras: expected {before} as on the first step, found {now}{hint}")


class OutputReader(NamedTuple):
    """The rules by which one policy's outputs are read."""

    actions: Codec
    names: tuple[str | None, ...] | None  # of the parts of a tuple
    is_recurrent: bool
    pads_actions: bool  # whether they may be `[envs, 1, ...]`
    chunks: int | None = None  # if set, they are plans `[envs, H, ...]`, of which this many steps are read

    def read(self, output: Any, count: int) -> Decision:
        """Check all of what the policy returned for a batch of `count`."""
        if self.names is not None:
            output = named_outputs(output, self.names)
        if type(output) is not dict and isinstance(output, Mapping):  # such as a TensorDict
            output = dict(output.items())
        if not self.has_named_parts(output):
            return Decision(self._read_action(output, count), {})
        extras: Columns = {}
        for key, value in output.items():
            if key != "action" and (key != "state" or not self.is_recurrent):
                _add_extra(extras, (EXTRAS, key), value, count)
        return Decision(self._read_action(output["action"], count), extras, output.get("state"))

    def has_named_parts(self, output: Any) -> bool:
        """Tell an output with the key "action" from the action of a Dict space, which may have that key too."""
        if not (isinstance(output, dict) and "action" in output):
            return False
        template = self.actions.template
        return not (isinstance(template, dict) and output.keys() == template.keys())

    def _read_action(self, action: Any, count: int) -> list[np.ndarray]:
        try:
            parts = zip(self.actions.leaves, self.actions.split(action), strict=True)
            return [self.fit(leaf, count, part) for leaf, part in parts]
        except SpaceMismatch as error:
            hint = _NAME_THE_PARTS if isinstance(action, tuple) else ""
            raise SpaceMismatch(f"the policy's {error}, for a batch of {count}{hint}") from None

    def fit(self, leaf: Leaf, count: int, part: Any) -> np.ndarray:
        """Return one leaf of a batch of actions as its column takes it."""
        if self.chunks:
            plans = as_array(part)
            if plans.ndim < 2 or len(plans) != count or plans.shape[1] < self.chunks:
                raise mismatch("plan", f"actions [{count}, H, ...] with H of at least {self.chunks}", part)
            rows = plans[:, : self.chunks].reshape(count * self.chunks, *plans.shape[2:])
            return leaf.fit(rows, len(rows)).reshape(count, self.chunks, *leaf.shape)
        if self.pads_actions and getattr(part, "shape", None) == (count, 1, *leaf.shape):
            part = as_array(part)[:, 0]
        return leaf.fit(part, count)


def _add_extra(extras: Columns, key: Key, value: Any, count: int) -> None:
    if type(value) is not np.ndarray and not is_tensor(value) and isinstance(value, Mapping):  # the last test is slow
        for name, inner in value.items():
            _add_extra(extras, (*key, name), inner, count)
    elif value is not None:
        try:
            items = None if is_tensor(value) else as_items(value)
            array = as_array(value) if items is None else items
        except (ValueError, TypeError, RuntimeError) as error:
            if interrupts.came_from_handler(error):
                raise
            items, array = None, np.empty(0)
        if array.shape[:1] != (count,) or (items is None and array.dtype.kind not in "biufc"):
            raise SpaceMismatch(
                f"the policy's output {key[-1]!r}: expected numbers [{count}, ...], or a list of {count} texts or "
                f"sequences of numbers, found {describe(value)}"
            )
        extras[key] = array


class _NoForm(Exception):
    """An output has a part that only `OutputReader` can read."""


class OutputForm:
    """Where the arrays lie in outputs that look like one which has been read.

    It stores only an output for which the reader would give the very same values. Nodes are numbered in the order in
    which `store` finds them, and node 0 is a tuple around the output.
    """

    def __init__(self, reader: OutputReader, output: Any, decision: Decision) -> None:
        self.reader = reader
        self.extras = [(key, rows.shape[1:], rows.dtype) for key, rows in decision.extras.items()]
        self.state_key: Any = None  # in the output
        self._arrays = [*decision.action, *decision.extras.values()]
        self._containers: list[tuple[int, Any, Any, int]] = []  # each with its node, key, type and length
        self._leaves: list[tuple[int, Any, type, Callable[[Any], np.ndarray], Any, Any, int]] = []
        self._add(0, 0, output, self._column_numbers(output, decision))
        del self._arrays

    @classmethod
    def of(cls, reader: OutputReader, output: Any, decision: Decision) -> OutputForm | None:
        """Return the form of an `output` that `reader` has read as `decision`, if it is made of plain containers."""
        try:
            return cls(reader, output, decision)
        except _NoForm:
            return None

    def _column_numbers(self, output: Any, decision: Decision) -> Any:
        """Return the number of each array's column, nested as the output is. `...` marks a part that has none."""
        count, names = len(decision.action), self.reader.names
        action = self.reader.actions.join(range(count))
        if names is None and not self.reader.has_named_parts(output):
            return action
        numbers = tree.from_paths((key[1:], number) for number, key in enumerate(decision.extras, count))
        numbers["action"] = action
        if self.reader.is_recurrent and "state" in (names or output):
            numbers["state"], self.state_key = ..., "state" if names is None else names.index("state")
        if names is None:
            return numbers
        if numbers.keys() != set(names) - {None} or not self.reader.has_named_parts(numbers):
            raise _NoForm
        return tuple(... if name is None else numbers[name] for name in names)

    def _add(self, node: int, key: Any, value: Any, numbers: Any) -> None:
        if type(numbers) is int:
            self._add_leaf(node, key, value, numbers)
        elif numbers is not ...:
            if type(value) not in (dict, tuple, list) or len(value) != len(numbers):
                raise _NoForm
            self._containers.append((node, key, type(value), len(value)))
            own = len(self._containers)
            for inner, number in numbers.items() if type(numbers) is dict else enumerate(numbers):
                self._add(own, inner, value[inner], number)

    def _add_leaf(self, node: int, key: Any, value: Any, number: int) -> None:
        wanted, convert = self._arrays[number], converter_for(type(value))
        if wanted.dtype.hasobject and number >= len(self.reader.actions.leaves):
            raise _NoForm
        if convert is None or not _gives(convert, value, wanted):
            if number < len(self.reader.actions.leaves):
                convert = functools.partial(self.reader.fit, self.reader.actions.leaves[number], len(wanted))
            else:
                convert = as_array
        self._leaves.append((node, key, type(value), convert, wanted.dtype, wanted.shape, number))

    def store(self, output: Any, columns: list[np.ndarray], t: int) -> bool:
        """Write step `t` of `columns`, and tell whether `output` had this form. If not, some of it may be written."""
        nodes: list[Any] = [(output,)]
        try:
            for node, key, kind, length in self._containers:
                value: Any = nodes[node][key]
                if type(value) is not kind or len(value) != length:
                    return False
                nodes.append(value)
            for node, key, kind, convert, dtype, shape, number in self._leaves:
                value = nodes[node][key]
                if type(value) is not kind:
                    return False
                rows = convert(value)
                if rows.dtype is not dtype or rows.shape != shape:
                    return False
                columns[number][t] = rows
        except (KeyError, RuntimeError, TypeError, ValueError) as error:  # the reader will say what is wrong
            if interrupts.came_from_handler(error):
                raise
            return False
        return self.state_key != "state" or "state" in output

    def arrays_in(self, output: Any) -> list[tuple[int, np.ndarray]] | None:
        """Return each column's number with its array in an output that `store` has taken. None if any needs a cast."""
        nodes: list[Any] = [(output,)]
        for node, key, _, _ in self._containers:
            nodes.append(nodes[node][key])
        if any(leaf[3] is not np.asarray for leaf in self._leaves):
            return None
        return [(number, nodes[node][key]) for node, key, *_, number in self._leaves]


def _gives(convert: Callable[[Any], np.ndarray], value: Any, wanted: np.ndarray) -> bool:
    """Tell whether `convert` alone gives an array like `wanted`."""
    try:
        rows = convert(value)
    except (RuntimeError, TypeError):
        return False
    return rows.dtype is wanted.dtype and rows.shape == wanted.shape
