"""What a runner's tapes hold that the parent does not have yet, as pieces for the outbox."""

from __future__ import annotations

import numpy as np

from mprunner.envs.tape import FIRST, Tape
from mprunner.shm import Columns, Key
from mprunner.stepping.outbox import Pieces
from mprunner.stepping.schema import Schema

_Span = tuple[Tape, tuple[slice, int]]


def whole(columns: Columns) -> Pieces:
    return {key: [column] for key, column in columns.items()}


def of_rollout(schema: Schema, tape: Tape, shared: bool) -> Pieces:
    """The columns `[steps, width, ...]` that were not written straight into shared memory."""
    left = tape.optional if shared else tape.optional | tape.columns
    if not schema.fixed:
        packed = schema.pack(tape.obs, tape.action, tape.next_obs)
        left = left | {key: column for key, column in packed.items() if key not in tape.columns}
    return whole(left)


def instead_of_next_obs(tape: Tape, latest: list[np.ndarray]) -> dict[str, Pieces]:
    """The last observation of each episode that ended, and each env's observation after the tape."""
    finals = zip((column[:0] for column in latest), *(final for _, _, final in tape.finals), strict=True)
    return {
        "final": {("obs", at): [np.concatenate(same)] for at, same in enumerate(finals)},
        "last": {("obs", at): [column.copy()] for at, column in enumerate(latest)},
    }


def of_env(schema: Schema, tapes: list[Tape], at: int, steps: int, latest: list[np.ndarray] | None = None) -> Pieces:
    """Env `at`'s first `steps` rows. With `latest` they are an episode, whose `obs` ends with that."""
    spans: list[_Span] = []
    for tape in tapes:
        if steps > 0:
            spans.append((tape, (slice(min(steps, tape.filled)), at)))
        steps -= tape.filled
    known = {key: column for tape, _ in spans for key, column in (tape.columns | tape.optional).items()}
    pieces = {key: [_rows(span, key, like) for span in spans] for key, like in known.items()}
    if latest is not None:
        del pieces[FIRST]
        for leaf, column in enumerate(latest):
            pieces.setdefault(("obs", leaf), []).append(column[at : at + 1].copy())
    if not schema.fixed:
        _pack_variable(
            schema, pieces, spans, ("obs", "action") if latest is not None else ("obs", "action", "next_obs")
        )
    return pieces


def _rows(span: _Span, key: Key, like: np.ndarray) -> np.ndarray:
    tape, index = span
    column = tape.optional.get(key, tape.columns.get(key))
    if column is None:  # an info that this chunk never saw
        return np.full((index[0].stop, *like.shape[2:]), None if like.dtype == object else 0, like.dtype)
    return column[index]


def _pack_variable(schema: Schema, pieces: Pieces, spans: list[_Span], names: tuple[str, ...]) -> None:
    for name in names:
        for at, leaf in enumerate((schema.actions if name == "action" else schema.observations).leaves):
            if leaf.dtype == object:
                items = [getattr(tape, name)[at][index] for tape, index in spans] + pieces.pop((name, at), [])
                pieces |= whole(leaf.pack((name, at), np.concatenate(items)))
