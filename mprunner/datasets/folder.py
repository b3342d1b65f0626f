"""A dataset's folder: its lock, and the order of writes that keeps it readable at every moment.

    data/episodes-000000000.hdf5   a shard, named for its first episode, to which later commits only add
    data/main_data.hdf5            the index: a relative link into a shard for each episode
    data/metadata.json             says how many episodes there are

A commit syncs a shard, then replaces the index, then the metadata. That last rename is the commit:
readers ignore links past the count, and the next writer removes them.
"""

from __future__ import annotations

import contextlib
import difflib
import fcntl
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any, TypeAlias

from mprunner import handlers
from mprunner.datasets import hdf5
from mprunner.datasets.hdf5 import INDEX

METADATA = "metadata.json"
_LOCK, _STAGING, _NEXT = ".writer.lock", ".data-in-the-making", ".next"
_DEEPEST = 5  # folders in which datasets are looked for
_ID = re.compile(r"(?:([-\w]+(?:/[-\w]+)*)/)?[-\w]+-v\d+")


Target: TypeAlias = str | os.PathLike[str]
"""An id, or a path object of the dataset's folder."""


def id_or_path(text: str, root: str | None) -> Target:
    """What text on the command line stands for. An id comes first, unless only the folder of that name is a dataset."""
    if _ID.fullmatch(text):
        is_folder = not (root_of(root) / text).exists() and Path(text, "data", METADATA).exists()
    else:
        is_folder = text.startswith(("/", "./", "../", "~")) or os.path.isdir(text)
    return Path(text) if is_folder else text


def id_of(target: Target, root: str | os.PathLike[str] | None) -> str:
    """That of a folder is the one that is stored there, or else its path within `root`, or else its name."""
    path, top = locate(target, root), root_of(root)
    if isinstance(target, str):
        return target
    with handlers.suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads((path / "data" / METADATA).read_bytes())["dataset_id"])
    dataset_id = path.relative_to(top).as_posix() if path.is_relative_to(top) else path.name
    locate(dataset_id, root)
    return dataset_id


def names_in(top: Path) -> list[str]:
    """The paths within `top` of its datasets."""
    found = []
    for holder, folders, _ in os.walk(top, followlinks=True):
        if os.path.exists(os.path.join(holder, "data", METADATA)):
            found.append(Path(holder).relative_to(top).as_posix())
            folders.remove("data")
        if len(Path(holder).relative_to(top).parts) >= _DEEPEST:
            folders.clear()
    return sorted(found)


def locate(dataset_id: Target, root: str | os.PathLike[str] | None) -> Path:
    """The folder of a dataset, which need not exist."""
    if isinstance(dataset_id, os.PathLike):
        return Path(os.path.abspath(Path(dataset_id).expanduser()))
    if not isinstance(dataset_id, str):
        raise TypeError(f'dataset_id: expected a string such as "cartpole/random-v0", found {dataset_id!r:.80}')
    match = _ID.fullmatch(dataset_id)
    if match is None or len(match[1] or "no") < 2:  # Minari cannot parse a namespace of one letter
        raise ValueError(
            'dataset_id: expected (namespace/)name-vN, such as "cartpole/random-v0", made of letters, digits, '
            f"- and _, with two or more in a namespace, found {dataset_id!r:.80}"
        )
    return root_of(root) / dataset_id


