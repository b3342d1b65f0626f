"""Telling a signal handler's work from that of the code which it has interrupted.

Python runs a handler between any two instructions, so its exception may surface inside a `try` that is meant for
something else. A handler's frame is known by its arguments, one of which is the frame that it interrupted.
One that has deleted those is known by its code, for as long as it is installed.
"""

from __future__ import annotations

import inspect
import itertools
import signal
import sys
import traceback
from types import FrameType


def _is_handlers(frame: FrameType, interrupted: FrameType | None) -> bool:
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


def _was_raised_by_one(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(_is_handlers(inner, outer) for outer, inner in itertools.pairwise(frames))


def pass_on(error: BaseException) -> None:
    """Call this first wherever an exception is swallowed or becomes another. It raises one that a handler raised."""
    if _was_raised_by_one(error):
        raise error


class suppress:
    """`contextlib.suppress`, for all but a handler's exceptions."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        return isinstance(error, self._kinds) and not _was_raised_by_one(error)


def one_interrupted_mprunner() -> bool:
    """Whether the caller runs in a handler that has cut into a call of this library."""
    is_inside = False
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if is_inside and str(frame.f_globals.get("__name__")).startswith("mprunner."):
            return True
        is_inside = is_inside or _is_handlers(frame, frame.f_back)
    return False
