"""Progress bars, which show only on a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

PATIENCE = 1.0  # seconds of work that need no bar


class Bar(tqdm):  # type: ignore[misc]
    """tqdm's bar without its monitor thread."""

    monitor_interval = 0  # or tqdm leaves a thread behind


def shown(episodes: Iterable[T], name: str, total: int | None = None) -> Iterator[T]:
    """Yield `episodes`, with a bar once that has taken `PATIENCE` seconds."""
    with Bar(episodes, desc=name, total=total, unit=" episodes", delay=PATIENCE, disable=None) as bar:
        yield from bar
