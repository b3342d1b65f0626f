"""Writes a file so that a crash leaves the old one whole."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file, which takes the place of `path` in one step once all of it is on the disk."""
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder to write into", str(path))
    partial = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.partial")
    with renamed_when_whole(partial, path), partial.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def renamed_when_whole(partial: Path, path: Path) -> Iterator[None]:
    """Rename the file `partial` to `path` after this block, or remove it if the block fails."""
    try:
        yield
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def sync(path: Path) -> None:
    """Wait until a file or a folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
