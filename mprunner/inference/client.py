"""Central inference, as a worker sees it: an actor that asks the parent through a mailbox.

A mailbox has a row for every env of its lane in each array. Variable-size items have no fixed room,
so they go in the notes. So do a policy's other inputs, and its extras unless
`PlainAnswers` has put them into `EXTRAS`.
"""

from __future__ import annotations

import collections
import functools
import pickle
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from mprunner.core.trajectory import Trajectory
from mprunner.envs.group import EnvGroup
from mprunner.envs.inputs import Source
from mprunner.inference.cohorts import Division
from mprunner.policy.caller import Decision
from mprunner.shm import Columns
from mprunner.workers.heartbeat import Heartbeat
from mprunner.workers.mailbox import MailboxAddress, WorkerMailbox

LATENCY_SAMPLES = 10_000  # how many of the latest are kept
ASKING = ("asking",)  # whether the env waits for an action. The parent clears this and the next
STARTING = ("starting",)  # whether that action begins an episode
EXTRAS = ("extras",)  # bytes
EXTRAS_BYTES = 256  # for each env
AS_BEFORE = 1  # the note that says: the extras lie where the last note said
_NO_ANSWERS: dict[int, Columns] = {}


class Answerer(Protocol):
    def answer_own_worker(self, lane: int) -> None: ...


answerers: weakref.WeakValueDictionary[int, Answerer] = weakref.WeakValueDictionary()
"""With `n_workers=0` the parent cannot answer while its worker waits. So the worker finds it by the first lane's id."""


class CentralAddress(NamedTuple):
    lanes: tuple[MailboxAddress, ...]
    division: Division
    in_callers_process: bool
    sources: tuple[Source, ...]  # of the policy's other inputs


def write_note(batches: dict[int, Columns]) -> bytes:
    """A note with the columns of some batches of envs, each by its first row. Bytes pickle much faster than arrays."""
    kinds, data, objects = [], [], []
    for first, columns in batches.items():
        for key, column in columns.items():
            if column.dtype.hasobject:
                objects.append((first, key, column))
            else:
                kinds.append((first, key, column.shape, column.dtype))
                data.append(column.tobytes())
    return pickle.dumps((_header(tuple(batches), tuple(kinds)), b"".join(data), objects), pickle.HIGHEST_PROTOCOL)


@functools.lru_cache(maxsize=64)
def _header(firsts: tuple[int, ...], kinds: tuple[Any, ...]) -> bytes:
    return pickle.dumps((firsts, kinds), pickle.HIGHEST_PROTOCOL)


def describe_room(kinds: tuple[Any, ...]) -> bytes:
    """A note without values, for the extras of all envs, which lie in `EXTRAS`."""
    return pickle.dumps((_header((0,), kinds), None, []), pickle.HIGHEST_PROTOCOL)


def views_of(firsts: tuple[int, ...], kinds: tuple[Any, ...], data: Any) -> dict[int, Columns]:
    """The columns of a note's header, which lie end to end in `data`."""
    batches: dict[int, Columns] = {first: {} for first in firsts}
    offset = 0
    for first, key, shape, dtype in kinds:
        batches[first][key] = np.ndarray(shape, dtype, data, offset)
        offset += batches[first][key].nbytes
    return batches


class NoteReader:
    """Reads the notes of this module. For a note like the last, it returns the very same dict with new values."""

    def __init__(self, room: np.ndarray | None = None) -> None:
        """`room` is the mailbox's `EXTRAS`."""
        self._room = room
        self._header = b""
        self._data = bytearray()
        self._batches: dict[int, Columns] = {}

    def read(self, note: bytes | int) -> dict[int, Columns]:
        if isinstance(note, int):
            return self._batches
        header, data, objects = pickle.loads(note)
        if data is None:
            firsts, kinds = pickle.loads(header)
            self._header, self._batches = b"", views_of(firsts, kinds, self._room)
            return self._batches
        if header == self._header and not objects:
            self._data[:] = data
            return self._batches
        firsts, kinds = pickle.loads(header)
        self._header, self._data = b"" if objects else header, bytearray(data)
        self._batches = views_of(firsts, kinds, self._data)
        for first, key, column in objects:
            self._batches[first][key] = column
        return self._batches


