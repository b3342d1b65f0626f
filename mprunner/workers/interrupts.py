"""Signals: putting them off in the parent, and leaving them to the parent in a worker."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from mprunner.workers import system

_ENDING_JOBS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_HELD = (signal.SIGINT, *_ENDING_JOBS, signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
_plain = importlib.import_module("_signal")  # `signal` makes an enum of each result, which takes ten times as long

are_ignored = False  # as in a worker


def handled_here() -> list[int]:
    """The signals by which a job is ended, and for which this process has a handler."""
    return [int(number) for number in _ENDING_JOBS if callable(_plain.getsignal(number))]


@contextlib.contextmanager
def blocked_in_new_programs() -> Iterator[None]:
    """A new interpreter gets the signals that end a job only once `leave_to` has said what they do."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_JOBS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def leave_to(parent: int, handled: list[int]) -> None:
    """Ignore Ctrl-C, and any such signal that the parent had `handled` at the start or handles when it comes.

    Slurm and systemd signal every process of a job. Unlike `SIG_IGN`, a handler does not pass to the programs that an
    env starts. A process that it forks follows this rule too, except that SIGTERM, which `terminate()` sends, ends it.
    """
    global are_ignored
    pid = os.getpid()

    def unless_handled(number: int, _: FrameType | None) -> None:
        if (os.getpid() != pid and number == signal.SIGTERM) or not (
            number in handled or system.catches(parent, number)
        ):
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    signal.signal(signal.SIGINT, lambda *_: None)
    for number in _ENDING_JOBS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, unless_handled)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING_JOBS)
    are_ignored = True


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Run signal handlers after this block instead of inside it. For short blocks that cannot be left half done.

    Blocking the signals would not do: any other thread takes them, and Python then runs the handlers here.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    own: dict[int, Any] = {number: handler for number in _HELD if callable(handler := _plain.getsignal(number))}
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
