"""A policy's arguments, taken apart into arrays and the form in which they stand."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from mprunner.acceleration.recorder import Sealed
from mprunner.spaces.casting import as_array

Shapes: TypeAlias = tuple[Any, ...]
"""All of some arguments but their arrays' values. Equal ones are served by one recording."""

_PLAIN = frozenset({type(None), bool, int, float, str})
_ARRAY, _PLAIN_VALUE, _SEALED = "array", "plain", "sealed"


def split(node: Any, arrays: list[np.ndarray]) -> Shapes:
    """Return the form of some arguments, and append their arrays to `arrays`."""
    kind = type(node)
    if kind is np.ndarray and node.dtype.kind in "biuf":
        arrays.append(node)
        return _ARRAY, node.shape, node.dtype
    if kind in _PLAIN:
        return _PLAIN_VALUE, kind, node
    if isinstance(node, tuple | list) and not (node and all(isinstance(item, str) for item in node)):
        return kind, tuple([split(item, arrays) for item in node])
    if isinstance(node, Mapping):
        return dict, tuple([split(item, arrays) for item in node.values()]), tuple(node)
    return (_SEALED,)


def join(shapes: Shapes, leaves: Iterator[Any]) -> Any:
    """Put arguments together again, with `leaves` for their arrays."""
    kind = shapes[0]
    if kind == _ARRAY:
        return next(leaves)
    if kind == _PLAIN_VALUE:
        return shapes[2]
    if kind == _SEALED:
        return Sealed("it reads text or another argument that is no array of numbers")
    children = [join(child, leaves) for child in shapes[1]]
    if kind is dict:
        return dict(zip(shapes[2], children, strict=True))
    return kind(*children) if hasattr(kind, "_fields") else kind(children)


def count(shapes: Shapes) -> int:
    """Return the number of arrays in arguments of this form."""
    return int(shapes[0] == _ARRAY) if isinstance(shapes[0], str) else sum(map(count, shapes[1]))


def bytes_of(arrays: Sequence[Any]) -> list[bytes]:
    """Return the present values of each array or tensor."""
    return [as_array(array).tobytes() for array in arrays]
