"""Anonymous shared memory, and the catalog of it that a parent keeps for its workers."""

from __future__ import annotations

import mmap
import os
import weakref
from typing import Any

from mprunner.shm import system

_segments: weakref.WeakValueDictionary[int, Segment] = weakref.WeakValueDictionary()


class Segment:
    """A stretch of shared memory with an id that means the same in every process.

    It has no name in any file system. Its pages are freed when no process has the segment or an
    array on it, however those processes end.
    """

    def __init__(self, segment_id: int, size: int, fds: list[int]) -> None:
        """Take over `fds`, of which the first is mapped on first use."""
        self.id, self.size, self.fds = segment_id, size, fds
        weakref.finalize(self, _close_all, fds).atexit = False
        self.views: dict[Any, Any] = {}  # a cache for `attach`, which must end with the segment
        self._memory: mmap.mmap | None = None
        _segments[segment_id] = self

    @classmethod
    def create(cls, size: int) -> Segment:
        """New zeroed memory, reserved and mapped. Raises `OSError` if it cannot be had."""
        segment = cls(int.from_bytes(os.urandom(7)), size, [system.anonymous_memory()])
        try:
            if not system.is_linux():
                segment.fds.append(system.anonymous_file())
            system.reserve(segment.fd, size)
            segment._memory = mmap.mmap(segment.fd, size)
        except BaseException:
            del segment  # or the traceback would hold its pages
            raise
        return segment

    @staticmethod
    def find(segment_id: int) -> Segment:
        """The segment with this id, which this process made or was sent."""
        try:
            return _segments[segment_id]
        except KeyError:
            raise OSError("shared memory did not reach this worker: too many open files (ulimit -n)") from None

    @property
    def fd(self) -> int:
        return self.fds[0]

    @property
    def file(self) -> int:
        """A descriptor for locks, and for bytes at offsets from `size` on."""
        return self.fds[-1]

    @property
    def memory(self) -> mmap.mmap:
        if self._memory is None:
            self._memory = mmap.mmap(self.fd, self.size)
        return self._memory


def _close_all(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)


class Catalog:
    """The segments that workers should have. Holds none alive; `version` moves on any change."""

    def __init__(self) -> None:
        self.version = 0
        self._entries: dict[int, weakref.ref[Segment]] = {}

    def add(self, segment: Segment) -> None:
        if segment.id not in self._entries:
            self.version += 1
            self._entries[segment.id] = weakref.ref(segment, self._on_drop)

    def _on_drop(self, _: object) -> None:
        self.version += 1

    def segments(self) -> list[Segment]:
        alive = [segment for ref in self._entries.values() if (segment := ref()) is not None]
        self._entries = {segment.id: self._entries[segment.id] for segment in alive}
        return alive
