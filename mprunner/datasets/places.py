"""Finds where in its file HDF5 has put an array, so that its rows can later be read without HDF5."""

from __future__ import annotations

import enum
import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from h5py import h5d, h5s, h5z

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HEADER_BYTES = 1024  # more than an array's header has, apart from any data inside it


class Packing(enum.Enum):
    """How the rows of an array are stored."""

    RAW = enum.auto()  # as numpy has them, in one chunk or many
    GZIP = enum.auto()  # in chunks of whole rows
    CONSTANT = enum.auto()  # text that is the same in every row, which is kept in memory
    JPEG = enum.auto()  # this and the next are read through the storage's own library
    OTHER = enum.auto()


class Format(NamedTuple):
    """What the arrays of several episodes must share to be read together."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # of a row
    packing: Packing = Packing.OTHER
    tile: tuple[int, ...] = ()  # the part of a row that one chunk has

    @property
    def has_whole_rows(self) -> bool:
        return self.packing is Packing.RAW and self.tile == self.shape

    @property
    def grid(self) -> tuple[int, ...]:
        """The tiles along each axis of a row."""
        return tuple(-(-size // step) for size, step in zip(self.shape, self.tile, strict=True))

    @property
    def tile_bytes(self) -> int:
        return math.prod(self.tile) * self.dtype.itemsize


@dataclass(slots=True)
class Place:
    """One array of one episode."""

    path: tuple[str, ...]
    format: Format
    rows: int
    height: int = 1  # the rows in a chunk
    chunks: tuple[tuple[int, int], ...] = ()  # the offset and size of each, in row-major order
    constant: str | None = None


def is_plain_file(descriptor: int) -> bool:
    """Tell whether HDF5's addresses are the file's offsets. They are not if it begins with a block of the user's."""
    return os.pread(descriptor, len(_SIGNATURE), 0) == _SIGNATURE


def located(place: Place, stored: Any, descriptor: int, header: int) -> Place:
    """Return `place` with the chunks of the HDF5 dataset `stored`, or as it is if those cannot be read directly.

    `header` is the address of that dataset's header, in the file that `descriptor` has open.
    """
    dtype, shape = place.format.dtype, (place.rows, *place.format.shape)
    whole = place.format._replace(packing=Packing.RAW, tile=shape[1:])
    nbytes, properties = math.prod(shape) * dtype.itemsize, stored.get_create_plist()
    layout = properties.get_layout()
    if layout == h5d.CHUNKED:
        return _chunked(place, stored, properties)
    if layout == h5d.COMPACT:  # inside the header, where HDF5 does not say. Any place with the same bytes will do
        stored.read(h5s.ALL, h5s.ALL, values := np.empty(shape, dtype), stored.get_type())
        found = os.pread(descriptor, _HEADER_BYTES + nbytes, header).find(values.tobytes())
        offset = None if found < 0 else header + found
    else:
        offset = stored.get_offset() if layout == h5d.CONTIGUOUS else None
    return place if offset is None else Place(place.path, whole, place.rows, place.rows, ((offset, nbytes),))


def _chunked(place: Place, stored: Any, properties: Any) -> Place:
    packing, found = chunks_of(stored, properties, (place.rows, *place.format.shape))
    if packing is Packing.OTHER:
        return place
    chunk = properties.get_chunk()
    nbytes = math.prod(chunk) * place.format.dtype.itemsize
    chunks = tuple((one.byte_offset, one.size if packing is Packing.GZIP else nbytes) for one in found)
    return Place(place.path, place.format._replace(packing=packing, tile=chunk[1:]), place.rows, chunk[0], chunks)


def chunks_of(stored: Any, properties: Any, shape: tuple[int, ...]) -> tuple[Packing, list[Any]]:
    """Return the packing of a chunked HDF5 dataset, and h5py's record of each chunk in row-major order.

    The packing is `OTHER`, and the list is empty, if only HDF5 can put the array together from its chunks.
    """
    chunk = properties.get_chunk()
    filters = [properties.get_filter(at)[0] for at in range(properties.get_nfilters())]
    if filters and (filters != [h5z.FILTER_DEFLATE] or chunk[1:] != shape[1:]):
        return Packing.OTHER, []
    found: list[Any] = []
    stored.chunk_iter(found.append)
    is_whole = len(found) == math.prod(-(-size // step) for size, step in zip(shape, chunk, strict=True))
    if not is_whole or any(one.filter_mask for one in found):
        return Packing.OTHER, []
    return Packing.GZIP if filters else Packing.RAW, sorted(found, key=lambda one: one.chunk_offset)
