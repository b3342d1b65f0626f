"""Finds the first place at which two runs of an episode differ."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from mprunner import tree
from mprunner.results import Episode
from mprunner.spaces.ragged import Ragged


class Difference(NamedTuple):
    """Says that `field` first differs in `row`. `slight` means by no more than another CPU's rounding."""

    row: int
    field: str
    slight: bool


def first_difference(one: Episode, other: Episode) -> Difference | None:
    """Return the earliest difference in the order of cause and effect, or None if there is none."""
    found = []
    for field in ("obs", "action", "reward", "terminated", "truncated"):
        differences = tree.apply(_differing_row, getattr(one, field), getattr(other, field))
        found += [Difference(row, field, slight) for rows in tree.leaves(differences) for row, slight in rows]
    return min(found, key=lambda difference: difference.row, default=None)


def _differing_row(one: Any, other: Any) -> list[tuple[int, bool]]:
    count = min(len(one), len(other))
    rows = np.flatnonzero(differing_rows(one[:count], other[:count]))
    if not len(rows):
        return [] if len(one) == len(other) else [(count, False)]
    row = int(rows[0])
    floats = isinstance(one, np.ndarray) and one.dtype.kind == "f"
    return [(row, floats and np.allclose(one[row], other[row], rtol=1e-4, atol=1e-6, equal_nan=True))]


def differing_rows(one: Any, other: Any) -> Any:
    """Tell for each row of two arrays or texts whether they differ. NaN equals NaN."""
    one, other = rows_as_array(one), rows_as_array(other)
    differs = one != other
    if one.dtype.kind == "f":
        differs &= ~(np.isnan(one) & np.isnan(other))
    return differs.any(axis=tuple(range(1, differs.ndim)))


def rows_as_array(rows: Any) -> np.ndarray:
    """Return text as an array of `str` objects, and anything else as the array that it is."""
    return np.array(list(rows), object) if isinstance(rows, Ragged) else np.asarray(rows)
