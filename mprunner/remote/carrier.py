"""Writes and reads a space's values as frames: the raw columns of its `Codec`, whose layout the space alone decides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from mprunner import interrupts
from mprunner.remote import descriptions, wire
from mprunner.remote.errors import RefusedError
from mprunner.shm import Columns, Key
from mprunner.spaces.codec import SIZES, Codec, VariableLeaf
from mprunner.spaces.ragged import offsets_of

MAX_ELEMENTS = 1 << 22  # of one part of a variable-size value, such as a text's bytes or a graph's nodes
_LENGTH = np.dtype("<i8")


class Carrier:
    """Writes and reads values of `space`. A space that would need a pickle raises `TypeError`."""

    def __init__(self, space: spaces.Space[Any], name: str) -> None:
        self.codec = Codec(space, name)
        self.description = descriptions.describe(space, name)
        self.row_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.codec.leaves)
        if self.row_bytes > wire.MAX_BYTES:
            raise ValueError(f"{name}: expected values of at most {wire.MAX_BYTES} bytes, found {self.row_bytes}")

    @classmethod
    def described(cls, description: Any, name: str) -> Carrier:
        """Build the carrier of a space that a peer has described, or raise `RefusedError`."""
        space = descriptions.build(description, name)
        try:
            return cls(space, name)
        except (ValueError, TypeError) as error:
            raise RefusedError(str(error)) from None

    def write(self, columns: Sequence[np.ndarray]) -> list[bytes]:
        """Return the frames of a batch of values."""
        return [column.tobytes() for column in (columns if self.codec.fixed else self.codec.pack((), columns).values())]

    def write_one(self, value: Any) -> list[bytes]:
        """Return the frames of one value. Raises `SpaceMismatch` if it does not fit the space."""
        if (plain := self.codec.plain) is not None:
            return [np.asarray(plain.store(value), plain.dtype).tobytes()]
        columns = self.codec.empty(1)
        self.codec.write(columns, 0, value)
        return self.write(columns)

    def read(self, frames: wire.Frames, count: int) -> list[np.ndarray]:
        """Read the columns of `count` values, which may be read-only. Each frame's size is checked before its use."""
        codec = self.codec
        if codec.fixed:
            return [wire.take(frames, (count, *leaf.shape), leaf.dtype, leaf.name) for leaf in codec.leaves]
        packed: Columns = {}
        with interrupts.held(but_ctrl_c=True):
            try:
                _read_packed(codec, (), frames, count, packed)
                return codec.fit(codec.view((), packed, (count,)), count)
            except RefusedError:
                raise
            except (ValueError, TypeError, IndexError, RuntimeError, StopIteration) as error:
                raise RefusedError(f"{codec.name}: expected parts that make up a value: {error!s:.200}") from None


def _read_packed(codec: Codec, prefix: Key, frames: wire.Frames, count: int, packed: Columns) -> None:
    """Read the frames of `Codec.pack` into `packed`, with offsets in the place of its lengths."""
    for at, leaf in enumerate(codec.leaves):
        if not isinstance(leaf, VariableLeaf):
            packed[(*prefix, at)] = wire.take(frames, (count, *leaf.shape), leaf.dtype, leaf.name)
            continue
        for part, inner in enumerate(leaf.codecs):
            lengths = wire.take(frames, (count,), _LENGTH, inner.name)
            if lengths.min(initial=0) < 0 or lengths.sum(dtype=float) > MAX_ELEMENTS:
                raise RefusedError(f"{inner.name}: expected 0 to {MAX_ELEMENTS} elements, found lengths {lengths}")
            offsets = packed[(*prefix, at, part, SIZES)] = offsets_of(lengths)
            _read_packed(inner, (*prefix, at, part), frames, int(offsets[-1]), packed)


def hello(observations: Carrier, actions: Carrier, *more: Any) -> list[bytes]:
    """Return the message that tells a peer the spaces."""
    arrays: list[bytes] = []
    described = [wire.plain(one.description, arrays, (one.codec.name,)) for one in (observations, actions)]
    return wire.pack(["hello", wire.VERSION, *described, *more], *arrays)