class WorkerLane:
    """A worker's end of a lane during one job. Its runners there share one exchange for each step."""

    def __init__(self, address: CentralAddress, lane: int, worker: int, heartbeat: Heartbeat) -> None:
        self.mailbox = WorkerMailbox(address.lanes[lane], worker, heartbeat)
        self.questions: dict[int, Columns] = {}  # variable-size observations, and other inputs
        self.answers: dict[int, Columns] | None = None  # variable-size actions and extras. None until they have come
        self.answered_at = 0.0
        self.in_callers_process = address.in_callers_process
        self._reader = NoteReader(self.mailbox.arrays[EXTRAS])
        self._lane = lane
        self._answerer = answerers[address.lanes[0].block[0]] if address.in_callers_process else None

    def send(self) -> None:
        """Send what its actors have asked, even if that is nothing: the parent waits for every worker of a lane."""
        self.answers = None
        self.mailbox.send(write_note(self.questions) if self.questions else b"")

    def receive(self) -> None:
        if self._answerer is not None:
            self._answerer.answer_own_worker(self._lane)
        self.read(self.mailbox.receive())

    def read(self, note: bytes | int) -> None:
        self.answered_at = perf_counter()
        self.questions, self.answers = {}, self._reader.read(note) if note else _NO_ANSWERS

    def close(self) -> None:
        self.mailbox.close()


class CentralActor:
    """Between its `ask` and its `answer`, its lane must `send` and `receive`."""

    def __init__(
        self,
        address: CentralAddress,
        lanes: dict[int, WorkerLane],
        runner: int,
        group: EnvGroup,
        waits: collections.deque[float],
    ) -> None:
        """`lanes` are all of the worker's. It adds the seconds of each of its waits to `waits`."""
        self.sources, self.lanes = address.sources, list(lanes.values())
        self.lane = lanes[address.division.lane_of(runner)]
        self._span, self._waits = address.division.rows_of(runner), waits
        mine = {key: column[self._span] for key, column in self.lane.mailbox.arrays.items()}
        self._asking, self._starting = mine[ASKING], mine[STARTING]
        # None stands for a leaf of variable size.
        self._obs = [mine.get(("obs", at)) for at in range(len(group.observations.leaves))]
        self._action: list[Any] = [mine.get(("action", at)) for at in range(len(group.actions.leaves))]
        self._asked_at = 0.0
        self._last: tuple[dict[int, Columns], Decision] | None = None  # the decision is made of views

    def ask(self, obs: list[np.ndarray], starting: Any, inputs: Columns) -> None:
        self._asked_at = perf_counter()
        if inputs:
            self.lane.questions[self._span.start] = inputs.copy()
        for at, rows in enumerate(self._obs):
            if rows is not None:
                rows[...] = obs[at]
            else:
                self.lane.questions.setdefault(self._span.start, {})["obs", at] = obs[at]
        self._asking.fill(True)
        if type(starting) is np.ndarray:
            self._starting[starting] = True
        else:
            for at in starting:  # much quicker than indexing by a list
                self._starting[at] = True

    def answer(self) -> Decision:
        answers = self.lane.answers
        assert answers is not None
        self._waits.append(self.lane.answered_at - self._asked_at)
        if self._last is None or self._last[0] is not answers:
            self._last = answers, self._decision(answers)
        return self._last[1]

    def plainly_into(self, trajectory: Trajectory) -> Callable[[np.ndarray, int, list[int]], None]:
        """`ask`, `answer` and `add_decision` in one, for `PlainLoop`. It takes the observations, step and starting."""
        mailbox, (room,), add_wait = self.lane.mailbox, self._obs, self._waits.append
        asking, flags = self._asking.view(np.uint8).data, self._starting.view(np.uint8).data
        everyone, copies = b"\x01" * len(asking), list[tuple[np.ndarray, np.ndarray]]()
        assert room is not None

        def decide(obs: np.ndarray, step: int, starting: list[int]) -> None:
            asked_at = perf_counter()
            room[...] = obs
            asking[:] = everyone
            for at in starting:
                flags[at] = 1
            mailbox.send(b"")
            note = mailbox.receive()
            if note == AS_BEFORE and copies:
                for column, rows in copies:
                    column[step] = rows
                add_wait(perf_counter() - asked_at)
                return
            self._asked_at, trajectory.filled = asked_at, step
            self.lane.read(note)
            decision = self.answer()
            trajectory.add_decision(decision, ())
            copies[:] = [(trajectory.optional[key], rows) for key, rows in decision.extras.items()]
            copies.append((trajectory.action[0], decision.action[0]))

        return decide

    def _decision(self, answers: dict[int, Columns]) -> Decision:
        # The parent has made one forward pass for the whole lane, or one for each runner.
        first = self._span.start if self._span.start in answers else 0
        rows = slice(self._span.start - first, self._span.stop - first)
        extras = {key: column[rows] for key, column in answers.get(first, {}).items()}
        action = [extras.pop(("action", at)) if column is None else column for at, column in enumerate(self._action)]
        return Decision(action, extras)
