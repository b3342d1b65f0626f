"""Packs consecutive steps into the messages of the stream between a sender and a server.

    sender                                                server
    ["hello", version, rollout_id, session, resumed, n]   ["hello", version, obs space, action space]
    ["steps", n, count] + obs, action, reward, flags      ["stored", n + count]

`n` is the sequence number of the first step that is not confirmed. A session is one sender's life.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from mprunner.errors import SpaceMismatch
from mprunner.remote import wire
from mprunner.remote.carrier import Carrier
from mprunner.remote.errors import RefusedError
from mprunner.remote.grpc import protos
from mprunner.remote.grpc.steps import StepData
from mprunner.spaces import ragged
from mprunner.spaces.casting import as_array
from mprunner.spaces.codec import Codec, Leaf

_OUTCOMES = {"reward": wire.DTYPES["f8"], "terminal": wire.DTYPES["b1"], "timeout": wire.DTYPES["b1"]}


class Batch(NamedTuple):
    """Consecutive steps, as columns `[N, ...]`."""

    obs: list[np.ndarray]
    action: list[np.ndarray]
    reward: np.ndarray
    terminal: np.ndarray
    timeout: np.ndarray

    def rows(self, index: Any) -> Batch:
        """Return the steps at `index`."""
        return Batch(*[_each(lambda column: column[index], part) for part in self])

    def followed_by(self, other: Batch) -> Batch:
        """Return these steps and then the other's, as a copy."""
        return Batch(*[_each(ragged.join, *both) for both in zip(self, other, strict=True)])


def _each(function: Callable[..., Any], *parts: Any) -> Any:
    return list(map(function, *parts)) if isinstance(parts[0], list) else function(*parts)


class BatchFormat:
    """Stacks, writes and reads batches of steps for one pair of spaces."""

    def __init__(self, observations: Carrier, actions: Carrier) -> None:
        self.observations, self.actions = observations, actions
        self.step_bytes = observations.row_bytes + actions.row_bytes + sum(d.itemsize for d in _OUTCOMES.values())
        self.most_steps = max(1, min(protos.BATCH_STEPS, protos.BATCH_BYTES // self.step_bytes))

    def stack(self, steps: Sequence[StepData]) -> Batch:
        """Stack `steps`, or a first part of them if one does not fit the spaces.

        Raises `SpaceMismatch` if the very first does not fit.
        """
        try:
            return self._stack(steps)
        except SpaceMismatch:
            if len(steps) == 1:
                raise
        return self.stack(steps[: len(steps) // 2])

    def _stack(self, steps: Sequence[StepData]) -> Batch:
        return Batch(
            _columns(self.observations.codec, [step.observation for step in steps]),
            _columns(self.actions.codec, [step.action for step in steps]),
            np.array([step.reward for step in steps], np.float64),
            np.array([step.terminal for step in steps], bool),
            np.array([step.timeout for step in steps], bool),
        )

    def write(self, number: int, batch: Batch) -> list[bytes]:
        """Return the message for a batch whose first step has the sequence number `number`."""
        columns = [*self.observations.write(batch.obs), *self.actions.write(batch.action)]
        return wire.pack(["steps", number, len(batch.reward)], *columns, *(part.tobytes() for part in batch[2:]))

    def read(self, kind: str, fields: list[Any], frames: wire.Frames) -> tuple[int, Batch]:
        """Return the sequence number and the batch in a message that `write` made."""
        if kind != "steps":
            raise RefusedError(f"expected 'steps', found {kind!r:.40}")
        number, count = wire.expect(kind, fields, int, int)
        if not 0 < count <= self.most_steps:
            raise RefusedError(f"expected a batch of 1 to {self.most_steps} steps, found {count}")
        obs, action = self.observations.read(frames, count), self.actions.read(frames, count)
        outcomes = [wire.take(frames, (count,), dtype, name) for name, dtype in _OUTCOMES.items()]
        wire.finish(frames)
        return number, Batch(obs, action, *outcomes)


def serialized(frames: list[bytes]) -> bytes:
    """Return a message's frames as one protobuf message."""
    return protos.Frames(frame=frames).SerializeToString()  # type: ignore[no-any-return]


def parsed(data: bytes) -> tuple[str, list[Any], wire.Frames]:
    """Undo `serialized`, and return the message's kind, its fields and its other frames."""
    try:
        return wire.unpack(protos.Frames.FromString(data).frame[: wire.MAX_FRAMES + 1])
    except DecodeError:
        raise RefusedError("expected a protobuf message of frames, found other bytes") from None


def fit_number(leaf: Leaf, value: Any) -> Any:
    """Cast a value as `Leaf.store` does. As in kiox, one number may have the shape () or (1,)."""
    if (
        leaf.shape in ((), (1,))
        and not isinstance(value, dict | tuple)
        and (array := as_array(value)).shape in ((), (1,))
    ):
        value = array.reshape(leaf.shape)
    return leaf.store(value)


def _columns(codec: Codec, values: list[Any]) -> list[np.ndarray]:
    parts = [values] if codec.plain is not None else zip(*map(codec.split, values), strict=True)
    return [_column(leaf, same) for leaf, same in zip(codec.leaves, parts, strict=True)]


def _column(leaf: Leaf, values: Sequence[Any]) -> np.ndarray:
    """Stack the values of one leaf, all at once where that changes none of them."""
    try:
        stacked = np.array(values)
        if stacked.dtype.kind != "f" or leaf.dtype.kind == "f":  # or large integers may have been rounded
            return leaf.fit(stacked, len(values))
    except ValueError:
        pass  # one by one, the error is about one value
    column = np.empty((len(values), *leaf.shape), leaf.dtype)
    for row, value in enumerate(values):
        column[row] = fit_number(leaf, value)
    return column
