"""Carries messages between the parent and one worker, over a socket.

A message is sent whole or not at all, so a Ctrl-C or a death never leaves half of one behind.
One that is too large for the socket goes into an anonymous file, whose descriptor is sent.
"""

from __future__ import annotations

import array
import errno
import os
import select
import socket
import time
from collections.abc import Sequence

from mprunner.shm.system import anonymous_file

INLINE_BYTES = 1 << 15
_MOST_FDS = 8
_FD_SPACE = socket.CMSG_SPACE(_MOST_FDS * 4)
_HEAD = 8  # bytes of a large message that are sent inline too: its call id
_IN_FILE = b"@"  # follows them. No pickle ends with it
_TRUNCATED = int(socket.MSG_CTRUNC)
_NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))
_FULL = (errno.ENOBUFS, errno.ETOOMANYREFS)
"""macOS never waits for room. Linux limits the descriptors that are under way for any user but root."""
_PAUSE = 0.001


class Unreadable(OSError):
    """Raised when a large message has been lost, but for its first bytes, `head`."""

    def __init__(self, head: bytes) -> None:
        super().__init__(errno.EMFILE, "Too many open files to receive a large message (ulimit -n)")
        self.head = head


class Channel:
    """One end of a `system.message_pair`."""

    def __init__(self, end: socket.socket, blocking: bool) -> None:
        self.socket, self._waits = end, blocking
        end.setblocking(blocking)

    def send(self, message: bytes, fds: Sequence[int] = ()) -> None:
        """Send a message and descriptors.

        Raises `ConnectionError` if the peer has gone, and `BlockingIOError` if the socket is full and does not block.
        """
        if len(message) > INLINE_BYTES:
            with open(anonymous_file(), "wb") as file:
                file.write(message)
                file.flush()
                self.send(message[:_HEAD] + _IN_FILE, [*fds, file.fileno()])
            return
        while True:
            try:
                if fds:
                    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))
                    self.socket.sendmsg([message], [rights], _NO_SIGPIPE)
                else:
                    self.socket.send(message, _NO_SIGPIPE)
                return
            except OSError as error:
                if error.errno not in _FULL:
                    raise
                if not self._waits:
                    raise BlockingIOError from error
            time.sleep(_PAUSE)

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds` for a message or for the end. Return whether `receive` would now return at once."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def receive(self) -> tuple[bytes, list[int]]:
        """Return the next message and its descriptors, which the caller must close. At the end both are empty."""
        try:
            message, extra, flags, _ = self.socket.recvmsg(INLINE_BYTES, _FD_SPACE)
        except ConnectionResetError:  # reported once, ahead of what the peer sent before it went
            return self.receive()
        except ConnectionError:
            return b"", []
        if not extra and not flags & _TRUNCATED:
            return message, []
        fds = [fd for _, _, data in extra for fd in array.array("i", data)]
        for fd in fds:
            os.set_inheritable(fd, False)
        if message[_HEAD:] == _IN_FILE:
            if flags & _TRUNCATED:
                raise Unreadable(message[:_HEAD])
            with open(fds.pop(), "rb") as file:
                file.seek(0)
                message = file.read()
        return message, fds

    def close(self) -> None:
        self.socket.close()
