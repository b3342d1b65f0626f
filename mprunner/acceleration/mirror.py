"""`Mirror`: a private copy of a policy in this process, which follows the original.

An accelerated policy is recorded and tried out on one, so that the user's own is never touched.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from mprunner.policy import loading
from mprunner.policy.calling import Policy, StandIn
from mprunner.policy.loading import LoadedPolicy
from mprunner.policy.publish import dumped_or_explained
from mprunner.policy.skeleton import SerializedPolicy
from mprunner.serialize.detector import ChangeDetector, watch

_mirrors: weakref.WeakKeyDictionary[StandIn, Mirror] = weakref.WeakKeyDictionary()


class Mirror:
    def __init__(self) -> None:
        self.accelerators: dict[Any, Any] = {}  # what has been made for the present copy
        self._original: Policy | None = None
        self._dumped: SerializedPolicy | None = None
        self._watch: ChangeDetector | None = None
        self._loaded: LoadedPolicy | None = None
        self._derives = False

    def follow(self, policy: Policy) -> LoadedPolicy:
        """A copy of `policy` as it is now. It is the same one as long as only the values of arrays change."""
        dumped, loaded = self._dumped, self._loaded
        if policy is not self._original or self._watch is None or not self._watch.unchanged():
            self._watch, before = None, dumped
            dumped = dumped_or_explained(policy, "to be accelerated", "or pass only the network")
            if before is None or before.skeleton != dumped.skeleton:
                loaded = self._loaded = None
            elif policy is self._original:
                self._watch = watch(policy, dumped.arrays, loaded=True, left_out=dumped.left_out)
            self._original, self._dumped = policy, dumped
        assert dumped is not None
        if loaded is not None and not dumped.has_device_data and dumped.matches(loaded.data):
            return loaded
        data = dumped.data()
        if loaded is None or (self._derives and not loaded.holds(data)):
            return self._load(dumped.skeleton, data)
        if not loaded.holds(data):
            loaded.renew(data)
        return loaded

    def _load(self, skeleton: bytes, data: np.ndarray) -> LoadedPolicy:
        import torch

        self._loaded, self.accelerators = None, {}
        with torch.inference_mode(False):
            loaded = loading.load(skeleton, data, None)
        self._derives, self._loaded = loaded.may_derive(), loaded
        return loaded


def of(stand_in: StandIn) -> Mirror:
    return _mirrors.get(stand_in) or _mirrors.setdefault(stand_in, Mirror())
