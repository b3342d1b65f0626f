"""Describes spaces as plain data, `[kind, *arguments]`, so that the other end can build them without a pickle."""

from __future__ import annotations

import math
import string
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from mprunner import interrupts
from mprunner.remote import wire
from mprunner.remote.errors import RefusedError
from mprunner.spaces import forms

MAX_SPACES = 1 << 13
_BYTES_PER_SPACE = 1 << 13  # how a stacked element's size counts towards that limit


def describe(space: Any, name: str) -> list[Any]:
    """Describe a space. Raises `TypeError`, naming the part, if only a pickle could carry its items."""
    if isinstance(space, spaces.Box) and space.low.dtype.str[1:] in wire.DTYPES:
        return ["Box", np.asarray(space.low, space.dtype), np.asarray(space.high, space.dtype)]
    if isinstance(space, spaces.Discrete):
        return ["Discrete", np.asarray(space.n, space.dtype), np.asarray(space.start, space.dtype)]
    if isinstance(space, spaces.MultiDiscrete):
        return ["MultiDiscrete", space.nvec, space.start]
    if isinstance(space, spaces.MultiBinary):
        return ["MultiBinary", space.n]
    if isinstance(space, spaces.Dict) and all(isinstance(key, str | int) for key in space.spaces):
        return ["Dict", {key: describe(part, f"{name}[{key!r}]") for key, part in space.spaces.items()}]
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        parts = [describe(part, f"{name}[{at}]") for at, part in enumerate(space.spaces)]
        return ["Tuple" if isinstance(space, spaces.Tuple) else "OneOf", parts]
    if isinstance(space, spaces.Sequence):
        return ["Sequence", describe(space.feature_space, f"{name}[...]"), space.stack]
    if isinstance(space, spaces.Graph):
        edges = None if space.edge_space is None else describe(space.edge_space, f"{name}.edges")
        return ["Graph", describe(space.node_space, f"{name}.nodes"), edges]
    if isinstance(space, spaces.Text):
        return ["Text", space.min_length, space.max_length, "".join(space.character_list)]
    if isinstance(space, spaces.Space) and isinstance(forms.form_of(space)[0], forms.TextForm):
        return ["Text", 0, 1 << 16, string.printable]  # such as MiniGrid's missions
    raise TypeError(
        f"{name}: expected one of Gymnasium's own spaces, with str or int keys and a dtype of up to 64 bits, found "
        f"{type(space).__name__}. Its items would have to be pickled, which is never done over a network, "
        "so wrap the env to give arrays or text"
    )


def build(description: Any, name: str) -> spaces.Space[Any]:
    """Build the space that a peer describes, after checking that it is not too large."""
    with interrupts.held(but_ctrl_c=True):
        try:
            if _cost(description, 1) > MAX_SPACES:
                raise ValueError(f"it has more than {MAX_SPACES} parts, or stacks too many or too large ones")
            with warnings.catch_warnings(action="ignore"):
                return _build(description)
        except Exception as error:  # Gymnasium checks its arguments, with errors of many types
            raise RefusedError(
                f"{name}: expected the description of a space, found one that fails: {error!s:.200}"
            ) from None


def _cost(node: Any, copies: int) -> float:
    """Count the spaces that building `node` makes. Gymnasium copies a space for each level that stacks it."""
    if type(node) is dict:
        node = list(node.values())
    if type(node) is not list or not node:
        return copies * node.nbytes / _BYTES_PER_SPACE if copies > 1 and type(node) is np.ndarray else 0
    kind = node[0] if type(node[0]) is str else None
    if kind == "MultiBinary" and copies > 1:
        return copies * (1 + math.prod(_multi_binary(*node[1:]).shape or ()) / _BYTES_PER_SPACE)
    inner = 2 * copies if kind == "Sequence" and node[-1] is True else copies
    return copies * (kind is not None) + sum(_cost(child, inner) for child in node)


def _build(description: Any) -> spaces.Space[Any]:
    if type(description) is not list or not description or description[0] not in _BUILDERS:
        raise ValueError(f"a space is one of {', '.join(_BUILDERS)}")
    return _BUILDERS[description[0]](*description[1:])


def _arrays(make: Callable[..., spaces.Space[Any]]) -> Callable[..., spaces.Space[Any]]:
    """Wrap the maker of a space so that it takes only two arrays of one shape and dtype.

    Lists, and shapes that broadcast, could ask for any amount of memory.
    """

    def checked(*both: Any) -> spaces.Space[Any]:
        one, other = wire.expect("bounds", list(both), np.ndarray, np.ndarray)
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            raise ValueError("its two arrays differ in shape or dtype")
        return make(one, other)

    return checked


def _discrete(n: np.ndarray, start: np.ndarray) -> spaces.Space[Any]:
    dtype: dict[str, Any] = {} if n.dtype == np.int64 else {"dtype": n.dtype}  # older versions take none
    return spaces.Discrete(n.item(), start=start.item(), **dtype)


def _multi_binary(n: Any) -> spaces.Space[Any]:
    shape = n if type(n) is list else [n]
    if len(shape) > wire.MAX_AXES or any(type(size) is not int for size in shape) or math.prod(shape) > wire.MAX_BYTES:
        raise ValueError(f"its shape is no list of integers, or holds more than {wire.MAX_BYTES} bytes")
    return spaces.MultiBinary(n)


def _text(*fields: Any) -> spaces.Space[Any]:
    shortest, longest, characters = wire.expect("Text", list(fields), int, int, str)
    return spaces.Text(longest, min_length=shortest, charset=characters)


_BUILDERS: dict[str, Callable[..., spaces.Space[Any]]] = {
    "Box": _arrays(lambda low, high: spaces.Box(low, high, low.shape, low.dtype)),
    "Discrete": _arrays(_discrete),
    "MultiDiscrete": _arrays(lambda counts, start: spaces.MultiDiscrete(counts, counts.dtype, start=start)),
    "MultiBinary": _multi_binary,
    "Dict": lambda parts: spaces.Dict([(key, _build(part)) for key, part in parts.items()]),  # a dict would be sorted
    "Tuple": lambda parts: spaces.Tuple([_build(part) for part in parts]),
    "OneOf": lambda parts: spaces.OneOf([_build(part) for part in parts]),
    "Sequence": lambda part, stack: spaces.Sequence(_build(part), stack=stack is True),
    "Graph": lambda nodes, edges: spaces.Graph(_build(nodes), None if edges is None else _build(edges)),
    "Text": _text,
}
