"""Chooses the arrays to compress, and packs and unpacks them on every core.

HDF5 would compress on one thread, with a zlib that is a tenth as fast as ISA-L. It takes finished chunks too, and any
reader's zlib unpacks those.
"""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, NamedTuple, get_args

import numpy as np
from isal import isal_zlib
from PIL import Image

from mprunner import arguments
from mprunner.choices import Compression
from mprunner.workers.system import available_cores

AUTO: Final = "auto"
SMALL_BYTES = 1 << 12  # no array up to this size is compressed
_CHUNK_BYTES = 1 << 18  # what reading one row unpacks
_WORTH_THREADS = 1 << 21  # bytes
_LEAST_FLOAT_PIXELS = 1024


class Chunked(NamedTuple):
    """An array that is to be stored compressed."""

    array: np.ndarray
    method: str
    rows: int  # in each chunk
    chunks: list[bytes] | None  # None if HDF5 must compress them


def checked(compression: Any) -> str | None:
    """Return the argument `compression` as the name of a method, or None for no compression."""
    if compression is None or compression == "none":
        return None
    return arguments.choice("compression", compression, get_args(Compression))


def applied(arrays: dict[str, Any], compression: str | None) -> dict[str, Any]:
    """Return nested dicts of arrays, with a `Chunked` in the place of each that is to be compressed."""
    if compression is None:
        return arrays
    found = dict(arrays)
    for name, value in arrays.items():
        if isinstance(value, dict):
            found[name] = applied(value, compression)
        elif value.nbytes > SMALL_BYTES and value.dtype.kind != "O" and (compression != AUTO or _are_images(value)):
            count = min(len(value), math.ceil(value.nbytes / _CHUNK_BYTES))
            rows = math.ceil(len(value) / count)
            if compression == "lzf":
                found[name] = Chunked(value, "lzf", rows, None)
            else:
                found[name] = Chunked(value, "gzip", rows, _gzip(value, rows))
    return found


def unpack(chunks: list[bytes], rows: int, array: np.ndarray) -> None:
    """Fill `array` from gzip chunks of `rows` rows each."""

    def fill(chunk: bytes, part: np.ndarray) -> None:
        part[...] = first_rows(chunk, len(part), part.shape[1:], part.dtype)

    run([functools.partial(fill, chunk, array[at * rows : (at + 1) * rows]) for at, chunk in enumerate(chunks)], True)


def first_rows(chunk: Any, count: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Unpack a gzip chunk and return its first `count` rows. All of it is unpacked, since its checksum comes last."""
    nbytes = count * math.prod(shape) * dtype.itemsize
    data = isal_zlib.decompress(chunk, bufsize=max(nbytes, _CHUNK_BYTES * 3 // 2))
    if len(data) < nbytes:
        raise OSError("a compressed chunk is cut short")
    return np.frombuffer(data, dtype, nbytes // dtype.itemsize).reshape(count, *shape)


def decode_jpeg(frame: np.ndarray, target: np.ndarray, where: Any) -> None:
    """Write the picture that has the bytes `frame` into `target[where]`."""
    target[where] = np.asarray(Image.open(io.BytesIO(frame.tobytes()))).reshape(target.shape[1:])


def run(jobs: Sequence[Callable[[], object]], on_every_core: bool) -> None:
    """Run jobs that let go of the interpreter's lock for most of their time."""
    remaining = iter(jobs)

    def work() -> None:
        for job in remaining:
            job()

    if not on_every_core or (threads := min(len(jobs), available_cores())) < 2:
        work()
        return
    with ThreadPoolExecutor(threads - 1) as pool:
        others = [pool.submit(work) for _ in range(threads - 1)]
        work()
        for other in others:
            other.result()


def _are_images(array: np.ndarray) -> bool:
    return array.ndim >= 3 and (array.dtype.kind in "biu" or array[0].size >= _LEAST_FLOAT_PIXELS)


def _gzip(array: np.ndarray, rows: int) -> list[bytes]:
    """Compress an array in chunks of `rows` rows."""
    chunks = [b""] * math.ceil(len(array) / rows)

    def compress(at: int) -> None:
        part = array[at * rows : (at + 1) * rows]
        if len(part) < rows:  # HDF5 stores the last chunk whole
            part = np.concatenate([part, np.zeros((rows - len(part), *part.shape[1:]), part.dtype)], dtype=part.dtype)
        chunks[at] = isal_zlib.compress(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data, 1)

    run([functools.partial(compress, at) for at in range(len(chunks))], on_every_core=array.nbytes > _WORTH_THREADS)
    return chunks
