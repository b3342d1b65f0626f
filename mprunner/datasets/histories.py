"""`from_histories`, which stores what `collect(store=True)` returned as a dataset."""

from __future__ import annotations

import collections
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mprunner import arguments, tree
from mprunner.choices import Compression
from mprunner.datasets import copies, description
from mprunner.datasets.columns import differing_rows, rows_as_array
from mprunner.datasets.compression import AUTO
from mprunner.datasets.dataset import Dataset
from mprunner.datasets.locations import Target, id_of, locate
from mprunner.datasets.metadata import new_metadata
from mprunner.results import Episode, History, rows_of
from mprunner.runner import EpisodeRunner
from mprunner.spaces.codec import Codec

_MOST_WAITING = 256  # episodes that have ended, behind one that began earlier and has not


def from_histories(
    runner: Any,
    histories: History | Iterable[History],
    dataset_id: Target,
    *,
    root: str | os.PathLike[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
    compression: Compression | None = AUTO,
    join: bool = False,
) -> Dataset:
    """Write histories as a new Minari dataset, and open it. The other keywords are those of `record`.

    `runner` is the runner or the env that they came from. A merged history is divided into its
    episodes again. An episode that has not ended is stored as truncated. Histories have no seeds.

    With `join`, a history that goes on from the last observation of an earlier one becomes part of the same episode.
    Give them call by call, and within each call env by env.
    """
    path, dataset_id = locate(dataset_id, root), id_of(dataset_id, root)
    described = description.EnvDescription.of(runner, "runner")
    if not isinstance(histories, Iterable):
        raise TypeError(f"histories: expected what collect(store=True) returns, found {histories!r:.80}")
    fresh, cutter = new_metadata(dataset_id, described, metadata), _Cutter(described)
    given = [histories] if isinstance(histories, History) else histories
    pieces = (piece for history in given for piece in cutter.pieces(history))
    whole = _joined(pieces, cutter) if join else _warning_of_pieces(pieces, cutter)
    if_none = "histories: expected at least one step, found none"
    return copies.write(described, map(cutter.episode, whole), None, fresh, path, compression, if_none)


class _Cutter:
    """Cuts histories into pieces of single episodes, and turns pieces into `Episode`s."""

    def __init__(self, described: description.EnvDescription) -> None:
        self._spaces = described.observation_space, described.action_space
        self._observations, self._actions = Codec(self._spaces[0], "obs"), Codec(self._spaces[1], "action")

    def merged(self, *histories: Any) -> History:
        return EpisodeRunner.merge_histories(*self._spaces, *histories)

    def pieces(self, given: Any) -> Iterator[History]:
        """Yield the parts of a history that each hold consecutive steps of one episode."""
        history = self.merged(given)
        if not (count := len(history.reward)):
            return
        obs, next_obs = (_columns(self._observations, field, count) for field in (history.obs, history.next_obs))
        ends = (history.done[:-1, 0] != 0) | history.first[1:, 0]
        for before, after in zip(obs, next_obs, strict=True):  # where one env's rows give way to another's
            ends |= differing_rows(before[1:], after[:-1])
        for start, stop in itertools.pairwise([0, *np.flatnonzero(ends) + 1, count]):
            yield rows_of(history, start, stop)

    def opening(self, piece: History) -> bytes | None:
        """Return a digest of the observation that a piece goes on from, or None if it begins an episode."""
        return None if piece.first[0, 0] else self._digest(piece.obs, slice(1))

    def ending(self, piece: History) -> bytes | None:
        """Return a digest of the observation at which a piece stops, or None if it ends an episode."""
        return None if piece.done[-1, 0] else self._digest(piece.next_obs, slice(-1, None))

    def _digest(self, field: Any, row: slice) -> bytes:
        columns = _columns(self._observations, tree.apply(lambda rows: rows[row], field), 1)
        parts = [column.tolist() if column.dtype == object else column.tobytes().hex() for column in columns]
        return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()

    def episode(self, rows: History) -> Episode:
        """Return consecutive steps as an episode, which is truncated if it has not ended."""
        count = len(rows.reward)
        obs, next_obs = (_columns(self._observations, field, count) for field in (rows.obs, rows.next_obs))
        seen = self._observations.join([np.concatenate([a, b[-1:]]) for a, b in zip(obs, next_obs, strict=True)])
        taken = self._actions.join(_columns(self._actions, rows.action, count))
        reward, terminated, truncated = rows.reward[:, 0], rows.terminated[:, 0], rows.truncated[:, 0].copy()
        truncated[-1] |= not terminated[-1]
        more = {"extras": rows.extras, "inputs": rows.inputs, "info": rows.info}
        more["reset_info"] = rows_of(rows, 0, 1).reset_info if rows.first[0, 0] else {}
        return Episode(seen, taken, reward, terminated, truncated, None, None, reward.sum(), **more)


def _warning_of_pieces(pieces: Iterator[History], cutter: _Cutter) -> Iterator[History]:
    """Yield `pieces`, and warn once if one goes on where another has stopped."""
    endings = set()
    for piece in pieces:
        if (opening := cutter.opening(piece)) is not None and opening in endings:
            arguments.warn(
                "from_histories: some histories go on where others have stopped, and each is stored as an episode of "
                "its own. Pass join=True to store whole episodes"
            )
            yield from itertools.chain([piece], pieces)
            return
        endings.add(cutter.ending(piece))
        yield piece


@dataclass(eq=False)
class _Growing:
    """An episode whose pieces are being joined."""

    pieces: list[History]
    has_ended: bool = False


def _joined(pieces: Iterator[History], cutter: _Cutter) -> Iterator[History]:
    """Join pieces into episodes, and yield those in the order of their beginnings.

    Of several that have stopped at the same observation, the first goes on.
    """
    begun: list[_Growing] = []
    stopped_at: dict[bytes | None, collections.deque[_Growing]] = {}
    for piece in pieces:
        if waiting := stopped_at.get(opening := cutter.opening(piece)):
            episode = waiting.popleft()
            if not waiting:
                del stopped_at[opening]
        else:
            begun.append(episode := _Growing([]))
        episode.pieces.append(piece.copy())
        if (ending := cutter.ending(piece)) is not None:
            stopped_at.setdefault(ending, collections.deque()).append(episode)
            continue
        episode.has_ended = True
        ready = [one for one in begun if one.has_ended]
        if len(ready) <= _MOST_WAITING:
            ready = list(itertools.takewhile(lambda one: one.has_ended, begun))
        for one in ready:
            begun.remove(one)
            yield cutter.merged(*one.pieces)
    yield from (cutter.merged(*one.pieces) for one in begun)


def _columns(codec: Codec, field: Any, count: int) -> list[np.ndarray]:
    """Return a field's leaves, checked against their spaces, without the extra axis of Discrete actions."""
    columns = []
    for leaf, column in zip(codec.leaves, map(rows_as_array, codec.split(field)), strict=True):
        column = column[:, 0] if leaf.discrete and column.shape == (count, 1) else column
        columns.append(column if leaf.dtype == object else leaf.fit(column, count))
    return columns
