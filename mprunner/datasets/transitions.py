"""The steps of many episodes, end to end in memory."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from mprunner import tree
from mprunner.datasets.columns import Batched, blank_rows, end_to_end, put, require_memory, take
from mprunner.datasets.optional import OptionalColumns
from mprunner.formats import old_names
from mprunner.results import Episode

if not TYPE_CHECKING:
    __getattr__ = functools.partial(old_names.moved_class, __name__)

_D4RL = {"action": "actions", "reward": "rewards", "terminated": "terminals", "truncated": "timeouts"}


class Transitions(Batched):
    """A map-style dataset for a torch `DataLoader`, with an item for each step. `Dataset.transitions` makes it.

    An item is a dict of "obs", "action", "reward", "next_obs", "terminated" and "truncated". The reward is float64, and
    the two flags are bool. An array of B indices or a slice gives a whole batch of `[B, ...]` at once.

    An item also has the dicts "extras" and "inputs" if the policy had any. An entry that some episodes lack has a mask
    `_NAME` beside it, and a float is NaN where that mask is False.
    """

    def __init__(self, episodes: Iterable[Episode], count: int, steps: int) -> None:
        self._obs_rows, self._optional = np.empty(steps, np.int64), OptionalColumns(steps)
        for k, (episode, rows) in enumerate(end_to_end(episodes, steps)):
            fields = {name: getattr(episode, name) for name in _D4RL}
            if k == 0:
                self._obs, self._fields = blank_rows(episode.obs, steps + count), blank_rows(fields, steps)
            self._obs = put(self._obs, episode.obs, slice(rows.start + k, rows.stop + k + 1))
            self._fields = put(self._fields, fields, rows)
            self._optional.put({"infos": episode.info, "extras": episode.extras, "inputs": episode.inputs}, rows)
            self._obs_rows[rows] = np.arange(rows.start + k, rows.stop + k)
        self._optional.mark_absent(self._optional.partial())
        self._extras = self._optional.of_policy()

    def __len__(self) -> int:
        return len(self._obs_rows)

    def __getitem__(self, index: Any) -> dict[str, Any]:
        rows = self._obs_rows[index]
        item = {"obs": take(self._obs, rows), "next_obs": take(self._obs, rows + 1)}
        item |= take(self._fields | self._extras, index)
        is_copied = isinstance(index, np.ndarray | list) and rows.ndim > 0
        return item if is_copied else tree.apply(copy.copy, item)

    def __repr__(self) -> str:
        return f"Transitions({len(self)} steps)"


def as_d4rl(transitions: Transitions) -> dict[str, Any]:
    """Return flat arrays under D4RL's names."""
    obs, rows = transitions._obs, transitions._obs_rows
    require_memory(2 * sum(leaf.nbytes for leaf in tree.leaves(obs)))
    return {
        "observations": take(obs, rows),
        "next_observations": take(obs, rows + 1),
        **{name: transitions._fields[field] for field, name in _D4RL.items()},
        **{"/".join(path): column for path, column in transitions._optional.columns.items()},
    }
