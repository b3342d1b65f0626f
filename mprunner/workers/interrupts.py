"""Putting off Ctrl-C while a process is started or reaped, which cannot be left half done."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

are_ignored = False  # as in a worker


def ignore() -> None:
    """Unlike `SIG_IGN`, this is not inherited by the programs that an env starts."""
    global are_ignored
    signal.signal(signal.SIGINT, lambda *_: None)
    are_ignored = True


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Run the SIGINT handler after this block instead of inside it. For short, rare blocks.

    Blocking the signal would not do: any other thread takes it, and Python then raises it here.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            del frames[1:]
            handler(signal.SIGINT, frames.pop())
