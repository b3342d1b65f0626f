"""Central inference as a worker sees it: actors that ask the server through mailboxes.

A mailbox has a row for every env of its lane in each array. Observations and actions of a fixed size have arrays of
their own. All else passes through a `ColumnChannel`: on `QUESTIONS` the policy's other inputs and observations of
variable size, and on `ANSWERS` its extras and actions of variable size.
"""

from __future__ import annotations

import collections
import pickle
import weakref
from time import perf_counter
from typing import NamedTuple, Protocol

import numpy as np

from mprunner.envs.group import EnvGroup
from mprunner.envs.inputs import Observed, Source
from mprunner.inference.channel import ChannelMessage, ColumnChannel
from mprunner.inference.cohorts import Division
from mprunner.policy.outputs import Decision, Decisions
from mprunner.shm import Columns
from mprunner.workers.heartbeat import Heartbeat
from mprunner.workers.mailbox import MailboxAddress, WorkerMailbox

LATENCY_SAMPLES = 10_000  # how many of the latest are kept
ASKING = ("asking",)  # whether the env waits for an action. The server clears this and the next
STARTING = ("starting",)  # whether that action begins an episode
QUESTIONS, ANSWERS = ("questions",), ("answers",)  # bytes


class OwnServer(Protocol):
    """The server of a worker that runs in the caller's process."""

    def answer_own_worker(self, lane: int) -> None:
        """Answer the one question that a worker in this very process has just asked."""


own_servers: weakref.WeakValueDictionary[int, OwnServer] = weakref.WeakValueDictionary()
"""With `n_workers=0` the worker must have each question answered itself. It finds the server here, by the id of the
first lane's segment."""


class CentralAddress(NamedTuple):
    """How a job tells a runner to ask the server."""

    lanes: tuple[MailboxAddress, ...]
    division: Division
    in_callers_process: bool
    sources: tuple[Source, ...]  # of the policy's other inputs


def encode(messages: dict[int, ChannelMessage]) -> bytes:
    """Return a mailbox's message for those of some channels, each under the first of its rows."""
    return pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)


