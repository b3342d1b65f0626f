"""`Snapshot`: a policy, frozen into shared memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mprunner.shm import Lease, Segment

SKELETON, DATA = ("skeleton",), ("data",)
"""The columns of a snapshot's lease. `skeleton` explains them."""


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


def contents_of(snapshot: Snapshot) -> Contents:
    return Contents(snapshot._skeleton_id, snapshot._lease, snapshot._segment)
