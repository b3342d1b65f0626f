"""`from_histories`, which stores what `collect(store=True)` returned as a dataset."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mprunner import arguments, tree
from mprunner.choices import Compression
from mprunner.datasets import copies, description
from mprunner.datasets.columns import differing_rows, rows_as_array
from mprunner.datasets.compression import AUTO
from mprunner.datasets.dataset import Dataset
from mprunner.datasets.locations import Target, path_and_id
from mprunner.datasets.metadata import new_metadata
from mprunner.results import Episode, History, rows_of, stamps_of
from mprunner.results.stamps import Stamp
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
    """Write the histories from `collect(store=True)` as a new Minari dataset.

    A merged history is divided into its episodes again, and an episode that took several calls is stored as one
    episode. An episode that has not ended is stored as truncated. Histories have no seeds, so the episodes cannot be
    replayed.

    Args:
        runner: The runner or the env that the histories came from.
        histories: A `History` or an iterable of histories, with each env's histories in the order of its calls.
        dataset_id: The new dataset's id, or its folder as a `Path`.
        root: As for `record`.
        metadata: As for `record`.
        compression: As for `record`.
        join: Applies to histories that do not say where they come from, such as plain tuples. If True, a history that
            goes on from the last observation of an earlier history becomes part of that episode. Give such histories
            call by call, and within a call env by env.

    Returns:
        The opened `Dataset`.

    Raises:
        FileExistsError: The dataset exists.
        TypeError: The env has several agents.
        ValueError: The histories have no step.
    """
    path, dataset_id = path_and_id(dataset_id, root)
    described = description.EnvDescription.of(runner, "runner")
    if described.agents is not None:
        raise TypeError("from_histories: expected envs with one agent, found a multi-agent env; use record")
    if not isinstance(histories, Iterable):
        raise TypeError(f"histories: expected what collect(store=True) returns, found {histories!r:.80}")
    fresh, cutter = new_metadata(dataset_id, described, metadata), _Cutter(described)
    given = [histories] if isinstance(histories, History) else histories
    pieces = (piece for history in given for piece in cutter.pieces(history))
    whole = _joined(pieces if join else _without_guesses(pieces), cutter)
    if_none = "histories: expected at least one step, found none"
    return copies.write(described, map(cutter.episode, whole), None, fresh, path, compression, if_none)


class _Piece(NamedTuple):
    """Consecutive steps of one episode. It goes on from a piece whose `ending` is its `opening`."""

    rows: History
    opening: Hashable  # None if it follows nothing
    ending: Hashable  # None if nothing follows it
    source: tuple[int, int] | None  # its runner and env, if those are known


class _Cutter:
    """Cuts histories into pieces of single episodes, and turns pieces into `Episode`s."""

    def __init__(self, described: description.EnvDescription) -> None:
        self._spaces = described.observation_space, described.action_space
        self._observations, self._actions = Codec(self._spaces[0], "obs"), Codec(self._spaces[1], "action")

    def merged(self, *histories: Any) -> History:
        return EpisodeRunner.merge_histories(*self._spaces, *histories)

    def pieces(self, given: Any) -> Iterator[_Piece]:
        """Yield the parts of a history that each hold consecutive steps of one episode."""
        history = self.merged(given)
        if not (count := len(history.reward)):
            return
        obs, next_obs = (_columns(self._observations, field, count) for field in (history.obs, history.next_obs))
        ends = (history.done[:-1, 0] != 0) | history.first[1:, 0]
        for before, after in zip(obs, next_obs, strict=True):  # where one env's rows give way to another's
            ends |= differing_rows(before[1:], after[:-1])
        for start, stamp in _stretches(stamps_of(history)):
            cuts = np.flatnonzero(ends[start : start + stamp.steps - 1]) + 1
            for first, stop in itertools.pairwise([0, *cuts, stamp.steps]):
                inner = stamp._replace(
                    start=None if first else stamp.start, end=stamp.end if stop == stamp.steps else None
                )
                yield self._piece(rows_of(history, start + first, start + stop), inner, stamp.start is not None)

    def _piece(self, rows: History, stamp: Stamp, is_known: bool) -> _Piece:
        """Name the two ends of some rows, by the runner's positions and the observations there."""
        opening = None if rows.first[0, 0] else (stamp.start, stamp.env, self._digest(rows.obs, slice(1)))
        ending = None if rows.done[-1, 0] else (stamp.end, stamp.env, self._digest(rows.next_obs, slice(-1, None)))
        if not is_known:
            return _Piece(rows, opening, ending, None)
        return _Piece(rows, stamp.start and opening, stamp.end and ending, (stamp.runner, stamp.env))

    def _digest(self, field: Any, row: slice) -> bytes:
        columns = _columns(self._observations, tree.apply(lambda rows: rows[row], field), 1)
        parts = [column.tolist() if column.dtype == object else column.tobytes().hex() for column in columns]
        return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()

    def episode(self, rows: History) -> Episode:
        """Return consecutive steps as an episode, which is truncated if it has not ended."""
        codec, count = self._observations, len(rows.reward)
        obs, next_obs = (codec.join(_columns(codec, field, count)) for field in (rows.obs, rows.next_obs))
        action = self._actions.join(_columns(self._actions, rows.action, count))
        more = {"extras": rows.extras, "inputs": rows.inputs, "info": rows.info}
        more["reset_info"] = rows_of(rows, 0, 1).reset_info if rows.first[0, 0] else {}
        return copies.episode_of(
            obs, next_obs, action, rows.reward, rows.terminated[:, 0], rows.truncated[:, 0], **more
        )


