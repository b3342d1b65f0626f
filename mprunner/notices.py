"""mprunner's own warnings that a user should get once for each runner, wherever the cause is found."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from mprunner import arguments

T = TypeVar("T")


def warn_once(message: str, topic: str | None = None) -> None:
    """Give the user a `RuntimeWarning`, unless the runner at work has already given one on this topic.

    By default the message is its own topic. In a worker the warning goes to the parent, which gives it by the time
    that the call returns. Anywhere else it is given at once, so the user's filters may make this function raise it.
    """
    current().warn_once(message, topic or message)


class Topics:
    """The topics on which one runner has warned.

    A runner calls `activate()` at the start of each of its calls. From then on, `warn_once` in that thread counts for
    this runner. A `Session` does that for its owner. Whatever may itself be called by a runner uses `call`.
    """

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self.activate: Callable[[], object] = functools.partial(_active.set, self)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Return `function(*args)`, during which alone `warn_once` counts for this runner."""
        token = _active.set(self)
        try:
            return function(*args)
        finally:
            _active.reset(token)

    def warn_once(self, message: str, topic: str) -> None:
        """Give the warning, unless one on `topic` has been given."""
        if topic in self._warned:
            return
        self._warned.add(topic)
        if send_to_parent is None:
            arguments.warn(message)
        else:
            send_to_parent(message, topic)


def current() -> Topics:
    """Return the topics of the runner that this thread has called last, or else those of the whole process."""
    return _active.get(_of_process)


_active: contextvars.ContextVar[Topics] = contextvars.ContextVar("mprunner's active topics")
_of_process = Topics()

send_to_parent: Callable[[str, str], None] | None = None
"""In a worker, the function that takes a message and its topic to the parent."""
