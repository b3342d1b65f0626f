"""The worker's side of shipping: a private copy of a policy, as fresh as its snapshot."""

from __future__ import annotations

import pickle
import sys
from typing import Any

import numpy as np

from mprunner.policy.calling import Caller, Policy
from mprunner.policy.skeleton import Loaded
from mprunner.policy.snapshot import DATA, SKELETON
from mprunner.policy.watch import Watch, watch
from mprunner.shm import Columns


class Replica:
    """One skeleton, loaded. Runners take turns on it, and none sees what another left behind."""

    def __init__(self) -> None:
        self.caller: Caller | None = None  # for the runner to fill; dropped with the policy
        self._loaded: Loaded | None = None
        self._watch: Watch | None = None
        self._loads = 0

    def renew(self, columns: Columns) -> tuple[Policy, list[Any]]:
        """The policy exactly as it was frozen, and its generators with their kinds."""
        if self._loaded is not None and self._watch is not None and self._watch.unchanged():
            self._loaded.data[:] = columns[DATA]
        else:
            self.caller = self._watch = None
            path, skeleton = pickle.loads(np.ascontiguousarray(columns[SKELETON]).data)
            sys.path += [folder for folder in path if folder not in sys.path]
            self._loaded = Loaded(skeleton, columns[DATA])
            self._loads += 1
            # Not for a skeleton that is used once, and ever more rarely for a policy that changes itself.
            if self._loads > 1 and self._loads & (self._loads - 1) == 0:
                self._watch = watch(self._loaded.policy, self._loaded.arrays)
        return self._loaded.policy, self._loaded.generators


class Replicas:
    """A worker's replicas of the skeletons that it met last."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._replicas: dict[int, Replica] = {}

    def find(self, skeleton_id: int) -> Replica:
        """The replica of this skeleton. A new one takes the place of the one that was used longest ago."""
        known = self._replicas.pop(skeleton_id, None)
        replica = self._replicas[skeleton_id] = Replica() if known is None else known
        if len(self._replicas) > self._most:
            del self._replicas[next(iter(self._replicas))]
        return replica
