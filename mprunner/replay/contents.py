"""`Contents`: all that a buffer holds, and how that goes into a file or a folder and comes back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mprunner import tree
from mprunner.errors import SpaceMismatch
from mprunner.formats import replay_1
from mprunner.replay import files
from mprunner.replay.adder import Adder, End, Lane
from mprunner.replay.described import build_columns, build_space, describe_columns, describe_space
from mprunner.replay.folder import HEADER, Folder
from mprunner.replay.reservation import Cursors
from mprunner.replay.steps import Steps
from mprunner.replay.storage import Storage
from mprunner.replay.store import Settings, Store
from mprunner.results.stamps import Stamp, position_from
from mprunner.spaces.codec import Codec

FOLDER_VERSION = 1
_SPACES = ("observation_space", "action_space")


class Contents:
    """A buffer's store, where its writers have stopped, and its generator.

    It stands apart from `ReplayBuffer` so that it can still be flushed once that has been dropped.
    """

    def __init__(self, settings: Settings, observations: Codec, actions: Codec, storage: Storage) -> None:
        self.storage = storage
        self.rng = np.random.default_rng(0)
        self._use(Store(settings, observations, actions, storage, tuple(storage.notes.get("reward_shape", ()))))

    def _use(self, store: Store) -> None:
        self.store, self.adder, self.cursors = store, Adder(store), Cursors(store)

    def expect_rewards(self, shape: tuple[int, ...]) -> None:
        """Make room for rewards of this shape. The first write decides whether they are numbers or vectors."""
        while shape != (own := (store := self.store).rows.reward.shape[1:]):
            store.require_owner()
            with store.write_lock:
                if store.links.head:
                    raise SpaceMismatch(f"reward: expected the shape {own} for each step, as before, found {shape}")
                if store is self.store:
                    self.storage.begin_change()
                    other = Store(store.settings, store.observations, store.actions, self.storage, shape)
                    self.storage.note("reward_shape", shape)
                    self._use(other)

    def _description(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the header and the arrays that say all but what is in the rows. The caller holds `write_lock`."""
        store, header = self.store, self.store.settings._asdict()
        arrays: dict[str, np.ndarray] = {}
        for name, codec in zip(_SPACES, (store.observations, store.actions), strict=True):
            header[name] = describe_space(codec.space, name, arrays)
        header |= _describe_ends(self.adder.ends, arrays)
        header |= {"span": store.links.span, "fills": self.cursors.marks(), "rng": self.rng.bit_generator.state}
        return header, arrays

    def restore_positions(self, reader: files.Reader) -> None:
        """Go on with the generator, and unless rows have been added since `reader` was written, with each sequence."""
        self.rng.bit_generator.state = reader.header["rng"]
        if reader.header["span"][1] == self.store.links.head:
            self.adder.ends.update(_build_ends(reader, self.store))
            self.cursors.restore(reader.header["fills"])

    def save(self, path: Path) -> None:
        store, links = self.store, self.store.links
        store.require_owner()
        with store.write_lock:
            header, arrays = self._description()
            header |= {
                "spare": (links.spare.size, links.spare.oldest, links.spare.end),
                "key": self.storage.key,
                "extra_columns": describe_columns(store.extras.columns),
                "reward_shape": store.rows.reward.shape[1:],
            }
            if store.items is not None:
                header["items"] = (
                    store.items.end[0],
                    [(number, len(page)) for number, page in store.items.pages.items()],
                )
            if store.priorities is not None:
                with store.lock:
                    arrays["priorities"], header["highest"] = store.priorities.leaves(), store.priorities.highest
            files.write(path, header, arrays | _arrays(store))

    def restore_rows(self, reader: files.Reader) -> None:
        """Read the rows of a file that `save` wrote into a new buffer that has the file's settings."""
        header = reader.header
        self.expect_rewards(tuple(header.get("reward_shape", ())))
        store, links = self.store, self.store.links
        links.move(*header["span"])
        links.spare.resize(header["spare"][0])
        links.spare.oldest, links.spare.end = header["spare"][1:]
        if header["key"] is not None:
            self.storage.key = header["key"]
        store.extras.columns = build_columns(header["extra_columns"], store.rows.size)
        if store.items is not None:
            store.items.end[0], pages = header["items"]
            for number, size in pages:
                store.items.add_page(number, size)
        arrays = _arrays(store)
        for name, array in arrays.items():
            if reader.version > 1 or name not in replay_1.LACKING_ARRAYS:
                reader.read_into(name, array)
        if reader.version == 1:
            replay_1.complete_arrays(arrays, links.tail, links.head, store.rows.size)
        if store.priorities is not None:
            reader.read_into("priorities", leaves := np.zeros(links.capacity))
            store.priorities.restore(leaves, header["highest"])

    def flush(self) -> None:
        """Put all of a folder on the disk, with where each sequence has ended."""
        store, folder = self.store, self.storage
        store.require_owner()
        if not isinstance(folder, Folder):
            return
        with store.write_lock:
            store.require_owner()  # another thread may have closed the buffer meanwhile
            folder.sync()  # most of the work, during which sampling goes on
            with store.lock:
                if store.priorities is not None:
                    store.priorities.follow_span()
                folder.sync()
                folder.mark_flushed()
            header, arrays = self._description()
            files.write(folder.path / HEADER, header | {"folder": FOLDER_VERSION}, arrays)

    def close(self) -> None:
        """Flush, and refuse all further use. A folder is released even if the flush fails."""
        store = self.store
        if store.owner is None:
            return
        store.require_owner()
        with store.write_lock:
            if store.owner is None:  # another thread has closed it meanwhile
                return
            try:
                self.flush()
            finally:
                store.owner = None
                if isinstance(self.storage, Folder):
                    self.storage.release()

    def close_quietly(self) -> None:
        """Close a buffer that was dropped, or is still open at exit. Its rows are safe even if this does nothing."""
        if self.store.write_lock.acquire(blocking=False):  # at exit, a daemon thread may be in the middle of a fill
            with contextlib.suppress(OSError):
                self.close()
            self.store.write_lock.release()


