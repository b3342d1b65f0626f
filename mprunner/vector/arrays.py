"""The shared arrays that every step of a vector env reuses. Each has a row for every env."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

import numpy as np

from mprunner.core.schema import DONE, REWARD, TERMINATED, TRUNCATED, Schema
from mprunner.infos.rows import specs_for
from mprunner.jobs.step import ACTION, FINAL_OBS
from mprunner.shm import Catalog, Columns, Layout, Lease, Ring
from mprunner.shm.layout import Specs
from mprunner.spaces.casting import as_array
from mprunner.spaces.codec import Leaf, VariableLeaf


class StepArrays:
    """One set of shared arrays for each combination of dtypes in which the caller gives actions.

    Actions keep the caller's dtype, as they do in Gymnasium and Stable-Baselines3, because an env that is given
    float64 computes other bits than with float32.
    """

    def __init__(self, catalog: Catalog, schema: Schema, obs_layout: Layout, count: int, with_finals: bool) -> None:
        self.ring = Ring(catalog)
        self._actions = schema.actions
        self._obs_layout = obs_layout
        self._count = count
        self._final_obs = schema.observations.plain if with_finals else None
        self._by_dtypes: dict[tuple[Any, ...], Lease] = {}
        self._obs: Lease | None = None

    def write(self, batch: Any, envs: Any, count: int) -> tuple[Lease, Columns]:
        """Put the `count` actions of `batch` into the rows `envs`.

        Returns the arrays, and the variable-size actions, for which they have no room. Raises
        `SpaceMismatch` unless `batch` fits the space, and `TypeError` if it is no batch at all.
        """
        codec = self._actions
        if not isinstance(batch, Sized) or getattr(batch, "ndim", 1) == 0:
            raise TypeError(f"action: expected one for each of {count} envs, found {batch!r:.80}")
        columns = [_column(leaf, part, count) for leaf, part in zip(codec.leaves, codec.split(batch), strict=True)]
        dtypes = tuple([column.dtype for column in columns])
        lease, items = self._by_dtypes.get(dtypes) or self._add(dtypes), {}
        arrays = lease.columns
        for at, column in enumerate(columns):
            if (*ACTION, at) in arrays:
                arrays[*ACTION, at][envs] = column
            else:
                items[*ACTION, at] = column
        return lease, items

    def unchecked_actions(self, arrays: Lease) -> np.ndarray | None:
        """Return the column of actions in `arrays`, if any array of its dtype and shape fits the space."""
        plain = self._actions.plain
        if plain is None or arrays.columns[*ACTION, 0].dtype.kind != plain.dtype.kind:
            return None
        return arrays.columns[*ACTION, 0]

    def _add(self, dtypes: tuple[Any, ...]) -> Lease:
        rows = (self._count,)
        specs: Specs = {REWARD: (rows, np.float64)} | dict.fromkeys((TERMINATED, TRUNCATED, DONE), (rows, bool))
        specs |= {key: (shape, dtypes[key[1]]) for key, (shape, _) in self._actions.specs(ACTION, rows).items()}
        specs |= specs_for(self._count)
        if self._final_obs is not None:
            specs[FINAL_OBS] = (rows + self._final_obs.shape, self._final_obs.dtype)
        lease = self._by_dtypes[dtypes] = self.ring.lease(Layout(specs))
        return lease

    def room_for_obs(self) -> Lease:
        """Return the lease for observations that are copied on their way to the caller."""
        self._obs = self._obs or self.ring.lease(self._obs_layout)
        return self._obs

    def release(self) -> None:
        self._by_dtypes, self._obs = {}, None
        self.ring.close()


def _column(leaf: Leaf, batch: Any, count: int) -> np.ndarray:
    if type(batch) is np.ndarray and batch.dtype.kind == leaf.dtype.kind != "O" and batch.shape == (count, *leaf.shape):
        return batch
    fitted = leaf.fit(batch, count)
    return fitted if isinstance(leaf, VariableLeaf) else as_array(batch)
