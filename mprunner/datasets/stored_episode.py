"""Reads one episode: its arrays as Minari's reader gives them, its attributes, some of its rows, and where they lie.

HDF5 is read with h5py's low-level calls, which is quicker than Minari's reader and can read parts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces
from h5py import h5a, h5d, h5l, h5o, h5s
from minari.dataset.minari_storage import is_image_space

from mprunner import tree
from mprunner.datasets import compression, places
from mprunner.datasets.hdf5 import type_of
from mprunner.datasets.places import Format, Packing, Place

_FLAT = ("rewards", "terminations", "truncations")
_WORTH_THREADS = 1 << 23  # bytes
# Comparing with these is quicker than asking h5py.
_USUAL_TYPES = [(type_of(dtype), dtype) for dtype in map(np.dtype, ("f4", "f8", "i8", "u1", "?"))]
_OBJECT = np.dtype(object)

Path = tuple[str, ...]
_Visit = Callable[[Path, Any, Any], Any]  # takes an array's path, its HDF5 dataset, and its space if it has one


class StoredEpisode:
    """One episode, which can be read while its files are open.

    This base class holds what Minari has read, from any kind of storage.
    """

    file = b""  # the name of the one that its places lie in

    def __init__(self, arrays: dict[str, Any], attributes: dict[str, Any]) -> None:
        self._arrays, self._attributes = arrays, attributes

    def release(self) -> None:
        """Let go of the episode's part of the files."""

    def names(self) -> list[str]:
        """Return the names of the episode's attributes, each up to any "/", which stands for nesting."""
        return list(self._attributes)

    def attributes(self, names: Sequence[str]) -> dict[str, Any]:
        """Return those of the attributes `names` that the episode has."""
        return {name: value for name, value in self._attributes.items() if name in names}

    def read(self, path: Path, rows: slice | None = None) -> Any:
        """Read an array, or nested dicts and tuples of arrays. Returns None if there is nothing at `path`."""
        return tree.apply(lambda leaf: _as_array(leaf) if rows is None else _as_array(leaf)[rows], self._at(path))

    def _at(self, path: Path) -> Any:
        node: Any = self._arrays
        for name in path:
            node = node[int(name)] if isinstance(node, tuple) else node.get(name) if isinstance(node, Mapping) else None
        return node

    def locate(self, path: Path) -> Any:
        """Return what `read` would, with a `Place` for each array."""
        node = self._at(path)
        if isinstance(node, Mapping):
            return {key: self.locate((*path, key)) for key in node}
        if isinstance(node, tuple):
            return tuple(self.locate((*path, str(at))) for at in range(len(node)))
        if node is None:
            return None
        array = _as_array(node)
        return Place(path, Format(array.dtype, array.shape[1:]), len(array) if array.ndim else 0)

    def rows_of(self, path: Path, rows: slice) -> Any:
        """Read some rows of the array at a `Place`'s path. JPEG frames stay as they are stored."""
        return self.read(path, rows)


def _as_array(rows: Any) -> np.ndarray:
    is_text = isinstance(rows, list) and rows and isinstance(rows[0], str)
    return np.array(rows, object) if is_text else np.asarray(rows)


