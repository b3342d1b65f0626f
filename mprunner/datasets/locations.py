"""Finds a dataset's folder from its id, and its id from its folder."""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import re
from pathlib import Path
from typing import Any, TypeAlias

from mprunner import interrupts

METADATA = "metadata.json"
_DEEPEST = 5  # folders in which datasets are looked for
_ID = re.compile(r"(?:([-\w]+(?:/[-\w]+)*)/)?[-\w]+-v\d+")

Target: TypeAlias = str | os.PathLike[str]
"""An id, or a path object of the dataset's folder."""


def id_or_path(text: str, root: str | None) -> Target:
    """Read text from the command line as an id or a folder.

    An id comes first, unless only the folder of that name is a dataset.
    """
    if _ID.fullmatch(text):
        is_folder = not (root_of(root) / text).exists() and Path(text, "data", METADATA).exists()
    else:
        is_folder = text.startswith(("/", "./", "../", "~")) or os.path.isdir(text)
    return Path(text) if is_folder else text


def path_and_id(target: Target, root: str | os.PathLike[str] | None) -> tuple[Path, str]:
    """Return a dataset's folder and id.

    A folder has the id that is stored there, or else its path within `root` or its name.
    """
    path, top = locate(target, root), root_of(root)
    if isinstance(target, str):
        return path, target
    with interrupts.held(but_ctrl_c=True), contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return path, str(metadata_in(path)["dataset_id"])
    dataset_id = path.relative_to(top).as_posix() if path.is_relative_to(top) else path.name
    locate(dataset_id, root)  # which refuses a name that is no id
    return path, dataset_id


def metadata_in(path: Path) -> dict[str, Any]:
    """Read the metadata of the dataset in the folder `path`. A damaged file raises `ValueError` or `TypeError`."""
    return dict(json.loads((path / "data" / METADATA).read_bytes()))


def names_in(top: Path) -> list[str]:
    """Return the paths of the datasets in `top`, relative to it."""
    found = []
    for holder, folders, _ in os.walk(top, followlinks=True):
        if os.path.exists(os.path.join(holder, "data", METADATA)):
            found.append(Path(holder).relative_to(top).as_posix())
            folders.remove("data")
        if len(Path(holder).relative_to(top).parts) >= _DEEPEST:
            folders.clear()
    return sorted(found)


def locate(dataset_id: Target, root: str | os.PathLike[str] | None) -> Path:
    """Return the folder of a dataset, which need not exist."""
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
    """Return the folder of a dataset that exists. Text is tried in `root` first, and a path as it is."""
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
    """Return `root` as a path, or without one the folder in which Minari looks."""
    if root is None:
        root = os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")
    if not isinstance(root, str | os.PathLike):
        raise TypeError(f"root: expected the path of a folder, found {root!r:.80}")
    return Path(root).expanduser().absolute()
