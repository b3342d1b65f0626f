"""Keeps the user's signal handlers, and Ctrl-C, from doing harm.

Python runs a handler between any two instructions. Its exception may therefore cut short a block that must not be left
half done, or land in a `try` that was meant for something else. So `except` clauses name the few types that they
expect, and a block for which that is not enough runs under `held()`. Where holding would cost too much
or last too long, the clause asks `came_from_handler`.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import itertools
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

ENDING_JOBS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_HELD = (signal.SIGINT, *ENDING_JOBS, signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
_plain = importlib.import_module("_signal")  # `signal` makes an enum of each result, which takes ten times as long

are_ignored = False  # as in a worker


@contextlib.contextmanager
def held(but_ctrl_c: bool = False) -> Iterator[None]:
    """Run signal handlers after this block instead of inside it. This costs a few microseconds.

    With `but_ctrl_c`, Python's own `KeyboardInterrupt` still ends the block at once. That suits a block that may take
    long and is held only for the sake of an `except Exception`, which lets Ctrl-C pass anyway. Put the whole `try`
    statement inside the block.

    Blocking the signals would not do: any other thread takes them, and Python then runs the handlers here.
    """
    if threading.get_ident() != threading.main_thread().ident:
        yield
        return
    own: dict[int, Any] = {number: handler for number in _HELD if callable(handler := _plain.getsignal(number))}
    if but_ctrl_c and own.get(signal.SIGINT) is signal.default_int_handler:
        del own[signal.SIGINT]
    arrived: dict[int, None] = {}
    is_holding = True

    def put_off(number: int, frame: FrameType | None) -> None:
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
            _plain.signal(number, put_off)
        yield
    finally:
        try:
            for number, handler in own.items():
                _plain.signal(number, handler)
        finally:
            is_holding = False
            if arrived:
                run_arrived()


def came_from_handler(error: BaseException) -> bool:
    """Tell whether a signal handler has raised `error`, and not the code that it interrupted."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(is_handler(inner, outer) for outer, inner in itertools.pairwise(frames))


def is_inside_handler() -> bool:
    """Tell whether the caller runs in a signal handler that has cut into a call of this library."""
    has_passed_handler = False
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if has_passed_handler and str(frame.f_globals.get("__name__")).startswith("mprunner."):
            return True
        has_passed_handler = has_passed_handler or is_handler(frame, frame.f_back)
    return False


def is_handler(frame: FrameType, interrupted: FrameType | None) -> bool:
    """Tell whether `frame` is that of a signal handler which has cut into the frame `interrupted`.

    A handler is known by its arguments: a number, and then that frame. One that has deleted them is known by its code,
    for as long as it is installed.
    """
    if interrupted is None:
        return False
    names, variadic, _, values = inspect.getargvalues(frame)
    more = values.get(variadic) if variadic else None
    if len(names) >= 2 and names[-1] not in values and _is_installed(frame.f_code):
        return True
    given = [*map(values.get, names), *(more if type(more) is tuple else ())]
    return any(isinstance(number, int) and other is interrupted for number, other in itertools.pairwise(given))


def _is_installed(code: object) -> bool:
    return any(getattr(signal.getsignal(number), "__code__", None) is code for number in signal.valid_signals())
