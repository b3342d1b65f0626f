"""`RowIndex`: where one array of many episodes lies, and the reading of any of its rows at once."""

from __future__ import annotations

import array
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mprunner.datasets import compression
from mprunner.datasets.columns import require_memory_for_batch
from mprunner.datasets.mapping import MappedFiles
from mprunner.datasets.places import Format, Packing, Place

_BYTES_OF_A_JOB = 1 << 19  # which stay in a core's cache


class SlowRead(NamedTuple):
    """Some `rows` of an episode's array that only the storage's own library can read, for `target[where]`."""

    episode: int
    path: tuple[str, ...]
    rows: np.ndarray
    target: np.ndarray
    where: np.ndarray
    is_jpeg: bool


@dataclass
class Backlog:
    """What is left to do for a batch, after its uncompressed rows have been copied."""

    reads: list[SlowRead] = field(default_factory=list)
    unpacking: list[Callable[[], object]] = field(default_factory=list)
    nbytes: int = 0  # that the unpacking will give


class _Wanted(NamedTuple):
    """The `rows` of a batch that have one format, for `target[where]`. `facts` has each row's episode's numbers."""

    form: Format
    facts: np.ndarray
    rows: np.ndarray
    target: np.ndarray
    where: np.ndarray


class RowIndex:
    """Keeps four numbers for each episode, and two for each chunk. Episodes are counted in the order of `add`."""

    def __init__(self, path: tuple[str, ...]) -> None:
        self.path = path
        self._formats: dict[Format, int] = {}
        self._texts: dict[str, int] = {}  # of the episodes that have only one
        self._episodes = array.array("q")  # its number, its format, the rows in a chunk, and its first chunk or text
        self._chunks = array.array("q")  # address and size

    def add(self, episode: int, place: Place, file_start: int) -> None:
        """Take in the array of the stored episode with this number, whose file has the address `file_start`."""
        if self._formats and (shape := next(iter(self._formats)).shape) != place.format.shape:
            raise OSError(f"the rows of {'/'.join(self.path)} have the shapes {shape} and {place.format.shape}")
        first = len(self._chunks) // 2
        if place.constant is not None:
            first = self._texts.setdefault(place.constant, len(self._texts))
        self._episodes.extend(
            (episode, self._formats.setdefault(place.format, len(self._formats)), place.height, first)
        )
        for offset, size in place.chunks:
            self._chunks.extend((file_start + offset, size))

    @functools.cached_property
    def _dtype(self) -> np.dtype[Any]:
        """One that holds the values of every episode."""
        first, *others = {form.dtype for form in self._formats}
        return np.result_type(first, *others) if others else first

    def read(self, files: MappedFiles, episodes: np.ndarray, rows: np.ndarray, backlog: Backlog) -> np.ndarray:
        """Return row `rows[k]` of each `episodes[k]`. The array is complete only once `backlog` has been worked off."""
        facts, formats = np.frombuffer(self._episodes, np.int64).reshape(-1, 4).take(episodes, 0), list(self._formats)
        require_memory_for_batch(len(rows) * math.prod(formats[0].shape) * self._dtype.itemsize)
        if len(formats) == 1 and formats[0].has_whole_rows:
            return self._whole_rows(files, formats[0], facts, rows)
        found = np.empty((len(rows), *formats[0].shape), self._dtype)
        for number, where in groups(facts[:, 1]):
            form = formats[number]
            if form.has_whole_rows:
                found[where] = self._whole_rows(files, form, facts[where], rows[where])
            elif form.packing is Packing.RAW:
                self._plan_tiles(files, _Wanted(form, facts[where], rows[where], found, where), backlog)
            elif form.packing is Packing.CONSTANT:
                found[where] = self._all_texts[facts[where, 3]]
            elif form.packing is Packing.GZIP:
                self._plan_unpacking(files, _Wanted(form, facts[where], rows[where], found, where), backlog)
            else:
                for episode, some in groups(facts[where, 0]):
                    is_jpeg = form.packing is Packing.JPEG
                    backlog.reads.append(SlowRead(episode, self.path, rows[where[some]], found, where[some], is_jpeg))
        return found

    @functools.cached_property
    def _all_texts(self) -> np.ndarray:
        return np.array(list(self._texts), object)

    def _addresses(self, form: Format, facts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return where each uncompressed row lies, as `[rows, tiles]`."""
        starts, (band, inside) = np.frombuffer(self._chunks, np.int64)[::2], np.divmod(rows, facts[:, 2])
        tiles = math.prod(form.grid)
        chunks = (facts[:, 3] + band * tiles)[:, None] + np.arange(tiles)
        return np.asarray(starts[chunks] + (inside * form.tile_bytes)[:, None])

    def _whole_rows(self, files: MappedFiles, form: Format, facts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        whole = files.gather(self._addresses(form, facts, rows), form.tile_bytes)
        return whole.view(form.dtype).reshape(len(rows), *form.shape)

    def _plan_tiles(self, files: MappedFiles, wanted: _Wanted, backlog: Backlog) -> None:
        """Add jobs that put rows together from tiles. In Minari's files, each of those has a part of several rows."""
        form, facts, rows, found, where = wanted

        def join(some: slice) -> None:
            tiles = files.gather(addresses[some], form.tile_bytes).view(form.dtype)
            found[where[some]] = tiles.take(order, 1, mode="wrap").reshape(-1, *form.shape)

        addresses, order = self._addresses(form, facts, rows), _order_in_tiles(form)
        count = max(1, _BYTES_OF_A_JOB // found[:1].nbytes) if len(rows) else 1
        backlog.unpacking += [functools.partial(join, slice(at, at + count)) for at in range(0, len(rows), count)]
        backlog.nbytes += len(rows) * found[:1].nbytes

    def _plan_unpacking(self, files: MappedFiles, wanted: _Wanted, backlog: Backlog) -> None:
        """Add a job for each compressed chunk that has any of the wanted rows."""
        form, facts, rows, found, where = wanted

        def unpack(data: np.ndarray, some: np.ndarray) -> None:
            in_chunk = inside[some].tolist()
            unpacked = compression.first_rows(data, max(in_chunk) + 1, form.shape, form.dtype)
            for at, row in zip(where[some].tolist(), in_chunk, strict=True):
                found[at] = unpacked[row]

        band, inside = np.divmod(rows, facts[:, 2])
        by_chunk = dict(groups(facts[:, 3] + band))
        addresses, sizes = np.frombuffer(self._chunks, np.int64).reshape(-1, 2)[list(by_chunk)].T
        for data, some in zip(files.views(addresses, sizes), by_chunk.values(), strict=True):
            backlog.unpacking.append(functools.partial(unpack, data, some))
        backlog.nbytes += int(inside.sum() + len(rows)) * found[:1].nbytes


@functools.lru_cache(16)
def _order_in_tiles(form: Format) -> np.ndarray:
    """Return for each number of a row its position among the row's tiles, if those lie end to end."""
    axes = len(form.shape)
    positions = np.arange(math.prod(form.grid) * math.prod(form.tile)).reshape(*form.grid, *form.tile)
    padded = positions.transpose([axis for at in range(axes) for axis in (at, at + axes)])
    return padded.reshape(np.multiply(form.grid, form.tile))[*map(slice, form.shape)].ravel()


def groups(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct key, from the least on, with the positions at which it stands."""
    order = keys.argsort(kind="stable")
    ordered = keys[order]
    starts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist()] if len(keys) else []
    for start, stop in zip(starts, [*starts[1:], len(keys)], strict=False):
        yield int(ordered[start]), order[start:stop]
