"""Signals: putting them off in the parent, and leaving them to the parent in a worker."""

from __future__ import annotations

import contextlib
import importlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

ENDING_JOBS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_HELD = (signal.SIGINT, *ENDING_JOBS, signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
_plain = importlib.import_module("_signal")  # `signal` makes an enum of each result, which takes ten times as long

are_ignored = False  # as in a worker


@contextlib.contextmanager
def held(but_ctrl_c: bool = False) -> Iterator[None]:
    """Run signal handlers after this block instead of inside it. For short blocks that cannot be left half done.

    Blocking the signals would not do: any other thread takes them, and Python then runs the handlers here.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    own: dict[int, Any] = {number: handler for number in _HELD if callable(handler := _plain.getsignal(number))}
    if but_ctrl_c and own.get(signal.SIGINT) is signal.default_int_handler:
        del own[signal.SIGINT]
    arrived: dict[int, None] = {}
    is_holding = True

    def note(number: int, frame: FrameType | None) -> None:
        if is_holding:
            arrived[number] = None
        else:  # another handler has raised before this one's was put back
            own[number](number, frame)

    def run_arrived() -> None:
        while arrived:
            del arrived[number := next(iter(arrived))]
            try:
                own[number](number, sys._getframe())
            finally:
                run_arrived()

    try:
        for number in own:
            _plain.signal(number, note)
        yield
    finally:
        try:
            for number, handler in own.items():
                _plain.signal(number, handler)
        finally:
            is_holding = False
            if arrived:
                run_arrived()
