"""The parent's side of shipping: freezing a policy into shared memory."""

from __future__ import annotations

import functools
import inspect
import os
import pickle
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from mprunner import arguments, handlers
from mprunner.policy import generators
from mprunner.policy.adapter import chosen_interaction, forward_of
from mprunner.policy.calling import Policy, eager
from mprunner.policy.skeleton import SerializedPolicy, same_bytes
from mprunner.policy.snapshot import DATA, SKELETON, Contents, Header, Snapshot
from mprunner.serialize.detector import ChangeDetector, watch
from mprunner.shm import Layout, Ring, Segment

_BAGGAGE_BESIDE_WEIGHTS = 1 << 18
_BAGGAGE_ALONE = 1 << 24  # without torch weights, arrays may well be the policy itself


class Publisher:
    """Freezes one policy again and again, doing as little as its changes allow."""

    _contents: Contents  # of the last snapshot
    _data: np.ndarray  # its column `DATA`

    def __init__(self, ring: Ring, versions: Iterator[int], as_original: bool = False) -> None:
        """`as_original` is `SerializedPolicy`'s."""
        self._ring = ring
        self._versions = versions
        self._as_original = as_original
        self._given: Any = None
        self._dumped: SerializedPolicy | None = None
        self._watch: ChangeDetector | None = None
        self._last: Snapshot | None = None  # while the skeleton is the same
        self._interaction: str | None = None
        self._repeats, self._warned = 0, False
        self.nbytes = 0  # of the last snapshot

    def publish(self, given: Any) -> Snapshot:
        """A snapshot of `given` as it is now: the last one again, if nothing has changed."""
        if chosen_interaction() != self._interaction:
            self._dumped = self._watch = None
            self._interaction = chosen_interaction()
        if not self.is_unchanged(given):
            self._dump(given)
        dumped = self._dumped
        assert dumped is not None
        if self._last is not None and not dumped.has_device_data:
            if dumped.matches(self._data):
                return self._last
            held, self._last = weakref.ref(self._last), None
            if held() is None:  # nothing else refers to the last snapshot, so its memory serves again
                dumped.write(self._data)
                self._last = Snapshot(next(self._versions), *self._contents)
                return self._last
        return self._publish_in_new_memory(dumped)

    def is_unchanged(self, given: Any) -> bool:
        """Whether `given` is known to be the last policy again, with nothing new but its arrays' values."""
        is_same = given is self._given or _same_method(given, self._given)
        return is_same and self._watch is not None and self._watch.unchanged()

    def generator_states(self) -> list[Any]:
        """The present state of each generator of the last policy, or None where there is none."""
        assert self._dumped is not None
        return [generators.state_if_any(one) for one in self._dumped.generators]

    def _publish_in_new_memory(self, dumped: SerializedPolicy) -> Snapshot:
        lease = self._ring.lease(self._layout)
        data = lease.columns[DATA]
        dumped.write(data)
        # Weights on a device can be compared only once they have been copied.
        if self._last is not None and same_bytes(data, self._data):
            return self._last
        lease.columns[SKELETON][:] = self._skeleton
        self._last = None  # an interrupt must not leave it at odds with the next two
        self._data = data
        self._contents = Contents(self._skeleton_id, lease, Segment.find(lease.block[0]))
        self._last = Snapshot(next(self._versions), *self._contents)
        return self._last

    def _dump(self, given: Any) -> None:
        policy = given if isinstance(given, Policy) else Policy(given)
        if self._as_original:
            dumped = dumped_or_explained(policy, "to be copied", "or pass only the network", as_original=True)
        else:
            dumped = dumped_or_explained(policy, "for the workers", 'pass only the network, or use inference="central"')
        self._watch, before, self._dumped = None, self._dumped, None
        if before is None or before.skeleton != dumped.skeleton:
            self._last = None
            header = Header(dumped.skeleton, sys.path, dumped.mutable_spans, self._interaction)
            self._skeleton = np.frombuffer(pickle.dumps(header), np.uint8)
            self._layout = Layout({SKELETON: (self._skeleton.shape, np.uint8), DATA: ((dumped.nbytes,), np.uint8)})
            self.nbytes = self._layout.nbytes
            self._skeleton_id, self._repeats = int.from_bytes(os.urandom(7)), 0
            self._warn_of_baggage(policy, dumped)
        else:
            self._repeats += 1
            if self._repeats & (self._repeats - 1) == 0:  # ever more rarely, should watching not pay
                self._watch = watch((given, policy), dumped.arrays, left_out=dumped.left_out)
        self._given, self._dumped = given, dumped

    def _warn_of_baggage(self, policy: Policy, dumped: SerializedPolicy) -> None:
        weights = dumped.weight_bytes
        baggage = dumped.nbytes + len(dumped.skeleton) - weights
        if self._warned or baggage < max(1.5 * weights, _BAGGAGE_BESIDE_WEIGHTS if weights else _BAGGAGE_ALONE):
            return
        self._warned = True
        sizes = [_size(part) or 0 for part in _attributes(eager(policy).obj).values()]
        culprit = _culprit(eager(policy).obj, lambda part: (_size(part) or 0) >= max(baggage / 3, *sizes, 0) * 0.9)
        arguments.warn(
            f"the policy carries {baggage / 1e6:.2f} MB beside {weights / 1e6:.2f} MB of weights, most of it in "
            f"{culprit}, and all of it is copied to the workers on each call. Leave it out with __getstate__, "
            "or pass only the network."
        )


