"""Upgrades a replay file of version 1, which has no extras or priorities and links only the steps of one episode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

LACKING_ARRAYS = ("truncated", "first", "back")


def upgrade_header(header: Mapping[str, Any]) -> dict[str, Any]:
    """Return the header with the entries that version 2 added. Its `key` is None, since no sample can name one."""
    return {**header, "extras": [], "alpha": None, "key": None, "extra_columns": {"keys": [], "parts": []}}


def complete_arrays(arrays: Mapping[str, np.ndarray], tail: int, head: int, size: int) -> None:
    """Work out "back" and "first" in place, from the other arrays of a ring of `size` slots.

    A row counts as first if it follows no other and has brought its own `obs`. "truncated" stays False.
    """
    after, back, sources = arrays["after"], arrays["back"], arrays["sources"]
    slots = np.arange(tail, head) % size
    leading = slots[after[slots] >= 0]
    back[after[leading]] = (after[leading] - leading) % size
    arrays["first"][slots] = (back[slots] == 0) & (sources[slots, -1] < 0)
