"""Writing HDF5 files: shards of episodes, and the index that links to them.

Small arrays and attributes go through h5py's low-level calls, which cost a fifth of its usual ones.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import os
import shutil
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5p, h5s, h5t

COMPRESSIONS = ("gzip", "lzf")
_INLINE_BYTES = 1 << 12  # smaller arrays lie in their object's header, uncompressed
_CHUNK_BYTES = 1 << 20
_CACHE_BYTES = 1 << 17
_SPARE_BYTES = 1 << 17
_OBJECT_BYTES = 1 << 13  # more than the bookkeeping of any group, array or attribute
_LINK_BYTES = 1 << 9


class File:
    """An HDF5 file open for writing, which reserves disk space before it needs it.

    HDF5 cannot close a file after a failed write, and may crash the process. So a full disk has to
    show in `reserve`, while the file is still sound.
    """

    def __init__(self, path: Path, new: bool) -> None:
        self.path, self._reserved = path, 0
        if new:
            path.write_bytes(bytes(_SPARE_BYTES))  # HDF5 writes as it creates
        # No lock, since a worker that is forked meanwhile would hold it against every reader.
        self.file = h5py.File(path, "w" if new else "r+", libver=("v108", "v108"), locking=False)
        cache = self.file.id.get_mdc_config()  # left alone, it grows with the number of episodes
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = cache.max_size = _CACHE_BYTES
        self.file.id.set_mdc_config(cache)

    def reserve(self, nbytes: int) -> None:
        """Make sure that the file can grow by `nbytes`, or raise `OSError`."""
        needed = self.file.id.get_filesize() + nbytes
        if needed <= self._reserved:
            return
        more = needed + _SPARE_BYTES - self._reserved
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.file.id.get_vfd_handle(), self._reserved, more)
            elif shutil.disk_usage(self.path).free < nbytes + 2 * _SPARE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            error.filename = str(self.path)
            raise
        self._reserved += more

    def close(self) -> int:
        """Give back the space that was not used, and return the file's size."""
        try:
            self.file.flush()
            size = int(self.file.id.get_filesize())
        finally:
            self.file.close()
        size = min(size, self.path.stat().st_size)
        os.truncate(self.path, size)
        return size


def link(index: Path, shard: str, episodes: range) -> None:
    """Make `episodes` the last entries of `index`, as links into the file `shard` beside it."""
    with contextlib.closing(File(index, new=False)) as opened:
        root, stale = opened.file["/"].id, range(episodes.start, len(opened.file))
        opened.reserve(_LINK_BYTES * (len(episodes) + len(stale)) + 2 * _SPARE_BYTES)
        for k in stale:
            root.unlink(b"episode_%d" % k)
        for k in episodes:
            root.links.create_external(b"episode_%d" % k, shard.encode(), b"/episode_%d" % k)


class Shard:
    """A new file of consecutive episodes."""

    def __init__(self, path: Path, first: int, compression: str | None) -> None:
        self._file, self._compression = File(path, new=True), compression
        self.held = (range(first, first), 0)  # episodes and steps, in one value that no interrupt can tear

    def add(self, arrays: dict[str, Any], attributes: dict[str, Any]) -> None:
        """Write the next episode. `arrays` are nested dicts, and text is an array of `bytes`."""
        episodes, steps = self.held
        self._file.reserve(_room(arrays) + _room(attributes))
        group = self._group(self._file.file.id, b"episode_%d" % episodes.stop, arrays)
        for name, value in {"id": episodes.stop, **attributes}.items():
            _attribute(group, name, value)
        self.held = (range(episodes.start, episodes.stop + 1), steps + attributes["total_steps"])

    def close(self) -> int:
        return self._file.close()

    def _group(self, parent: Any, name: bytes, children: dict[str, Any]) -> Any:
        group = h5g.create(parent, name, gcpl=_group_properties())
        for key, child in children.items():
            if isinstance(child, dict):
                self._group(group, key.encode(), child)
            elif child.dtype.kind in "OS" or not 0 < child.nbytes <= _INLINE_BYTES:
                self._large(group, key, child)
            else:
                kind, space = _type(child.dtype), _space(child.shape)
                array = h5d.create(group, key.encode(), kind, space, dcpl=_inline_properties())
                array.write(h5s.ALL, h5s.ALL, np.ascontiguousarray(child), kind)
        return group

    def _large(self, group: Any, name: str, array: np.ndarray) -> None:
        more: dict[str, Any] = {}
        if array.dtype.kind == "O":
            more["dtype"] = h5py.string_dtype()
        elif self._compression is not None and array.nbytes > _INLINE_BYTES:
            count = min(len(array), math.ceil(array.nbytes / _CHUNK_BYTES))
            more |= {"compression": self._compression, "chunks": (math.ceil(len(array) / count), *array.shape[1:])}
        h5py.Group(group).create_dataset(name, data=array, track_times=False, **more)


def _attribute(group: Any, name: str, value: Any) -> None:
    if type(value) is float or (type(value) is int and value.bit_length() < 64):
        array = np.array(value)
        kind = _type(array.dtype)
        h5a.create(group, name.encode(), kind, _space(())).write(array, kind)
    else:
        h5py.Group(group).attrs[name] = value


def _room(value: Any) -> int:
    """More bytes than `value` takes in a file."""
    if isinstance(value, dict):
        return _OBJECT_BYTES + sum(map(_room, value.values()))
    if not isinstance(value, np.ndarray):
        return _OBJECT_BYTES + 4 * len(value) if isinstance(value, str) else _LINK_BYTES
    if value.dtype.kind == "O":
        return _OBJECT_BYTES + sum(64 + 2 * len(text) for text in value.flat)
    return _OBJECT_BYTES + value.nbytes + value.nbytes // 16 + min(value.nbytes, 2 * _CHUNK_BYTES)


@functools.cache
def _type(dtype: np.dtype[Any]) -> Any:
    return h5t.py_create(dtype, logical=True)


@functools.lru_cache(256)
def _space(shape: tuple[int, ...]) -> Any:
    return h5s.create_simple(shape)


@functools.cache
def _group_properties() -> Any:
    properties = h5p.create(h5p.GROUP_CREATE)
    properties.set_obj_track_times(False)
    properties.set_attr_phase_change(32, 0)  # past the default of 8, attributes get a heap and a tree
    return properties


@functools.cache
def _inline_properties() -> Any:
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    properties.set_layout(h5d.COMPACT)
    return properties