def dumped_or_explained(policy: Policy, purpose: str, other_ways: str, as_original: bool = False) -> SerializedPolicy:
    try:
        return SerializedPolicy(policy, as_original=as_original)
    except Exception as error:
        handlers.pass_on(error)
        culprit = _culprit(eager(policy).obj, lambda part: _size(part) is None)
        raise TypeError(
            f"policy: expected something that can be pickled {purpose}, but {culprit} cannot be: {error}. "
            f"Leave it out with __getstate__, {other_ways}"
        ) from error


def _same_method(one: Any, other: Any) -> bool:
    """`agent.act` is a new object each time that it is written."""
    return inspect.ismethod(one) and inspect.ismethod(other) and one == other


def _size(obj: Any) -> int | None:
    """The bytes other than weights that `obj` would ship, or None if it cannot be pickled."""
    try:
        dumped = SerializedPolicy(obj)
    except Exception as error:
        handlers.pass_on(error)
        return None
    return dumped.nbytes + len(dumped.skeleton) - dumped.weight_bytes


def _attributes(obj: Any) -> dict[str, Any]:
    """Only for the wording of a message, which is not worth an exception."""
    try:
        return {str(name): part for name, part in _parts_of(obj).items()}
    except Exception as error:
        handlers.pass_on(error)
        return {}


def _parts_of(obj: Any) -> dict[Any, Any]:
    if inspect.ismethod(obj):
        obj = obj.__self__
    if isinstance(obj, functools.partial):
        return {"func": obj.func, "args": obj.args, **obj.keywords}
    if inspect.isfunction(obj):
        variables = inspect.getclosurevars(obj)
        return {**variables.globals, **variables.nonlocals}
    if isinstance(obj, dict):
        return obj
    attributes = dict(getattr(obj, "__dict__", {}))
    for group in ("_modules", "_buffers") if forward_of(obj) else ():
        attributes |= attributes.pop(group, {})
    return attributes


def _culprit(obj: Any, guilty: Any) -> str:
    """The dotted name of the attribute, up to three deep, for which `guilty` holds."""
    path: list[str] = []
    for _ in range(3):
        found = next(((name, part) for name, part in _attributes(obj).items() if guilty(part)), None)
        if found is None or (path and found[0].startswith("_")):
            break
        path.append(found[0])
        obj = found[1]
    return f"its attribute {'.'.join(path)!r}" if path else f"this {type(obj).__name__}"
