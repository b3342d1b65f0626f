"""What of a buffer goes into its file, and how it comes back. `files` has the container."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mprunner import tree
from mprunner.replay import files
from mprunner.replay.links import Links, Span
from mprunner.replay.spare import SpareFrames
from mprunner.replay.store import Store

_SINCE_VERSION_2 = ("truncated", "first", "back")


def contents(store: Store) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Entries for the header, and arrays. The caller has the writers' turn."""
    links, arrays = store.links, _arrays(store)
    header = {
        "span": links.span,
        "spare": (links.spare.size, links.spare.oldest, links.spare.end),
        "key": store.key,
        "extra_columns": _described(store.extras.columns),
    }
    if store.priorities is not None:
        with store.lock:
            arrays["priorities"], header["highest"] = store.priorities.leaves(), store.priorities.highest
    return header, arrays


def restore(store: Store, reader: files.Reader) -> None:
    """Into a new store with the file's settings."""
    header, links = reader.header, store.links
    links.span, links.spare = Span(*header["span"]), SpareFrames(links.rows.frames, header["spare"][0])
    links.spare.oldest, links.spare.end = header["spare"][1:]
    if reader.version > 1:
        store.key, store.extras.columns = header["key"], _built(header["extra_columns"], store.rows.size)
    for name, array in _arrays(store).items():
        if reader.version > 1 or name not in _SINCE_VERSION_2:
            reader.read_into(name, array)
    if reader.version == 1:
        _complete_version_1(links)
    if store.priorities is not None:
        reader.read_into("priorities", leaves := np.zeros(links.capacity))
        store.priorities.restore(leaves, header["highest"])


def _arrays(store: Store) -> dict[str, np.ndarray]:
    """Views of all that has been written, by its name in a file."""
    rows, links = store.rows, store.links
    columns = {"reward": rows.reward, "terminated": rows.terminated, "truncated": rows.truncated, "first": rows.first}
    columns |= {"sources": links.sources, "after": links.after, "back": links.back, "hole": links.hole}
    columns |= {f"frame.{at}": column for at, column in enumerate(rows.frames)}
    columns |= {f"action.{at}": column for at, column in enumerate(rows.actions)}
    columns |= {f"extra.{at}": column for at, column in enumerate(tree.leaves(store.extras.columns))}
    spare = {f"spare.{at}": column for at, column in enumerate(links.spare.frames)}
    return {name: column[: links.span.head] for name, column in columns.items()} | spare


def _complete_version_1(links: Links) -> None:
    """It links only the steps of one episode. A row that follows none and has brought its own `obs` counts as first."""
    size = links.rows.size
    slots = np.arange(links.span.tail, links.span.head) % size
    leading = slots[links.after[slots] >= 0]
    links.back[links.after[leading]] = (links.after[leading] - leading) % size
    links.rows.first[slots] = (links.back[slots] == 0) & (links.sources[slots, -1] < 0)


def _described(node: Any) -> dict[str, Any]:
    if isinstance(node, Mapping):
        if not all(isinstance(key, str | int) for key in node):
            raise TypeError(f"save: expected strings or integers as the keys of extras, found {list(node)}")
        return {"keys": list(node), "parts": [_described(part) for part in node.values()]}
    if isinstance(node, tuple):
        return {"parts": [_described(part) for part in node]}
    return {"shape": node.shape[1:], "dtype": node.dtype.str}


def _built(described: Mapping[str, Any], size: int) -> Any:
    if "parts" not in described:
        if np.dtype(described["dtype"]).kind not in "biufc":
            raise ValueError(f"it has an extra of type {described['dtype']}")
        return np.zeros((size, *described["shape"]), described["dtype"])
    parts = [_built(part, size) for part in described["parts"]]
    return dict(zip(described["keys"], parts, strict=True)) if "keys" in described else tuple(parts)
