"""Tells an exception that a signal handler has raised from one of the code that the handler interrupted."""

from __future__ import annotations

import itertools
import traceback

from mprunner import interrupts


def _was_raised_by_one(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(interrupts.is_handler(inner, outer) for outer, inner in itertools.pairwise(frames))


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