class InferenceClient:
    """A worker's ends of its lanes during one job. The runners of a lane share one exchange for each step.

    Exchanges come in a fixed order, step by step and lane by lane, and are numbered in that order. A lane asks as soon
    as its envs have stepped, so that the server answers it while the next lane's envs step. It asks even if all its
    runners have finished, since the server waits for every worker of a lane.
    """

    def __init__(self, address: CentralAddress, worker: int, runners: list[int], heartbeat: Heartbeat) -> None:
        """`runners` are all of the worker's, also those that this job leaves alone."""
        self.division = address.division
        self.lanes = address.division.lanes_of(runners)
        self.mailboxes = [WorkerMailbox(address.lanes[lane], worker, heartbeat) for lane in self.lanes]
        self.actors: list[list[CentralActor]] = [[] for _ in self.lanes]
        self._own_server = own_servers[address.lanes[0].block[0]] if address.in_callers_process else None
        self.shares_streams = len(runners) > 1 or address.in_callers_process  # the global ones, between two steps
        self._asked = self._answered = self._total = 0  # exchanges in the present stretch of steps

    def begin(self, steps: int) -> None:
        """Begin a stretch of at most `steps`."""
        self._asked = self._answered = 0
        self._total = steps * len(self.lanes)

    def wait_for(self, exchange: int) -> None:
        """Complete all exchanges up to this one. The envs of all earlier ones must have stepped."""
        count = len(self.lanes)
        while self._answered <= exchange:
            while self._asked < self._total and self._asked < self._answered + count:
                messages: dict[int, ChannelMessage] = {}
                for actor in self.actors[self._asked % count]:
                    actor.ask(self._asked // count, messages)
                self.mailboxes[self._asked % count].send(encode(messages) if messages else b"")
                self._asked += 1
            position = self._answered % count
            if self._own_server is not None:
                self._own_server.answer_own_worker(self.lanes[position])
            data = self.mailboxes[position].receive()
            if type(data) is bytes and data:
                self._read(position, data)
            self._answered += 1

    def end(self) -> None:
        """Complete the last step's exchanges, and take the answers to questions that ran ahead of an early end."""
        count = len(self.lanes)
        self._total = max(self._asked, -(-self._answered // count) * count)
        self.wait_for(self._total - 1)

    def _read(self, position: int, data: bytes) -> None:
        messages = pickle.loads(data)
        for actor in self.actors[position]:
            actor.read(messages)

    def close(self) -> None:
        """Tell the server that this worker has left."""
        for mailbox in self.mailboxes:
            mailbox.close()
        self.actors = []


class CentralActor:
    """One runner's actor. It asks only while some of its envs are not done."""

    def __init__(
        self,
        client: InferenceClient,
        sources: tuple[Source, ...],
        runner: int,
        group: EnvGroup,
        waits: collections.deque[float],
    ) -> None:
        """The actor adds the seconds of each of its waits to `waits`."""
        self.sources, self.shares_streams = sources, client.shares_streams
        self.position = client.lanes.index(client.division.lane_of(runner))  # among the worker's lanes
        client.actors[self.position].append(self)
        self._client, self._group, self._waits = client, group, waits
        self._rows = _RunnerRows(client.mailboxes[self.position].arrays, client.division, runner, group)
        self._observed: Observed | None = None
        self._asked_at: float | None = None  # None unless it waits for an answer

    def bind(self, observed: Observed, decisions: Decisions) -> None:
        self._observed, self._decisions = observed, decisions
        self._stored: Columns | None = None  # the channel's columns for which `_copies` are right
        self._copies: list[tuple[np.ndarray, np.ndarray]] = []
        self._client.begin(decisions.steps)

    def unbind(self) -> None:
        self._observed = None
        self._client.end()

    def ask(self, t: int, messages: dict[int, ChannelMessage]) -> None:
        """Write this runner's question for step `t` into the mailbox, and add to `messages` what that needs."""
        observed, rows = self._observed, self._rows
        if observed is None or False not in self._group.done:
            return
        if observed.gather is not None:
            observed.gather(t)
        self._asked_at = perf_counter()
        for number, room in rows.obs:
            room[...] = observed.obs[number]
        rows.asking[:] = rows.everyone
        for at in observed.starting:
            rows.starting[at] = 1
        if self.sources or rows.variable_obs:
            others = observed.inputs | {("obs", number): observed.obs[number] for number in rows.variable_obs}
            if (message := rows.questions.write(others)) is not None:
                messages[rows.first] = message

    def read(self, messages: dict[int, ChannelMessage]) -> None:
        """Take in what the server has said beside its answer."""
        if self._rows.first_answered in messages:
            self._rows.answers.read(messages[self._rows.first_answered])

    def act(self, t: int) -> None:
        self._client.wait_for(t * len(self._client.lanes) + self.position)
        if self._asked_at is None:
            return
        self._waits.append(perf_counter() - self._asked_at)
        self._asked_at = None
        if self._stored is self._rows.answers.columns:
            for column, rows in self._copies:
                column[t] = rows
            return
        decision, decisions = self._rows.decision(), self._decisions
        decisions.store(t, decision)
        self._copies = list(zip(decisions.action, decision.action, strict=True))
        self._copies += [(decisions.extras[key], rows) for key, rows in decision.extras.items()]
        self._stored = self._rows.answers.columns


class _RunnerRows:
    """A runner's part of its lane's mailbox."""

    def __init__(self, arrays: Columns, division: Division, runner: int, group: EnvGroup) -> None:
        own = division.rows_of(runner)
        self.first = own.start
        self.asking, self.starting = (arrays[key][own].view(np.uint8).data for key in (ASKING, STARTING))
        self.everyone = b"\x01" * group.width
        leaves = range(len(group.observations.leaves))
        self.obs = [(number, arrays["obs", number][own]) for number in leaves if ("obs", number) in arrays]
        self.variable_obs = [number for number in leaves if ("obs", number) not in arrays]
        found = [arrays.get(("action", number)) for number in range(len(group.actions.leaves))]
        self._action = [None if column is None else column[own] for column in found]
        self.questions = ColumnChannel(arrays[QUESTIONS][own])
        # The server makes one forward pass for the whole lane, or one for each runner.
        self.answers = ColumnChannel(arrays[ANSWERS] if division.batch else arrays[ANSWERS][own])
        self.first_answered: int = 0 if division.batch else own.start
        self._in_answers = own if division.batch else slice(None)

    def decision(self) -> Decision:
        """Return views of the server's last answer for this runner."""
        extras = {key: column[self._in_answers] for key, column in self.answers.columns.items()}
        action = [extras.pop(("action", number)) if own is None else own for number, own in enumerate(self._action)]
        return Decision(action, extras)
