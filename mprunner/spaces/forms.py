"""Divides the items of each variable-size space into parts, each a run of elements of a simpler space."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from mprunner.serialize import pickling
from mprunner.spaces.casting import as_array, mismatch
from mprunner.spaces.ragged import Form, Run

_BYTE = spaces.Box(0, 255, (), np.uint8)
_LINK = spaces.Box(0, np.iinfo(np.int32).max, (2,), np.int32)


class Elements(list[Any]):
    """A part that is given element by element, and not as a batch."""


NOTHING = Elements()


@dataclass(frozen=True)
class TextForm(Form):
    """A string, stored as its UTF-8 bytes."""

    def divide(self, item: Any, name: str) -> list[Any]:
        if not isinstance(item, str):
            raise mismatch(name, "a string", item)
        return [np.frombuffer(item.encode("utf-8", "surrogatepass"), np.uint8)]

    def build(self, runs: Sequence[Run]) -> Any:
        return as_array(runs[0].leaves[0]).tobytes().decode("utf-8", "surrogatepass")


@dataclass(frozen=True)
class ObjectForm(Form):
    """An item of a custom `Space`, stored as the bytes of its pickle. This is the slow path."""

    def divide(self, item: Any, name: str) -> list[Any]:
        try:
            return [np.frombuffer(pickling.dumps_reply(item), np.uint8)]
        except (pickle.PicklingError, TypeError) as error:
            raise mismatch(name, f"something that can be pickled ({error})", item) from None

    def build(self, runs: Sequence[Run]) -> Any:
        return pickling.loads(as_array(runs[0].leaves[0]).tobytes())


@dataclass(frozen=True)
class SequenceForm(Form):
    """A Sequence, stored as its elements."""

    stack: bool

    def divide(self, item: Any, name: str) -> list[Any]:
        if self.stack:
            return [item]
        if not isinstance(item, tuple | list | np.ndarray):
            raise mismatch(name, "a sequence", item)
        return [Elements(item)]

    def build(self, runs: Sequence[Run]) -> Any:
        return runs[0].batch() if self.stack else tuple(map(runs[0].element, range(runs[0].length)))


@dataclass(frozen=True)
class GraphForm(Form):
    """A graph, stored as its nodes, edges and links.

    A fourth part lists which of those are None, which differs from having no rows.
    """

    has_edges: bool

    def divide(self, item: Any, name: str) -> list[Any]:
        if not isinstance(item, tuple) or len(item) != len(spaces.GraphInstance._fields):
            raise mismatch(name, "a GraphInstance", item)
        if not self.has_edges and item[1] is not None:
            raise mismatch(f"{name}.edges", "None, since the space has no edge_space", item[1])
        if item[0] is not None and item[1] is not None and item[2] is not None:
            return [*item, NOTHING]
        absent = Elements(at for at, part in enumerate(item) if part is None)
        return [*(NOTHING if part is None else part for part in item), absent]

    def build(self, runs: Sequence[Run]) -> Any:
        if not runs[3].length:
            return spaces.GraphInstance(runs[0].batch(), runs[1].batch(), runs[2].batch())
        absent = runs[3].leaves[0].tolist()
        return spaces.GraphInstance(*(None if at in absent else runs[at].batch() for at in range(3)))  # type: ignore[arg-type]

    def arrange(self, parts: list[Any]) -> Any:
        return dict(zip(spaces.GraphInstance._fields, parts, strict=False))


@dataclass(frozen=True)
class OneOfForm(Form):
    """A OneOf, stored as a part for each alternative. The chosen part has one element, and the others none."""

    count: int

    def divide(self, item: Any, name: str) -> list[Any]:
        if not isinstance(item, tuple | list) or len(item) != 2 or item[0] not in range(self.count):
            raise mismatch(name, f"(an index below {self.count}, a value)", item)
        return [Elements([item[1]]) if at == item[0] else NOTHING for at in range(self.count)]

    def build(self, runs: Sequence[Run]) -> Any:
        return next((np.int64(at), run.element(0)) for at, run in enumerate(runs) if run.length)

    def arrange(self, parts: list[Any]) -> Any:
        return tuple(parts)


def form_of(space: spaces.Space[Any]) -> tuple[Form, dict[str, spaces.Space[Any]]]:
    """Return the form of a space's items, and each part's space by the name that errors give it."""
    if isinstance(space, spaces.Text) or _holds_strings(space):
        return TextForm(), {"": _BYTE}
    if isinstance(space, spaces.Sequence):
        return SequenceForm(space.stack), {"[...]": space.feature_space}
    if isinstance(space, spaces.Graph):
        edges = _BYTE if space.edge_space is None else space.edge_space
        parts: dict[str, spaces.Space[Any]] = {
            ".nodes": space.node_space,
            ".edges": edges,
            ".edge_links": _LINK,
            "": _BYTE,
        }
        return GraphForm(space.edge_space is not None), parts
    if isinstance(space, spaces.OneOf):
        return OneOfForm(len(space.spaces)), {f"<{at}>": part for at, part in enumerate(space.spaces)}
    return ObjectForm(), {"": _BYTE}


def _holds_strings(space: spaces.Space[Any]) -> bool:
    """Tell whether a custom space declares `dtype=str`, as MiniGrid's missions do."""
    return space.dtype is not None and np.dtype(space.dtype).kind == "U" and not space.shape
