"""What a worker has to say beside its replies, and the file in which that waits for the parent.

The file outlasts a crash, and a worker never waits for it. It is a ring, whose two positions lie beside the pulse.
"""

from __future__ import annotations

import io
import os
import pickle
from typing import Any, NamedTuple

from mprunner.workers.heartbeat import READ, WRITTEN

RING_BYTES = 1 << 23
_START = 1 << 20  # before it the file has the worker's last words, such as a stack


class Logged(NamedTuple):
    fields: dict[str, Any]  # of the record
    extras: dict[str, bytes]  # the user's own, pickled
    last_logger: str  # beyond which it did not propagate
    was_handled: bool  # by a handler that was made in the worker
    was_filtered: bool  # by its logger there


class Warned(NamedTuple):
    text: str
    origin: str  # such as "env 3"
    pickled: bytes | None  # the warning itself
    built_in: type[Warning]  # the nearest of its bases, in case that cannot be loaded
    file: str
    line: int
    module: str | None


class Printed(NamedTuple):
    stream: str  # "stdout" or "stderr"
    text: str


def decode(data: bytes) -> list[Logged | Warned | Printed]:
    file, found = io.BytesIO(data), []
    while file.tell() < len(data):
        found.append(pickle.load(file))
    return found


class ReportFile:
    def __init__(self, fd: int, words: memoryview, bell: memoryview) -> None:
        """`words` are the worker's. The first word of `bell` says that any worker has written."""
        self._fd = fd
        self._words = words
        self._bell = bell

    def write(self, data: bytes, spare: int) -> bool:
        """False unless that leaves `spare` bytes."""
        written = self._words[WRITTEN]
        if written + len(data) + spare - self._words[READ] > RING_BYTES:
            return False
        for start, stop, offset in _pieces(written, len(data)):
            if os.pwrite(self._fd, data[start:stop], offset) < stop - start:
                return False
        self._words[WRITTEN] = written + len(data)
        self._bell[0] = 1
        return True

    def read(self) -> bytes:
        read, written = self._words[READ], self._words[WRITTEN]
        pieces = [os.pread(self._fd, stop - start, offset) for start, stop, offset in _pieces(read, written - read)]
        self._words[READ] = written
        return b"".join(pieces)


def _pieces(position: int, size: int) -> list[tuple[int, int, int]]:
    """Each one's start and stop in the data, and its offset in the file."""
    first = min(size, RING_BYTES - position % RING_BYTES)
    pieces = [(0, first, _START + position % RING_BYTES), (first, size, _START)]
    return [piece for piece in pieces if piece[1] > piece[0]]
