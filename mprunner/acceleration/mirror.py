"""`Mirror`: a private copy of a policy in this process, which follows the original.

An accelerated policy is recorded and tried out on such a copy, so that the user's own is never touched.
"""

from __future__ import annotations

import os
import threading
from typing import Any

from mprunner.policy import structure
from mprunner.policy.calling import Policy
from mprunner.policy.structure import LoadedPolicy
from mprunner.policy.tracker import Tracker
from mprunner.policy.weights import SharedWeights

_turn = threading.RLock()


def turn() -> threading.RLock:
    """Return the lock for reading the user's settings or lending them a copy's, which two threads must not mix."""
    return _turn


def _after_fork() -> None:
    global _turn
    _turn = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


class Mirror:
    """Keeps a copy of one policy up to date."""

    def __init__(self) -> None:
        self.accelerators: dict[Any, Any] = {}  # what has been made for the present copy
        self._tracker = Tracker("to be accelerated", "or pass only the network", by_attributes=True)
        self._structure = b""
        self._address = 0  # of the copy's weights
        self._loaded: LoadedPolicy | None = None

    def follow(self, policy: Policy) -> LoadedPolicy:
        """Return a copy of `policy` as it is now. It is the same copy as long as only weights and numbers change."""
        with _turn:
            return self._follow(policy)

    def _follow(self, policy: Policy) -> LoadedPolicy:
        tracker = self._tracker
        tracker.update(policy)
        assert tracker.original is not None
        serialized, loaded = tracker.original.serialized, self._loaded
        if serialized.structure is not self._structure and serialized.structure != self._structure:
            self._loaded = loaded = None
        self._structure, source = serialized.structure, serialized.weights
        if loaded is None or source.has_device_data or source.update(loaded.weights.values.data, self._address, False):
            weights = SharedWeights(source.read())
            if loaded is None or not loaded.weights.is_up_to(weights):
                if loaded is not None and loaded.takes_new_weights():
                    loaded.weights.renew(weights)
                else:
                    loaded = self._load(serialized.structure, weights)
        loaded.original = source
        loaded.amend(tracker.pickled_numbers)
        if loaded.reads_originals and loaded.has_other_originals():
            self._loaded = None
            return self._follow(policy)
        return loaded

    def _load(self, pickled: bytes, weights: SharedWeights) -> LoadedPolicy:
        import torch

        self._loaded, self.accelerators = None, {}
        with torch.inference_mode(False):
            loaded = structure.load(pickled, weights, None)
        loaded.is_accelerated = True
        loaded.detector  # noqa: B018
        self._loaded, self._address = loaded, loaded.weights.values.ctypes.data
        return loaded
