"""`from_histories`: what `collect(store=True)` returned, as a dataset."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mprunner import tree
from mprunner.datasets import description
from mprunner.datasets.comparing import as_array, differing_rows
from mprunner.datasets.folder import Folder, locate
from mprunner.datasets.reading import Dataset, load
from mprunner.datasets.writer import Writer
from mprunner.envs.spaces import Codec
from mprunner.results import Episode, History, rows_of
from mprunner.runner import EpisodeRunner


def from_histories(
    runner: Any,
    histories: History | Iterable[History],
    dataset_id: str,
    *,
    root: str | os.PathLike[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
    compression: str | None = None,
) -> Dataset:
    """Write histories as a new Minari dataset, and open it. The keywords are those of `record`.

    `runner` is the runner or the env that they came from. A merged history is divided into its
    episodes again. An episode that has not ended is stored as truncated. Histories have no seeds.
    """
    locate(dataset_id, root)
    origin = description.Origin.of(runner)
    if not isinstance(histories, Iterable):
        raise TypeError(f"histories: expected what collect(store=True) returns, found {histories!r:.80}")
    fresh = description.describe(dataset_id, origin, metadata, compression)
    codecs = Codec(origin.observation_space, "obs"), Codec(origin.action_space, "action")
    with contextlib.closing(Folder(dataset_id, root)) as folder:
        folder.require_absent()
        with Writer(folder, fresh, compression) as writer:
            for given in [histories] if isinstance(histories, History) else histories:
                history = EpisodeRunner.merge_histories(origin.observation_space, origin.action_space, given)
                for episode in _episodes(history, *codecs):
                    writer.add(episode)
            if not writer.episodes:
                raise ValueError("histories: expected at least one step, found none")
    return load(dataset_id, root)


def _episodes(history: History, observations: Codec, actions: Codec) -> Iterator[Episode]:
    count = len(history.reward)
    if not count:
        return
    obs, next_obs = (_columns(observations, field, count) for field in (history.obs, history.next_obs))
    action = _columns(actions, history.action, count)
    ends = (history.done[:-1, 0] != 0) | history.first[1:, 0]
    for before, after in zip(obs, next_obs, strict=True):  # where one env's rows give way to another's
        ends |= differing_rows(before[1:], after[:-1])
    for start, stop in itertools.pairwise([0, *np.flatnonzero(ends) + 1, count]):
        rows = rows_of(history, start, stop)
        seen = [np.concatenate([a[start:stop], b[stop - 1 : stop]]) for a, b in zip(obs, next_obs, strict=True)]
        truncated = rows.truncated[:, 0].copy()
        truncated[-1] |= not rows.terminated[-1, 0]
        taken = actions.join([column[start:stop] for column in action])
        reward, terminated = rows.reward[:, 0], rows.terminated[:, 0]
        more = tree.apply(np.asarray, {"extras": rows.extras, "inputs": rows.inputs}) | {"info": rows.info}
        yield Episode(observations.join(seen), taken, reward, terminated, truncated, None, None, reward.sum(), **more)


def _columns(codec: Codec, field: Any, count: int) -> list[np.ndarray]:
    """A field's leaves, checked against their spaces, without the extra axis of Discrete actions."""
    columns = []
    for leaf, column in zip(codec.leaves, map(as_array, codec.split(field)), strict=True):
        column = column[:, 0] if leaf.discrete and column.shape == (count, 1) else column
        columns.append(column if leaf.dtype == object else leaf.fit(column, count))
    return columns
