"""Writes and reads steps in the wire format of the kiox package, which has one `StepProto` for each."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from mprunner.remote import wire
from mprunner.remote.errors import RefusedError
from mprunner.remote.grpc import protos
from mprunner.remote.grpc.protocol import Batch, fit_number
from mprunner.remote.grpc.steps import StepData
from mprunner.spaces.casting import describe, fit
from mprunner.spaces.codec import Codec, Leaf

SUCCESS = "success"
_DTYPES = _UINT8, _INT32, _FLOAT32 = wire.DTYPES["u1"], wire.DTYPES["i4"], wire.DTYPES["f4"]
_REWARD = Leaf("reward", (), np.dtype(np.float64))


def write(step: StepData, rollout_id: int) -> bytes:
    """Return a step as kiox's message, cast to its three dtypes.

    Raises `SpaceMismatch` if the cast changes more than float rounding.
    """
    items = {name: _item(getattr(step, name), name) for name in ("observation", "action", "reward")}
    message = protos.StepProto(**items, terminal=step.terminal, timeout=step.timeout, rollout_id=rollout_id)
    return message.SerializeToString()  # type: ignore[no-any-return]


def read(data: bytes, observations: Codec, actions: Codec) -> tuple[int, Batch]:
    """Return the `rollout_id` and the step in a message. An item's arrays are the leaves of its space, in order."""
    try:
        message = protos.StepProto.FromString(data)
    except DecodeError:
        raise RefusedError("expected a StepProto, found other bytes") from None
    return message.rollout_id, Batch(
        _columns(message.observation, observations.leaves, "observation"),
        _columns(message.action, actions.leaves, "action"),
        _columns(message.reward, [_REWARD], "reward")[0],
        np.array([message.terminal], bool),
        np.array([message.timeout], bool),
    )


def _item(value: Any, name: str) -> dict[str, Any]:
    arrays = [_array(part, name) for part in (value if isinstance(value, tuple) else (value,))]
    return {
        "length": len(arrays),
        "shape": [{"dim": array.shape} for array in arrays],
        "data": [array.tobytes() for array in arrays],
        "dtype": [_DTYPES.index(array.dtype) for array in arrays],
    }


def _array(value: Any, name: str) -> np.ndarray:
    if isinstance(value, dict | tuple):
        raise TypeError(f"{name}: a kiox server takes a number, an array or a tuple of them, found {describe(value)}")
    if not isinstance(value, np.ndarray):
        return fit([value], (1,), _FLOAT32, name)
    small = value.dtype.kind == "b" or value.dtype == _UINT8
    return fit(value, value.shape, _FLOAT32 if value.dtype.kind == "f" else _UINT8 if small else _INT32, name)


def _columns(item: Any, leaves: list[Leaf], name: str) -> list[np.ndarray]:
    counts = (item.length, len(item.shape), len(item.data), len(item.dtype))
    if set(counts) != {len(leaves)}:
        raise RefusedError(
            f"{name}: expected {len(leaves)} arrays, found a length, shapes, data and dtypes of {counts}"
        )
    columns, frames = [], iter(item.data)
    for leaf, given, code in zip(leaves, item.shape, item.dtype, strict=True):
        shape = tuple(given.dim[: wire.MAX_AXES + 1])
        if shape != leaf.shape and not (math.prod(leaf.shape) == 1 and shape in ((), (1,))):
            raise RefusedError(f"{leaf.name}: expected shape {leaf.shape}, found shape {shape}")
        if not 0 <= code < len(_DTYPES):
            raise RefusedError(f"{leaf.name}: expected the dtype UINT8, INT32 or FLOAT32, found {code}")
        with np.errstate(invalid="ignore"):  # a signalling NaN is data too
            columns.append(fit_number(leaf, wire.take(frames, shape, _DTYPES[code], leaf.name))[None])
    return columns