def settings_in(reader: files.Reader) -> dict[str, Any]:
    """Return the arguments for a `ReplayBuffer` like the stored one."""
    settings = {name: reader.header[name] for name in Settings._fields}
    return settings | {name: build_space(reader.header[name], name, reader.array) for name in _SPACES}


def _arrays(store: Store) -> dict[str, np.ndarray]:
    """Return views of all that has been written, by their names in a file."""
    rows, links = store.rows, store.links
    columns = {"reward": rows.reward, "terminated": rows.terminated, "truncated": rows.truncated, "first": rows.first}
    columns |= {"sources": links.sources, "after": links.after, "back": links.back, "hole": links.hole}
    columns |= {f"frame.{at}": column for at, column in enumerate(rows.frames)}
    columns |= {f"action.{at}": column for at, column in enumerate(rows.actions)}
    columns |= {f"extra.{at}": column for at, column in enumerate(tree.leaves(store.extras.columns))}
    whole = {f"spare.{at}": column for at, column in enumerate(links.spare.frames)}
    if store.items is not None:
        whole |= {f"items.{number}": page for number, page in store.items.pages.items()}
    return {name: column[: links.head] for name, column in columns.items()} | whole


def _describe_ends(ends: Mapping[Lane, End], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return the header's entries for the lanes whose names JSON can hold. Their waiting moves go into `arrays`."""
    streams = []
    lanes: list[dict[str, Any]] = []
    for lane, end in ends.items():
        if isinstance(lane.stream, str | int | None) and isinstance(lane.agent, str | int | None):
            waiting = () if end.waiting is None else end.waiting.map(_blob_as_numbers)
            move = tuple(tuple(one) if type(one) is list else one for one in waiting)
            arrays |= {f"waiting.{len(lanes)}.{at}": leaf for at, leaf in enumerate(tree.leaves(move))}
            streams.append((lane.stream, end.row, end.running.tolist()))
            lanes.append({"lane": lane[1:], "stamp": end.stamp, "waiting": describe_columns(move)})
    return {"streams": streams, "lanes": lanes}


def _blob_as_numbers(column: np.ndarray) -> np.ndarray:
    return np.frombuffer(column.item(), np.uint8)[None, None] if column.dtype.hasobject else column


def _build_ends(reader: files.Reader, store: Store) -> Iterator[tuple[Lane, End]]:
    """Yield the ends that `_describe_ends` described. Without "lanes", nothing is known of their rows' origin."""
    for number, (stream, row, running) in enumerate(reader.header["streams"]):
        lane, end = Lane(stream), End(row, np.array(running, bool), Stamp.unknown(0))
        if "lanes" in reader.header:
            more = reader.header["lanes"][number]
            agent, env, position = more["lane"]
            runner, its_env, start, stop, steps = more["stamp"]
            move = build_columns(more["waiting"], 1)
            for at, leaf in enumerate(tree.leaves(move)):
                reader.read_into(f"waiting.{number}.{at}", leaf)
            lane = Lane(stream, agent, env, position_from(position))
            stamp = Stamp(runner, its_env, position_from(start), position_from(stop), steps)
            end = end._replace(stamp=stamp, waiting=_waiting_move(move, store) if move else None)
        yield lane, end


def _waiting_move(stored: tuple[Any, ...], store: Store) -> Steps:
    move = Steps._make(list(one) if type(one) is tuple else one for one in stored)
    for columns, codec in zip(move[:3], (store.observations, store.actions, store.observations), strict=True):
        for at, leaf in enumerate(codec.leaves):
            if leaf.dtype.hasobject:
                columns[at] = np.array([[columns[at].tobytes()]], object)
    return move
