"""The Linux-only calls behind shared memory, each with a portable fallback."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import tempfile
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
_RESERVED_AT_ONCE = 1 << 26
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC

_libc = ctypes.CDLL(None, use_errno=True)


def is_linux() -> bool:
    """False elsewhere, or when `MPRUNNER_PORTABLE=1` asks for the fallbacks."""
    return sys.platform == "linux" and os.environ.get("MPRUNNER_PORTABLE") != "1"


def anonymous_file() -> int:
    """A descriptor of an empty file without a name, which goes away with its last user."""
    if is_linux():
        # Through libc, because conda-forge builds its Pythons without `os.memfd_create`.
        fd: int = _libc.memfd_create(b"mprunner", _CLOSE_ON_EXEC)
        if fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return fd
    with tempfile.TemporaryFile(prefix="mprunner") as file:
        return os.dup(file.fileno())


def reserve(fd: int, size: int) -> None:
    """Give the file real pages now, so that shortage is an `OSError` here and no SIGBUS later."""
    if is_linux():
        for start in range(0, size, _RESERVED_AT_ONCE):  # Ctrl-C is heard in between
            os.posix_fallocate(fd, start, min(_RESERVED_AT_ONCE, size - start))
        return
    zeros, done = bytes(min(size, 1 << 20)), 0
    while done < size:
        done += os.pwrite(fd, zeros[: size - done], done)


def cgroup_folders(controller: str) -> list[Path]:
    """The folders, innermost first, whose limits on `controller` bind this process."""
    folders = []
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                inner = Path(name.lstrip("/"))
                folders += [CGROUP_ROOT / controllers / part for part in (inner, *inner.parents)]
    return folders


def available_memory() -> int:
    """Bytes that this process could still take, within its cgroup's limit."""
    if not is_linux():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    room = [_counters(Path("/proc/meminfo"))["MemAvailable:"] * 1024]
    versions = [
        ("memory.max", "memory.current", "inactive_file"),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ]
    for folder in cgroup_folders("memory"):
        for limit, used, reclaimable in versions:
            with contextlib.suppress(OSError, ValueError):  # ValueError: the limit is "max"
                free = int((folder / limit).read_text()) - int((folder / used).read_text())
                room.append(free + _counters(folder / "memory.stat").get(reclaimable, 0))
    return max(0, min(room))


def _counters(file: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, file.read_text().splitlines())}
