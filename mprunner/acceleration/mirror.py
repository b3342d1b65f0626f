"""`Mirror`: a private copy of a policy in this process, which follows the original.

An accelerated policy is recorded and tried out on such a copy, so that the user's own is never touched.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from mprunner.policy import structure
from mprunner.policy.calling import Policy, StandIn
from mprunner.policy.culprits import serialized_or_explained
from mprunner.policy.structure import LoadedPolicy, SerializedPolicy
from mprunner.serialize.detector import ChangeDetector, detector_for

_mirrors: weakref.WeakKeyDictionary[StandIn, Mirror] = weakref.WeakKeyDictionary()


class Mirror:
    """Keeps a copy of one policy up to date."""

    def __init__(self) -> None:
        self.accelerators: dict[Any, Any] = {}  # what has been made for the present copy
        self._original: Policy | None = None
        self._serialized: SerializedPolicy | None = None
        self._detector: ChangeDetector | None = None
        self._loaded: LoadedPolicy | None = None
        self._derives = False

    def follow(self, policy: Policy) -> LoadedPolicy:
        """Return a copy of `policy` as it is now. It is the same copy as long as only the weights change."""
        if policy is not self._original or self._detector is None or not self._detector.unchanged():
            self._serialize(policy)
        serialized, loaded = self._serialized, self._loaded
        assert serialized is not None
        source = serialized.weights
        if loaded is not None and not source.has_device_data and source.matches(loaded.weights.values):
            return loaded
        weights = source.read()
        if loaded is not None and loaded.weights.holds(weights):
            return loaded
        if loaded is None or self._derives:
            return self._load(serialized.structure, weights)
        loaded.weights.renew(weights)
        return loaded

    def _serialize(self, policy: Policy) -> None:
        self._detector, before = None, self._serialized
        new = serialized_or_explained(policy, "to be accelerated", "or pass only the network")
        if before is None or before.structure != new.structure:
            self._loaded = None
        elif policy is self._original:
            self._detector = detector_for(policy, new.weights.arrays, loaded=True, left_out=new.left_out)
        self._original, self._serialized = policy, new

    def _load(self, pickled: bytes, weights: np.ndarray) -> LoadedPolicy:
        import torch

        self._loaded, self.accelerators = None, {}
        with torch.inference_mode(False):
            loaded = structure.load(pickled, weights, None)
        self._derives, self._loaded = loaded.may_derive(), loaded
        return loaded


def of(stand_in: StandIn) -> Mirror:
    """Return the mirror of an accelerated policy, which lasts as long as that does."""
    return _mirrors.get(stand_in) or _mirrors.setdefault(stand_in, Mirror())
