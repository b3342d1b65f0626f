"""Adds episodes to a dataset, and commits them in the background.

The caller's thread writes into the open shard. The committer takes that shard once it is due, also
while the caller waits for a slow episode. If the disk falls behind, the caller waits for it, so at
most two commits' episodes are uncommitted.
"""

from __future__ import annotations

import contextlib
import threading
import time
from types import TracebackType
from typing import Any, Self

from mprunner import interrupts
from mprunner.datasets import compression, encoding, hdf5
from mprunner.datasets.folder import Folder
from mprunner.results import Episode

COMMIT_SECONDS = 2.0


class Writer:
    """Adds episodes to the dataset in `folder`, compressed by `method`, and creates it if need be.

    It goes on from `metadata`. Leaving its `with` block commits all.

    A dataset that ends up without episodes is removed, so that a failed start blocks no second try.
    """

    def __init__(self, folder: Folder, metadata: dict[str, Any], method: str | None) -> None:
        self._folder = folder
        self._metadata = metadata
        self._method = method
        self.episodes: int = metadata["total_episodes"]  # added, whether committed or not
        self.steps: int = metadata["total_steps"]
        self._changed = threading.Condition()
        self._shard: hdf5.Shard | None = None
        self._place: hdf5.ShardPlace | None = None  # for the next commit, if the last shard has room
        self._shard_bytes = 0  # of the last shard, at its last commit
        self._has_added = False
        self._due = 0.0
        self._complete: bool | None = None  # set at the end
        self._error: BaseException | None = None
        self._committer = threading.Thread(target=self._commit_when_due, name="mprunner-dataset")

    def __enter__(self) -> Self:
        if self._folder.data.exists():
            self._folder.tidy()
        else:
            self._folder.create(self._metadata)
        self._committer.start()
        return self

    def add(self, episode: Episode, more_attributes: dict[str, Any]) -> None:
        """Write an episode into the open shard. This waits while a commit is overdue, and raises if one has failed."""
        arrays, attributes = encoding.encode(episode)
        arrays = compression.applied(arrays, self._method)
        with self._changed:
            while self._error is None and self._shard is not None and time.monotonic() >= self._due:
                self._changed.wait()
            if self._error is not None:
                raise self._error
            # h5py runs callbacks of weak references, in which Python would drop a Ctrl-C.
            with interrupts.held():
                if self._shard is None:
                    self._due = time.monotonic() + COMMIT_SECONDS
                    self._shard = hdf5.Shard(
                        self._place or hdf5.ShardPlace(self._folder.shard(self.episodes), 0), self.episodes
                    )
                    self._changed.notify_all()
                self._has_added = True
                self._shard.add(arrays, attributes | more_attributes)
        self.episodes, self.steps = self.episodes + 1, self.steps + attributes["total_steps"]

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._changed:
            self._complete = error is None
            self._changed.notify_all()
        interrupt = None
        while self._committer.is_alive():  # the folder's lock must outlast the last commit
            try:
                self._committer.join()
            except KeyboardInterrupt as again:
                interrupt = again
        if self._shard is not None:  # opened after a commit had failed
            with interrupts.held(but_ctrl_c=True), contextlib.suppress(Exception):
                self._shard.close()
        self._folder.tidy()
        if not (kept := (self._folder.stored() or {})["total_episodes"]):
            self._folder.remove()
        if (failure := error or self._error or interrupt) is not None and kept:
            with contextlib.suppress(AttributeError):  # a frozen dataclass takes no notes
                failure.add_note(f"{kept} episodes of {self._folder.dataset_id!r} are committed")
        if failure is not None and failure is not error:
            raise failure

    def _commit_when_due(self) -> None:
        try:
            complete = None
            while complete is None:
                with self._changed:
                    while self._complete is None and (self._shard is None or time.monotonic() < self._due):
                        self._changed.wait(None if self._shard is None else self._due - time.monotonic())
                    shard, self._shard, complete = self._shard, None, self._complete
                    grown = 0 if shard is None else self._close(shard, more_may_follow=complete is None)
                    self._changed.notify_all()
                if complete or self._has_added:  # a call that fails at once leaves a dataset as it was
                    self._commit(shard, grown, bool(complete))
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _close(self, shard: hdf5.Shard, more_may_follow: bool) -> int:
        """Close a shard for its commit, and return the bytes that it has gained."""
        try:
            before, self._shard_bytes = self._shard_bytes * bool(shard.place.commit), shard.close(more_may_follow)
        except BaseException as error:
            self._error = error  # before the caller's thread can open that file again
            raise
        self._place = shard.place.following(self._shard_bytes)
        return self._shard_bytes - before

    def _commit(self, shard: hdf5.Shard | None, size: int, complete: bool) -> None:
        before = self._metadata
        if shard is None:
            episodes, steps = range(before["total_episodes"], before["total_episodes"]), 0
        else:
            episodes, steps = shard.held
        size = before["mprunner"]["bytes"] + (size if episodes else 0)
        self._metadata = before | {
            "total_episodes": episodes.stop,
            "total_steps": before["total_steps"] + steps,
            "dataset_size": round(size / 1e6, 1),
            "mprunner": before["mprunner"] | {"complete": complete, "bytes": size},
        }
        self._folder.commit(None if shard is None else shard.place, episodes, self._metadata)
