"""A buffer on disk: a zip of `header.json` and `.npy` arrays, which holds no pickle."""

from __future__ import annotations

import contextlib
import errno
import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from mprunner import handlers

FORMAT, VERSION = "mprunner.replay", 2
_HEADER = "header.json"
_PIECE_BYTES = 1 << 24


def write(path: Path, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Replace `path` in one step, once the whole file is on the disk."""
    text = json.dumps({"format": FORMAT, "version": VERSION, **header})
    partial = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_HEADER, text)
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.header: dict[str, Any] = json.loads(archive.read(_HEADER))
        found = self.header["format"], self.header["version"]
        if found[0] != FORMAT or found[1] not in range(1, VERSION + 1):
            raise ValueError(f"it is {found[0]} version {found[1]}")
        self.version: int = found[1]

    def array(self, name: str) -> np.ndarray:
        return np.lib.format.read_array(io.BytesIO(self._archive.read(f"{name}.npy")), allow_pickle=False)

    def read_into(self, name: str, target: np.ndarray) -> None:
        """Piece by piece, since a second copy of a large buffer may not fit in memory."""
        with self._archive.open(f"{name}.npy") as member:
            np.lib.format.read_magic(member)
            found = np.lib.format.read_array_header_1_0(member)
            if found != (target.shape, False, target.dtype):
                raise ValueError(f"{name} is {found[2]}{found[0]} and not {target.dtype}{target.shape}")
            flat = target.reshape(-1).view(np.uint8)
            for start in range(0, len(flat), _PIECE_BYTES):
                piece = flat[start : start + _PIECE_BYTES]
                if member.readinto(piece) != len(piece):  # type: ignore[attr-defined]
                    raise ValueError(f"{name} is cut short")
            if member.read(1):  # only at its end is a member's checksum compared
                raise ValueError(f"{name} is too long")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Reader]:
    """Whatever is wrong with the file's contents becomes one `ValueError`."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield Reader(archive)
        except Exception as error:
            handlers.pass_on(error)
            if isinstance(error, MemoryError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise  # the machine's trouble. EINVAL is a seek to a damaged offset
            raise ValueError(
                f"{path}: expected an intact file from ReplayBuffer.save, in version 1 to {VERSION}, but {error}"
            ) from error


def describe_space(space: spaces.Space[Any], name: str, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """`space` as JSON. Its bounds go into `arrays`, under names that start with `name`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = list(space.spaces) if isinstance(space, spaces.Dict) else None
        if keys is not None and not all(isinstance(key, str | int) for key in keys):
            raise TypeError(f"save: expected strings or integers as a Dict space's keys, found {keys}")
        parts = space.values() if isinstance(space, spaces.Dict) else space
        described = [describe_space(part, f"{name}.{at}", arrays) for at, part in enumerate(parts)]
        return (
            {"type": "Tuple", "parts": described}
            if keys is None
            else {"type": "Dict", "keys": keys, "parts": described}
        )
    if isinstance(space, spaces.Box):
        arrays |= {f"{name}.low": space.low, f"{name}.high": space.high}
        return {"type": "Box"}
    if isinstance(space, spaces.MultiDiscrete):
        arrays |= {f"{name}.nvec": space.nvec, f"{name}.start": space.start}
        return {"type": "MultiDiscrete"}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": np.dtype(space.dtype).name}
    assert isinstance(space, spaces.MultiBinary)
    return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}


def build_space(described: Mapping[str, Any], name: str, reader: Reader) -> spaces.Space[Any]:
    parts = [build_space(part, f"{name}.{at}", reader) for at, part in enumerate(described.get("parts", ()))]
    match described["type"]:
        case "Tuple":
            return spaces.Tuple(parts)
        case "Dict":
            return spaces.Dict(list(zip(described["keys"], parts, strict=True)))  # a list keeps its order
        case "Box":
            low, high = reader.array(f"{name}.low"), reader.array(f"{name}.high")
            return spaces.Box(low, high, low.shape, low.dtype.type)
        case "MultiDiscrete":
            nvec = reader.array(f"{name}.nvec")
            return spaces.MultiDiscrete(nvec, nvec.dtype.type, start=reader.array(f"{name}.start"))
        case "Discrete":  # older versions of Gymnasium take no dtype
            dtype = {} if described["dtype"] == "int64" else {"dtype": described["dtype"]}
            return spaces.Discrete(described["n"], start=described["start"], **dtype)
        case "MultiBinary":
            return spaces.MultiBinary(described["n"])
    raise ValueError(f"it has a space of type {described['type']!r}")
