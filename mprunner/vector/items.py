"""A batch of variable-size observations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from mprunner.spaces.ragged import Ragged


class Items(Ragged, tuple[Any, ...]):
    """A `Ragged` that is also the tuple of its items, which is what Gymnasium's batched spaces contain."""

    def __new__(cls, ragged: Ragged) -> Self:
        return tuple.__new__(cls, ragged)

    def __init__(self, ragged: Ragged) -> None:
        vars(self).update(vars(ragged))

    def __getitem__(self, index: Any) -> Any:
        return tuple.__getitem__(self, index) if type(index) is int else super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        return tuple.__iter__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Items, (self[:],)
