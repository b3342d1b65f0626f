"""Renews a worker's `sys.stdout` and `sys.stderr`, which must not wait for a lock that its parent's thread held."""

from __future__ import annotations

import codecs
import contextlib
import io
import os
import sys
from typing import Any

from mprunner.workers import log_sender

_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_DESCRIPTORS = {"stdout": 1, "stderr": 2}

_parents: list[object] = []  # inherited objects that must not be finalised here


class _ToParent(io.RawIOBase):
    """Sends text through the log channel. What the parent cannot take now goes straight to the descriptor."""

    def __init__(self, stream: str) -> None:
        self.name, self._stream = f"<{stream}>", stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return _DESCRIPTORS[self._stream]

    def write(self, data: Any) -> int:
        piece = bytes(data[: log_sender.LONGEST_TEXT])
        is_sent = log_sender.send_output(self._stream, self._decoder.decode(piece))
        return len(piece) if is_sent else os.write(self.fileno(), piece)


def renew() -> None:
    """Give the standard streams new locks and buffers.

    The worker writes directly to a stream that is a file. Text for any other, such as a progress bar's stand-in, goes
    to the parent.
    """
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if isinstance(stream, io.TextIOWrapper):
            with contextlib.suppress(OSError, ValueError):
                buffer: Any = stream.buffer
                if type(buffer) in _BUFFERS:
                    buffer.__init__(buffer.raw)  # in place, since logging handlers refer to it
    for name in _DESCRIPTORS:
        if (stream := getattr(sys, name)) is not None and not _is_file(stream):
            _parents.append(stream)
            buffered = io.BufferedWriter(_ToParent(name))
            setattr(sys, name, io.TextIOWrapper(buffered, "utf-8", "backslashreplace", line_buffering=True))
    with contextlib.suppress(Exception):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _is_file(stream: Any) -> bool:
    if getattr(type(stream), "write", None) is not io.TextIOWrapper.write or "write" in vars(stream):
        return False
    return isinstance(getattr(stream.buffer, "raw", stream.buffer), io.FileIO)


def flush() -> None:
    """Flush both standard streams, whatever has been put in their place."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
