"""Turns each rollout's consecutive steps into transitions in a replay buffer, each step exactly once."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

import numpy as np

from mprunner.remote.errors import RefusedError
from mprunner.remote.grpc.protocol import Batch, BatchFormat
from mprunner.replay import ReplayBuffer
from mprunner.results import History

MAX_ROLLOUTS = 1 << 16


@dataclass
class _Rollout:
    """How far the steps of one `rollout_id` have been stored."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    session: bytes | None = None  # None for kiox's senders, which have no sequence numbers
    expected: int = 0
    waiting: Batch | None = None  # the last step, if its episode goes on
    waiting_is_first: bool = True


class RolloutTable:
    """Keeps each rollout's position, and adds its new steps to the buffer. Threads may share it."""

    def __init__(self, buffer: ReplayBuffer, format: BatchFormat) -> None:
        self._buffer = buffer
        self._observations = format.observations.codec
        self._actions = format.actions.codec
        self._rollouts: dict[int, _Rollout] = {}
        self._lock = threading.Lock()

    def join(self, rollout_id: int, session: bytes, resumed: bool, number: int) -> None:
        """Admit a sender. A new one takes over `rollout_id` with a new episode, and a `resumed` one carries on."""
        rollout = self._find(rollout_id)
        with rollout.lock:
            if rollout.session != session:
                if resumed and rollout.session is not None:
                    raise _taken(rollout_id)
                rollout.session = session
                rollout.expected = number
                rollout.waiting = None

    def add(self, rollout_id: int, session: bytes, number: int, batch: Batch) -> int:
        """Store those of the steps from `number` on that are new. Returns the number that follows `batch`."""
        rollout, end = self._find(rollout_id), number + len(batch.reward)
        with rollout.lock:
            if rollout.session != session:
                raise _taken(rollout_id)
            if not 0 <= number <= rollout.expected:
                raise RefusedError(f"expected step {rollout.expected} next, found step {number}")
            if end > rollout.expected:
                self._store(rollout_id, rollout, batch.rows(slice(rollout.expected - number, None)))
                rollout.expected = end
        return end

    def add_unnumbered(self, rollout_id: int, batch: Batch) -> None:
        """Store a step from one of kiox's senders, which have no sequence numbers."""
        rollout = self._find(rollout_id)
        with rollout.lock:
            if rollout.session is not None:
                rollout.session, rollout.waiting = None, None
            self._store(rollout_id, rollout, batch)

    def _find(self, rollout_id: int) -> _Rollout:
        if not 0 <= rollout_id < 1 << 31:
            raise RefusedError(f"rollout_id: expected an integer from 0 to 2**31 - 1, found {rollout_id}")
        with self._lock:
            if rollout_id not in self._rollouts:
                if len(self._rollouts) >= MAX_ROLLOUTS:
                    raise RefusedError(f"rollout_id: a server keeps at most {MAX_ROLLOUTS}; use an earlier one again")
                self._rollouts[rollout_id] = _Rollout()
            return self._rollouts[rollout_id]

    def _store(self, rollout_id: int, rollout: _Rollout, batch: Batch) -> None:
        """Add the transitions that `batch` completes, and keep its last step if the episode goes on.

        If the buffer refuses them, nothing changes.
        """
        steps = batch if rollout.waiting is None else rollout.waiting.followed_by(batch)
        ends = steps.terminal | steps.timeout
        first = np.concatenate(([rollout.waiting is None or rollout.waiting_is_first], ends[:-1]))
        complete = steps.terminal | ~steps.timeout  # a truncated step is only the one before's next observation
        complete[-1] = steps.terminal[-1]
        if complete.any():
            self._buffer.add(self._history(steps, complete.nonzero()[0], first), stream=f"rollout {rollout_id}")
        rollout.waiting, rollout.waiting_is_first = None if ends[-1] else steps.rows([-1]), bool(first[-1])

    def _history(self, steps: Batch, rows: np.ndarray, first: np.ndarray) -> History:
        """Return the transitions that begin at these `rows` of `steps`."""
        now, following = steps.rows(rows), np.minimum(rows + 1, len(first) - 1)
        terminated, next_obs = now.terminal, [leaf[following] for leaf in steps.obs]
        for leaf, before in zip(next_obs, now.obs, strict=True):
            leaf[terminated] = 0
            if self._buffer.frame_stack:  # the buffer stores only the newest frame
                leaf[terminated, :-1] = before[terminated, 1:]
        truncated = ~terminated & steps.timeout[following] & ~steps.terminal[following]
        return History(
            self._observations.join(now.obs),
            self._actions.join(
                [c[:, None] if leaf.discrete else c for leaf, c in zip(self._actions.leaves, now.action, strict=True)]
            ),
            now.reward[:, None],
            self._observations.join(next_obs),
            (terminated | truncated).astype(np.int64)[:, None],
            terminated=terminated[:, None],
            truncated=truncated[:, None],
            first=first[rows, None],
            extras={},
            info={},
            alive=None,
        )


def _taken(rollout_id: int) -> RefusedError:
    return RefusedError(f"a newer sender has taken rollout_id {rollout_id}; give each sender its own")