def find(name: str | os.PathLike[str], root: str | os.PathLike[str] | None) -> Path:
    """The folder of a dataset that exists. Text is tried in `root` first, and a path as it is."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f'dataset_id: expected an id such as "cartpole/random-v0", or a folder, found {name!r:.80}')
    top, text = root_of(root), os.fspath(name)
    given = Path(os.path.abspath(os.path.expanduser(text)))
    for path in (top / text, given) if isinstance(name, str) else (given, top / text):
        if os.path.isdir(path / "data") and (_ID.fullmatch(text) or os.path.exists(path / "data" / METADATA)):
            return Path(os.path.normpath(path))
        if path.name == "data" and os.path.exists(path / METADATA):
            return path.parent
    close = difflib.get_close_matches(text, names_in(top))
    problem = f"dataset_id: there is no dataset {text!r:.200} in {top}, and no file {given / 'data' / METADATA}"
    raise FileNotFoundError(f"{problem}. Close ids: {', '.join(close)}" if close else problem)


def root_of(root: str | os.PathLike[str] | None) -> Path:
    """`root`, or the folder in which Minari looks."""
    if root is None:
        root = os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")
    if not isinstance(root, str | os.PathLike):
        raise TypeError(f"root: expected the path of a folder, found {root!r:.80}")
    return Path(root).expanduser().absolute()


class Folder:
    """The right to write one dataset, from construction until `close`."""

    def __init__(self, dataset_id: str, path: Path) -> None:
        self.dataset_id, self.path = dataset_id, path
        self.data = self.path / "data"
        self._lock = self._acquire()

    def _acquire(self) -> int:
        while True:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with contextlib.suppress(FileNotFoundError):  # its last holder may have just removed it
                    if os.path.samestat(os.fstat(lock), os.stat(self.path / _LOCK)):
                        return lock
            except OSError as error:
                os.close(lock)
                if isinstance(error, BlockingIOError):
                    raise RuntimeError(
                        f"dataset {self.dataset_id!r} has another writer at work in {self.path}; "
                        "wait for it, or choose another id"
                    ) from None
                raise
            os.close(lock)

    def close(self) -> None:
        try:
            (self.path / _LOCK).unlink(missing_ok=True)
            with handlers.suppress(OSError):
                self.path.rmdir()  # only if nothing was stored
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # for the processes that were forked meanwhile, too
            os.close(self._lock)

    def stored(self) -> dict[str, Any] | None:
        """The metadata of the dataset that is here already."""
        if not self.data.exists():
            return None
        try:
            return dict(json.loads((self.data / METADATA).read_bytes()))
        except (FileNotFoundError, TypeError, ValueError) as error:
            raise FileExistsError(
                f"{self.data} exists without a readable {METADATA} ({error}); remove it, or choose another id"
            ) from None

    def require_absent(self, hint: str = "") -> None:
        if self.data.exists():
            raise FileExistsError(
                f"dataset {self.dataset_id!r} exists already; {hint}choose another id, or delete {self.path}"
            )

    def create(self, metadata: dict[str, Any]) -> None:
        """Make an empty dataset appear in one step."""
        staging = self.path / _STAGING
        shutil.rmtree(staging, ignore_errors=True)
        try:
            for namespace in self.path.parents[: self.dataset_id.count("/")]:
                if not (namespace / "namespace_metadata.json").exists():
                    _write_json(staging.with_suffix(_NEXT), {}).replace(namespace / "namespace_metadata.json")
            staging.mkdir()
            hdf5.File(staging / INDEX, new=True).close()
            hdf5.sync(staging / INDEX)
            _write_json(staging / METADATA, metadata)
            staging.rename(self.data)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            staging.with_suffix(_NEXT).unlink(missing_ok=True)
        hdf5.sync(self.path)

    def remove(self) -> None:
        shutil.rmtree(self.data.rename(self.path / _STAGING))

    def shard(self, first: int) -> Path:
        return self.data / f"episodes-{first:09d}.hdf5"

    def tidy(self) -> None:
        """Remove what no commit has taken in."""
        committed = (self.stored() or {})["total_episodes"]
        (self.data / _NEXT).unlink(missing_ok=True)
        for shard in self.data.glob(f"episodes-{'[0-9]' * 9}.hdf5"):
            if int(shard.stem.partition("-")[2]) >= committed:
                shard.unlink()

    def commit(self, place: hdf5.ShardPlace | None, episodes: range, metadata: dict[str, Any]) -> None:
        """Add `episodes`, which lie at `place`, and make `metadata` the dataset's."""
        following = self.data / _NEXT
        if place is not None:
            hdf5.sync(place.shard)
        shutil.copyfile(self.data / INDEX, following)
        hdf5.link(following, place, episodes)
        hdf5.sync(following)
        following.replace(self.data / INDEX)
        hdf5.sync(self.data)
        _write_json(following, metadata).replace(self.data / METADATA)
        hdf5.sync(self.data)


def _write_json(path: Path, value: Any) -> Path:
    path.write_text(json.dumps(value), encoding="ascii")
    hdf5.sync(path)
    return path