class Hdf5Episode(StoredEpisode):
    """An episode that is read straight from its HDF5 group."""

    def __init__(
        self,
        group: Any,
        file: bytes,
        descriptor: Callable[[bytes], int | None],
        own_spaces: dict[str, spaces.Space[Any]],
        has_jpeg: bool,
    ) -> None:
        """`descriptor` opens a file by its name, or gives None if its arrays cannot be read directly."""
        self._group, self.file, self._descriptor = group, file, descriptor
        self._spaces, self._has_jpeg = own_spaces, has_jpeg

    def release(self) -> None:
        self._group = None

    def _full_names(self) -> list[str]:
        present: list[bytes] = []
        h5a.iterate(self._group, present.append)
        return [name.decode() for name in present]

    def names(self) -> list[str]:
        return [name.partition("/")[0] for name in self._full_names()]

    def attributes(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: self._attribute(name) for name in self._full_names() if name.partition("/")[0] in names}

    def _attribute(self, name: str) -> Any:
        attribute = h5a.open(self._group, name.encode())
        dtype, shape = attribute.dtype, attribute.shape
        if dtype.kind not in "biuf" or shape is None:
            return h5py.Group(self._group).attrs[name]
        attribute.read(value := np.empty(shape, dtype))
        return value[()]

    def read(self, path: Path, rows: slice | None = None) -> Any:
        return self._walk(path, functools.partial(self._read_leaf, rows))

    def locate(self, path: Path) -> Any:
        return self._walk(path, self._locate_leaf)

    def rows_of(self, path: Path, rows: slice) -> Any:
        array = _array(h5d.open(self._group, _name(path)), rows)
        return _decoded(array) if path[0] in self._spaces and _is_text(array) else array

    def _walk(self, path: Path, visit: _Visit) -> Any:
        """Return what lies at `path`, with `visit`'s result for each array."""
        if path[0] in self._spaces:
            return self._walk_space(path, self._spaces[path[0]], visit)
        if path[0] in _FLAT or _name(path) in self._group:
            return _walk_node(path, h5o.open(self._group, _name(path)), visit)
        return None

    def _walk_space(self, path: Path, space: spaces.Space[Any], visit: _Visit) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._walk_space((*path, key), part, visit) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._walk_space((*path, f"_index_{at}"), part, visit) for at, part in enumerate(space))
        return visit(path, h5d.open(self._group, _name(path)), space)

    def _is_jpeg(self, ndim: int, space: spaces.Space[Any] | None) -> bool:
        return self._has_jpeg and space is not None and ndim <= 2 and bool(is_image_space(space))

    def _read_leaf(self, rows: slice | None, path: Path, stored: Any, space: Any) -> Any:
        array = _array(stored, rows)
        if isinstance(space, spaces.Text):
            return _decoded(array)
        if not self._is_jpeg(np.ndim(array), space):
            return array
        frames = np.empty((len(array), *space.shape), np.uint8)
        jobs = [functools.partial(compression.decode_jpeg, frame, frames, at) for at, frame in enumerate(array)]
        compression.run(jobs, on_every_core=frames.nbytes > _WORTH_THREADS)
        return frames

    def _locate_leaf(self, path: Path, stored: Any, space: Any) -> Place:
        kind, shape = stored.get_type(), stored.shape or (0,)
        dtype = _dtype_of(kind)
        if isinstance(space, spaces.Text):
            texts = set(_array(stored, None).tolist())
            if len(texts) == 1:
                return Place(path, Format(_OBJECT, (), Packing.CONSTANT), shape[0], constant=texts.pop().decode())
            return Place(path, Format(_OBJECT, ()), shape[0])
        if self._is_jpeg(len(shape), space):
            return Place(path, Format(np.dtype(np.uint8), space.shape, Packing.JPEG), shape[0])
        place = Place(path, Format(dtype, shape[1:]), shape[0])
        if dtype.kind not in "biufc" or 0 in shape or kind != type_of(dtype):
            return place
        link, descriptor = self._group.links.get_info(_name(path)), self._descriptor(self.file)
        if descriptor is None or link.type != h5l.TYPE_HARD or stored.fileno != self._group.fileno:
            return place
        return places.located(place, stored, descriptor, link.u)


def _name(path: Path) -> bytes:
    return "/".join(path).encode()


def _walk_node(path: Path, node: Any, visit: _Visit) -> Any:
    if isinstance(node, h5d.DatasetID):
        return visit(path, node, None)
    return {name.decode(): _walk_node((*path, name.decode()), h5o.open(node, name), visit) for name in node}


def _is_text(array: np.ndarray) -> bool:
    return all(isinstance(item, bytes) for item in array[:1])


def _decoded(texts: np.ndarray) -> np.ndarray:
    return np.array([text.decode() for text in texts], object)


def _dtype_of(kind: Any) -> Any:
    for known, dtype in _USUAL_TYPES:
        if kind == known:
            return dtype
    return kind.dtype


def _array(stored: Any, rows: slice | None) -> Any:
    """Read some rows of an HDF5 dataset, or all of it."""
    kind, chosen = stored.get_type(), stored.get_space()
    dtype, shape = _dtype_of(kind), chosen.shape
    if dtype.kind not in "biufc" or not shape:
        return h5py.Dataset(stored)[() if rows is None else rows]
    start, stop, _ = (rows or slice(None)).indices(shape[0])
    array = np.empty((max(0, stop - start), *shape[1:]), dtype)
    if array.size and len(array) < shape[0]:
        chosen.select_hyperslab((start,) + (0,) * (len(shape) - 1), array.shape)
        stored.read(h5s.create_simple(array.shape), chosen, array, type_of(dtype))
    elif array.size and not (array.nbytes > _WORTH_THREADS and _unpack(stored, array)):
        stored.read(h5s.ALL, h5s.ALL, array, type_of(dtype))
    return array


def _unpack(stored: Any, array: np.ndarray) -> bool:
    """Decompress an array on every core if it is compressed as mprunner does it. Tells whether it was."""
    properties = stored.get_create_plist()
    if not properties.get_nfilters():
        return False
    packing, chunks = places.chunks_of(stored, properties, array.shape)
    if packing is not Packing.GZIP:
        return False
    packed = [stored.read_direct_chunk(one.chunk_offset)[1] for one in chunks]
    compression.unpack(packed, properties.get_chunk()[0], array)
    return True
