"""`Snapshot`: a policy, frozen into shared memory."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mprunner.shm import Columns, Lease, Segment

SKELETON, DATA = ("skeleton",), ("data",)
"""The columns of a snapshot's lease. `skeleton` explains them."""


class Header(NamedTuple):
    """What the column `SKELETON` is the pickle of."""

    skeleton: bytes
    path: list[str]  # `sys.path`, to which a folder may have been added since the workers started
    mutable_spans: list[slice]  # as in `SerializedPolicy`
    interaction: str | None  # TorchRL's, if the user has set one


class Contents(NamedTuple):
    skeleton_id: int  # the same for snapshots that differ only in their data
    lease: Lease
    segment: Segment  # that of the lease, which another runner's workers would have to be sent


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A policy, frozen by `publish`. Pass it as the policy to skip the check on each call.

    `version` counts the changes of policy that its runner had seen by then.
    """

    version: int
    _skeleton_id: int = field(repr=False)
    _lease: Lease = field(repr=False)
    _segment: Segment = field(repr=False)

    def __reduce__(self) -> Any:
        raise TypeError("a Snapshot lives in this process's shared memory; pickle the policy instead")


def header_of(columns: Columns) -> Header:
    return pickle.loads(np.ascontiguousarray(columns[SKELETON]).data)  # type: ignore[no-any-return]


def contents_of(snapshot: Snapshot) -> Contents:
    return Contents(snapshot._skeleton_id, snapshot._lease, snapshot._segment)