def _stretches(stamps: list[Stamp]) -> Iterator[tuple[int, Stamp]]:
    """Yield each stamp after the number of its first row. Neighbours of unknown origin count as one."""
    start = 0
    for is_unknown, some in itertools.groupby(stamps, lambda stamp: stamp.start is None):
        for stamp in [Stamp.unknown(sum(one.steps for one in some))] if is_unknown else some:
            if stamp.steps:
                yield start, stamp
            start += stamp.steps


def _without_guesses(pieces: Iterator[_Piece]) -> Iterator[_Piece]:
    """Keep pieces of unknown origin apart, and warn once if one seems to go on where another has stopped."""
    endings, has_warned = set(), False
    for piece in pieces:
        if piece.source is None:
            if piece.opening is not None and piece.opening in endings and not has_warned:
                arguments.warn(
                    "from_histories: some histories go on where others have stopped, and each is stored as an episode "
                    "of its own. Pass join=True to store whole episodes"
                )
                has_warned = True
            endings.add(piece.ending)
        yield piece if piece.source is not None else piece._replace(opening=None, ending=None)


@dataclass(eq=False)
class _Growing:
    """An episode whose pieces are being joined."""

    pieces: list[History]
    ending: Hashable = None  # of its last piece


def _joined(pieces: Iterator[_Piece], cutter: _Cutter) -> Iterator[History]:
    """Join pieces into episodes, and yield those in the order of their beginnings.

    Of several that have stopped alike, the first goes on. An env's episode is over once that env shows another.
    """
    begun: list[_Growing] = []
    stopped_at: dict[Hashable, list[_Growing]] = {}
    latest: dict[tuple[int, int], _Growing] = {}  # by source

    def stop_waiting(episode: _Growing) -> None:
        if episode.ending is not None:
            stopped_at[episode.ending].remove(episode)
            if not stopped_at[episode.ending]:
                del stopped_at[episode.ending]
            episode.ending = None

    for piece in pieces:
        if piece.opening in stopped_at:
            stop_waiting(episode := stopped_at[piece.opening][0])
        else:
            begun.append(episode := _Growing([]))
        if piece.source is not None:
            stop_waiting(latest.get(piece.source, episode))
            latest[piece.source] = episode
        episode.pieces.append(piece.rows.copy())
        if piece.ending is not None:
            episode.ending = piece.ending
            stopped_at.setdefault(piece.ending, []).append(episode)
        if len(begun) > _MOST_WAITING or begun[0].ending is None:
            for one in _take_ready(begun):
                yield cutter.merged(*one.pieces)
    yield from (cutter.merged(*one.pieces) for one in begun)


def _take_ready(begun: list[_Growing]) -> list[_Growing]:
    """Remove and return the episodes that are over and whose turn has come."""
    ready = [one for one in begun if one.ending is None]
    if len(ready) <= _MOST_WAITING:
        ready = list(itertools.takewhile(lambda one: one.ending is None, begun))
    for one in ready:
        begun.remove(one)
    return ready


def _columns(codec: Codec, field: Any, count: int) -> list[np.ndarray]:
    """Return a field's leaves, checked against their spaces, without the extra axis of Discrete actions."""
    columns = []
    for leaf, column in zip(codec.leaves, map(rows_as_array, codec.split(field)), strict=True):
        column = column[:, 0] if leaf.discrete and column.shape == (count, 1) else column
        columns.append(column if leaf.dtype == object else leaf.fit(column, count))
    return columns
