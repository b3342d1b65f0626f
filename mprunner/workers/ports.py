"""Lists the ports of mprunner's servers, which a forked worker would keep bound after a server has closed."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import weakref

of_servers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def close_inherited() -> None:
    """Close the servers' sockets in this worker. Their numbers stay taken, since ZeroMQ and gRPC still know them."""
    if not (ports := set(of_servers.values())):
        return
    of_servers.clear()
    with open(os.devnull) as null:
        for fd in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(fd).st_mode) and _own_port(fd) in ports:
                    os.dup2(null.fileno(), fd, inheritable=False)


def _own_port(fd: int) -> int | None:
    """Return the local port of the TCP socket `fd`, or None for a socket of another kind."""
    is_blocking, found = os.get_blocking(fd), socket.socket(fileno=fd)
    try:
        is_tcp = found.family in (socket.AF_INET, socket.AF_INET6) and found.type == socket.SOCK_STREAM
        return found.getsockname()[1] if is_tcp else None
    finally:
        os.set_blocking(found.detach(), is_blocking)  # a default timeout changes that, also for the parent
