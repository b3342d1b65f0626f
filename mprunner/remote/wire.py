"""Packs a message as frames: a msgpack header `[kind, *fields]`, and then the raw bytes of arrays.

The arrays inside the header come first, each standing in it as an extension with its dtype and
shape. The frames that remain are `Carrier`s' columns, whose layout follows from the spaces.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from mprunner.remote.errors import RefusedError

VERSION = 1
MAX_BYTES = 256 << 20
MAX_HEADER_BYTES = 4 << 20
MAX_FRAMES = 1 << 14
MAX_NESTING = 100  # a space takes two levels for each of its own 32
MAX_AXES = 31  # numpy 1 has 32, and a batch takes one

DTYPES = {code: np.dtype(f"<{code}") for code in "b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()}  # noqa: SIM905
_ARRAY = 1
_SHORT = 1 << 10
_KEYS = (str, int, float, bytes, type(None), np.integer, np.floating, np.bool_)

Frames = Iterator[bytes]


def pack(header: list[Any], *columns: bytes) -> list[bytes]:
    """Return the frames of a message whose header holds only msgpack's own types and results of `plain`."""
    head: bytes = msgpack.packb(header, unicode_errors="surrogatepass", buf_size=_SHORT)
    frames = [head, *columns]
    check_size(frames)
    return frames


def plain(value: Any, arrays: list[bytes], path: tuple[Any, ...], simpler: Callable[[Any], Any] | None = None) -> Any:
    """Convert `value` to msgpack's types, and add the bytes of its arrays to `arrays`.

    Tuples become lists and numpy's scalars Python's. What has no such form is replaced by `simpler(value)` if that is
    another object, and otherwise raises `TypeError`. `path` is a name and the keys that lead from it to `value`.
    """
    if isinstance(value, np.generic) and value.dtype.kind in "biufUS":
        value = value.item()
    if value is None or isinstance(value, str | float | bytes):
        return value
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 64:
        return value
    if isinstance(value, np.ndarray) and value.dtype.str[1:] in DTYPES and value.ndim <= MAX_AXES:
        code = value.dtype.str[1:]
        arrays.append(np.asarray(value, DTYPES[code]).tobytes())
        return msgpack.ExtType(_ARRAY, code.encode() + struct.pack(f"<{value.ndim}I", *value.shape))
    if len(path) < MAX_NESTING:
        if isinstance(value, list | tuple):
            inner = (*path, ...)
            return [plain(item, arrays, inner, simpler) for item in value]
        if isinstance(value, Mapping) and all(isinstance(key, _KEYS) for key in value):
            return {plain(key, arrays, path): plain(item, arrays, (*path, key), simpler) for key, item in value.items()}
    if simpler is not None and (other := simpler(value)) is not value:
        return plain(other, arrays, path, simpler)
    name = path[0] + "".join("[...]" if key is ... else f"[{key!r}]" for key in path[1:])
    raise TypeError(
        f"{name:.200}: expected numbers of up to 64 bits, strings, numeric arrays, and lists and dicts of them, with "
        f"numbers or strings as keys and nested less than {MAX_NESTING} deep, found {value!r:.60}"
    )


def check_size(frames: Sequence[bytes]) -> None:
    """Raise `RefusedError` if a message has too many frames or bytes."""
    if not 0 < len(frames) <= MAX_FRAMES:
        raise RefusedError(f"expected a message of 1 to {MAX_FRAMES} frames, found {len(frames)}")
    if len(frames[0]) > MAX_HEADER_BYTES:
        raise RefusedError(f"expected a header of at most {MAX_HEADER_BYTES} bytes, found {len(frames[0])}")
    if (size := sum(map(len, frames))) > MAX_BYTES:
        raise RefusedError(f"expected a message of at most {MAX_BYTES} bytes, found {size}")


def unpack(frames: Sequence[bytes]) -> tuple[str, list[Any], Frames]:
    """Return a message's kind, its fields, and the frames that its header does not use."""
    check_size(frames)
    rest = iter(frames)
    head = next(rest)
    try:
        if len(head) > _SHORT:  # msgpack makes room for what a list claims to hold, so first see that it is there
            skipper = msgpack.Unpacker()
            skipper.feed(head)
            skipper.skip()
        header = msgpack.unpackb(
            head,
            strict_map_key=False,
            unicode_errors="surrogatepass",
            ext_hook=lambda code, data: _array(code, data, rest),
        )
    except RefusedError:
        raise
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise RefusedError(f"expected a msgpack header, found {type(error).__name__}: {error!s:.100}") from None
    if type(header) is not list or not header or type(header[0]) is not str:
        raise RefusedError("expected a header that is a list and starts with the message's kind")
    if len(head) > MAX_NESTING:  # each level takes a byte
        _check_nesting(header)
    return header[0], header[1:], rest


def expect(kind: str, fields: list[Any], *types: type) -> list[Any]:
    """Return `fields` if they have exactly these types, and otherwise raise `RefusedError`."""
    if tuple(map(type, fields)) != types:
        expected, found = (", ".join(t.__name__ for t in some) for some in (types, map(type, fields[:10])))
        raise RefusedError(f"{kind}: expected fields ({expected}), found ({found})")
    return fields


def check_hello(kind: str, fields: list[Any]) -> None:
    """Raise unless a message is the greeting of this version. Every version starts with `["hello", version]`."""
    if kind != "hello":
        raise RefusedError(f"expected 'hello' first, found {kind!r:.40}")
    if not fields or type(fields[0]) is not int or fields[0] != VERSION:
        raise RefusedError(f"expected protocol version {VERSION}, found {fields[:1]!r:.40}; update the older end")


def take(frames: Frames, shape: tuple[int, ...], dtype: np.dtype[Any], name: str) -> np.ndarray:
    """Read the next frame as an array, which may be a read-only view of it."""
    frame, size = next(frames, None), math.prod(shape) * dtype.itemsize
    if frame is None or len(frame) != size:
        found = "no frame" if frame is None else len(frame)
        raise RefusedError(f"{name}: expected {size} bytes for {dtype} of shape {shape}, found {found}")
    if dtype.kind == "b":  # numpy misbehaves on a bool that is neither 0 nor 1
        return np.ndarray(shape, np.uint8, frame).astype(bool)
    return np.ndarray(shape, dtype, frame)


def finish(frames: Frames) -> None:
    """Raise `RefusedError` if a frame is left over."""
    if next(frames, None) is not None:
        raise RefusedError("expected the end of the message, found another frame")


def _array(code: int, data: bytes, frames: Frames) -> np.ndarray:
    """Read the array for which a msgpack extension stands."""
    dtype, (axes, odd) = DTYPES.get(data[:2].decode("latin-1")), divmod(len(data) - 2, 4)
    if code != _ARRAY or dtype is None or odd or axes > MAX_AXES:
        raise RefusedError(f"expected an array's dtype and shape, found extension {code} with {data!r:.40}")
    return take(frames, struct.unpack_from(f"<{axes}I", data, 2), dtype, "array").copy()


def _check_nesting(header: list[Any]) -> None:
    level: list[Any] = [header]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        if not (level := [child for child in children if type(child) in (list, dict)]):
            return
    raise RefusedError(f"expected a header nested at most {MAX_NESTING} deep")
