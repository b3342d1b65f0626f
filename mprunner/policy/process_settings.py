"""The libraries' settings that belong to a process or a thread, and that decide what a policy computes there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from mprunner.policy.adapter import FrameworkAdapter, Settings, frameworks
from mprunner.serialize import walk

T = TypeVar("T")


def present() -> list[Settings]:
    """Return the settings of each imported library that has any, for another process to apply."""
    return [settings for framework in frameworks() if (settings := framework.settings()) is not None]


@contextlib.contextmanager
def applied(all_settings: list[Settings]) -> Iterator[None]:
    """Apply what `present` gave in another process. Some of it outlasts the block."""
    with contextlib.ExitStack() as stack:
        for settings in all_settings:
            stack.enter_context(settings.applied())
        yield


def needs_spawn(policy: Any) -> bool:
    """Tell whether a fork of this process could not run `policy`. Raises `TypeError` if no other process could."""
    parts = [part.value for part in walk.walk(policy)]
    answers = [framework.needs_spawn(parts) for framework in frameworks()]
    return any(answers)


def thread_counts() -> dict[FrameworkAdapter, int]:
    """Return the number of threads on which each imported library computes, where that can be set."""
    return {framework: count for framework in frameworks() if (count := framework.threads()) is not None}


def on_threads(counts: dict[FrameworkAdapter, int] | int, function: Callable[..., T], /, *args: Any) -> T:
    """Call `function` with what `thread_counts` gave earlier, or with one count for all libraries."""
    before = thread_counts()
    wanted = dict.fromkeys(before, counts) if isinstance(counts, int) else counts
    changed = [framework for framework, count in wanted.items() if count != before[framework]]
    try:
        for framework in changed:
            framework.set_threads(wanted[framework])
        return function(*args)
    finally:
        for framework in changed:
            framework.set_threads(before[framework])
