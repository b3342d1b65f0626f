"""The steps of many episodes, end to end in memory."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mprunner import tree
from mprunner.results import Episode
from mprunner.shm.system import available_memory

_D4RL = {"action": "actions", "reward": "rewards", "terminated": "terminals", "truncated": "timeouts"}


class Transitions:
    """A map-style dataset for a torch `DataLoader`, which holds each observation once.

    An item is a dict of "obs", "action", "reward", "next_obs", "terminated" and "truncated", with
    "extras" and "inputs" if the policy had any. An array of indices or a slice gives a whole batch at once,
    which is much quicker than collating items.
    """

    def __init__(self, episodes: Iterable[Episode], count: int, steps: int) -> None:
        self._obs_rows = np.empty(steps, np.int64)
        self._optional: dict[tuple[str, ...], np.ndarray] = {}
        start = 0
        for k, episode in enumerate(episodes):
            fields, stop = {name: getattr(episode, name) for name in _D4RL}, start + len(episode)
            if k == 0:
                self._obs, self._fields = _room(episode.obs, steps + count), _room(fields, steps)
            _put(self._obs, episode.obs, slice(start + k, stop + k + 1))
            _put(self._fields, fields, slice(start, stop))
            for path, value in _by_path(
                {"infos": episode.info, "extras": episode.extras, "inputs": episode.inputs}, ()
            ):
                if np.shape(value)[:1] == (len(episode),):
                    self._put_optional(path, np.asarray(value), start)
            self._obs_rows[start:stop] = np.arange(start + k, stop + k)
            start = stop
        if start != steps:
            raise ValueError(f"the dataset is damaged: expected {steps} steps, as its metadata says, found {start}")
        self._extras = tree.from_paths((path, rows) for path, rows in self._optional.items() if path[0] != "infos")

    def _put_optional(self, path: tuple[str, ...], value: np.ndarray, start: int) -> None:
        """Episodes that lack the key get zeros, or None among objects. Shapes that vary become objects."""
        column = self._optional.get(path)
        if column is None:
            column = np.full((len(self), *value.shape[1:]), None if value.dtype == object else 0, value.dtype)
        if column.shape[1:] != value.shape[1:]:
            column, value = (
                a if a.ndim == 1 and a.dtype == object else np.fromiter(a, object) for a in (column, value)
            )
        column = self._optional[path] = column.astype(np.result_type(column, value), copy=False)
        column[start : start + len(value)] = value

    def __len__(self) -> int:
        return len(self._obs_rows)

    def __getitem__(self, index: Any) -> dict[str, Any]:
        rows = self._obs_rows[index]
        item = _take(self._fields | self._extras, index)
        return {"obs": _take(self._obs, rows), "next_obs": _take(self._obs, rows + 1), **item}

    def __repr__(self) -> str:
        return f"Transitions({len(self)} steps)"


def as_d4rl(transitions: Transitions) -> dict[str, Any]:
    """Flat arrays under D4RL's names."""
    obs, rows = transitions._obs, transitions._obs_rows
    _require_memory(2 * sum(leaf.nbytes for leaf in tree.leaves(obs)))
    return {
        "observations": _take(obs, rows),
        "next_observations": _take(obs, rows + 1),
        **{name: transitions._fields[field] for field, name in _D4RL.items()},
        **{"/".join(path): column for path, column in transitions._optional.items()},
    }


def _take(columns: Any, index: Any) -> Any:
    return tree.apply(operator.itemgetter(index), columns)


def _put(columns: Any, values: Any, rows: slice) -> None:
    tree.apply(lambda column, value: operator.setitem(column, rows, value), columns, values)


def _room(like: Any, rows: int) -> Any:
    _require_memory(rows * sum(leaf[:1].nbytes for leaf in tree.leaves(like)))
    return tree.apply(lambda leaf: np.empty((rows, *leaf.shape[1:]), leaf.dtype), like)


def _require_memory(nbytes: int) -> None:
    if nbytes > (available := available_memory()):
        raise MemoryError(
            f"these episodes need {nbytes / 1e9:.1f} GB and {available / 1e9:.1f} GB are available; "
            "pass the indices of fewer, or read them one at a time with episodes()"
        )


def _by_path(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(node, dict | tuple):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _by_path(value, (*path, str(key)))
    else:
        yield path, node
