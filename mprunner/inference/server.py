"""Central inference's forward passes: questions are read from the mailboxes, and answered with the policy."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from mprunner.core.schema import Schema
from mprunner.inference import plain_answers
from mprunner.inference.client import ASKING, LATENCY_SAMPLES, STARTING, NoteReader, write_note
from mprunner.inference.cohorts import Cohort, Division, make_cohorts
from mprunner.policy.agents import make_caller
from mprunner.policy.binding import Setting
from mprunner.policy.caller import Decision
from mprunner.policy.calling import Policy, Snapshot, is_named
from mprunner.policy.hints import blame_policy
from mprunner.policy.notices import Notices
from mprunner.serialize import generators
from mprunner.shm import Columns
from mprunner.spaces.codec import Codec
from mprunner.workers.mailbox import AnsweringEnd


class Asked(NamedTuple):
    """What a cohort was last asked."""

    obs: list[np.ndarray]
    inputs: Columns


class _Rows:
    """A cohort's part of its mailbox. Observations of variable size are kept beside it."""

    def __init__(self, arrays: Columns, schema: Schema, rows: slice) -> None:
        self.asking, self.starting = arrays[ASKING][rows], arrays[STARTING][rows]
        self.obs = self._leaves(arrays, "obs", schema.observations, rows)
        self.action = self._leaves(arrays, "action", schema.actions, rows)

    def _leaves(self, arrays: Columns, name: str, codec: Codec, rows: slice) -> list[np.ndarray]:
        found = [arrays.get((name, at)) for at in range(len(codec.leaves))]
        return [np.empty(len(self.asking), object) if column is None else column[rows] for column in found]


class InferenceServer:
    """`use` a policy, `open` the lanes, and `serve` them. It runs in the parent, or in an `InferenceProcess`."""

    def __init__(self, schema: Schema, division: Division, shares: list[range], notices: Notices) -> None:
        """`shares` are each worker's runners."""
        self.schema = schema
        self.division = division
        self.shares = shares
        self.notices = notices
        self.cohorts = make_cohorts(division)
        self.passes: collections.deque[tuple[float, int]] = collections.deque(maxlen=LATENCY_SAMPLES)  # seconds, envs
        self.lanes_of_worker = [division.lanes_of(share) for share in shares]
        self._lanes: Sequence[AnsweringEnd] = ()
        self._rows: list[_Rows] = []

    def use(self, policy: Any, interaction: str | None) -> None:
        """`interaction` is TorchRL's, if the user has set one."""
        listed, batch = isinstance(policy, list | tuple), self.division.batch
        if listed and (batch or len(policy) != len(self.cohorts) or any(map(is_named, policy))):
            raise ValueError('policy: with inference="central" a list needs batch=False and a policy for each runner')
        setting = Setting(self.notices, interaction, keeps_own_streams=batch)
        found: dict[int, list[generators.Found]] = {}
        for cohort, one in zip(self.cohorts, policy if listed else [policy] * len(self.cohorts), strict=True):
            if isinstance(one, Snapshot):
                raise TypeError('policy: inference="central" calls the policy itself, so pass that and no Snapshot')
            if is_named(one):
                cohort.caller = None
                cohort.actor.hidden.forget()
                continue
            cohort.caller = make_caller(Policy(one), self.schema.observations, self.schema.actions, setting)
            if id(one) not in found:
                found[id(one)] = [] if batch else generators.held_by(Policy(one))
            cohort.generators = found[id(one)]

    def open(self, lanes: Sequence[AnsweringEnd]) -> None:
        self._lanes = lanes
        self._rows = [_Rows(lanes[cohort.lane].arrays, self.schema, cohort.rows) for cohort in self.cohorts if lanes]

    def blank_observations(self) -> None:
        """For a call in which some runners never ask, so that the policy sees the same rows for them in every run."""
        for rows in self._rows:
            for column in rows.obs:
                column[...] = None if column.dtype == object else 0

    def serve(self, workers: list[int]) -> None:
        """Answer until each of `workers` has left. It activates random streams."""
        try:
            if self.division.batch:
                self._serve_in_turns(workers)
            else:
                self._serve_each(workers.copy())
        finally:
            for cohort in self.cohorts:
                cohort.actor.hidden.settle()

    def _serve_each(self, working: list[int]) -> None:
        (mailbox,) = self._lanes
        while working:
            for worker, note in mailbox.receive_any(working).items():
                if note is None:
                    working.remove(worker)
                else:
                    mailbox.send({worker: self._answer(self.shares[worker], [note])})

    def _serve_in_turns(self, workers: list[int]) -> None:
        """One pass for each cohort, again and again. The order never depends on who is ready."""
        turns = [
            (lane, mailbox, [w for w in workers if lane in self.lanes_of_worker[w]], self._plain_answers(lane))
            for lane, mailbox in enumerate(self._lanes)
        ]
        is_anyone_working = True
        while is_anyone_working:
            is_anyone_working = False
            for lane, mailbox, working, plain in turns:
                notes: dict[int, bytes | None] = {}
                mailbox.receive(working.copy(), notes)
                if None in notes.values():
                    working[:] = [worker for worker in working if notes[worker] is not None]
                if not working:
                    continue
                is_anyone_working = True
                if plain is None:
                    mailbox.broadcast(working, self._answer([lane], [note for note in notes.values() if note]))
                    continue
                began = perf_counter()
                answer, asking = plain.answer()
                if asking:
                    self.passes.append((perf_counter() - began, asking))
                mailbox.broadcast(working, answer)

    def _plain_answers(self, lane: int) -> plain_answers.PlainAnswers | None:
        cohort = self.cohorts[lane]
        assert cohort.caller is not None
        if not plain_answers.suits(cohort.caller, self.schema):
            return None
        cohort.actor.hidden.forget()
        cohort.rng.activate()
        return plain_answers.PlainAnswers(cohort.caller, self._lanes[lane].arrays, cohort.name)

    def answer_once(self, lane: int) -> None:
        """Answer the question that the only worker has just asked."""
        notes: dict[int, Any] = {}
        self._lanes[lane].receive([0], notes)
        self._lanes[lane].send({0: self._answer([lane] if self.division.batch else self.shares[0], [notes[0]])})

    def _answer(self, cohorts: Sequence[int], notes: list[bytes]) -> bytes:
        """Make a forward pass for each of `cohorts` that has asked. Returns the note for their workers."""
        began = perf_counter()
        for note in filter(None, notes):
            self._read_questions(cohorts[0], note)
        answers, answered = {}, 0
        for index in cohorts:
            cohort, rows = self.cohorts[index], self._rows[index]
            if asking := int(np.count_nonzero(rows.asking)):
                answered += asking
                if columns := self._forward(cohort, rows, asking):
                    answers[cohort.rows.start] = columns
                elif not self.division.batch:
                    answers[cohort.rows.start] = {}
        note = write_note(answers) if any(answers.values()) else b""
        if answered:
            self.passes.append((perf_counter() - began, answered))
        return note

    def _read_questions(self, lane: int, note: bytes) -> None:
        for first, columns in NoteReader().read(note).items():
            index, start = (lane, first) if self.division.batch else (first // self.division.width, 0)
            for key, items in columns.items():
                if key[0] != "obs":
                    self.cohorts[index].inputs.put(key, start, items)
                    continue
                column = self._rows[index].obs[key[1]]
                column[np.equal(column, None)] = items[0]  # type: ignore[call-overload]  # for runners that never asked
                column[start : start + len(items)] = items

    def _forward(self, cohort: Cohort, rows: _Rows, asking: int) -> Columns:
        """Write a cohort's actions into the mailbox. Returns what has no room there."""
        idle = () if asking == len(rows.asking) else (~rows.asking).nonzero()[0]
        decision = _decide(cohort, Asked(rows.obs, cohort.inputs.columns), rows.starting.nonzero()[0], idle)
        rows.asking.fill(False)
        rows.starting.fill(False)
        left = decision.extras
        for at, column in enumerate(decision.action):
            if column.dtype == object:
                left = left | {("action", at): column}
            else:
                rows.action[at][...] = column
        if len(self.cohorts) == 1:
            return left
        cohort.actor.hidden.settle()  # the policy serves another cohort next, and may reuse its arrays for that
        return left if self.division.batch else {key: column.copy() for key, column in left.items()}

    def last_questions(self) -> list[Asked]:
        pairs = zip(self.cohorts, self._rows, strict=True)
        return [Asked([leaf.copy() for leaf in rows.obs], cohort.inputs.columns) for cohort, rows in pairs]

    def answer_on_trial(self, questions: list[Asked]) -> list[np.ndarray]:
        """The actions, states and floats that the cohorts would give at the start of a call.

        Nothing moves on. It activates random streams.
        """
        answers = []
        for cohort, question in zip(self.cohorts, questions, strict=True):
            before, cohort.initial = cohort.state(), None
            try:
                decision = _decide(cohort, question, (), ())
                floats = [column for column in decision.extras.values() if column.dtype.kind == "f"]
                answers += [column.copy() for column in (*decision.action, *cohort.actor.hidden.leaves(), *floats)]
            finally:
                cohort.restore(before)
        return answers


def _decide(cohort: Cohort, question: Asked, starting: Any, idle: Any) -> Decision:
    cohort.rng.activate()
    if not cohort.generators:
        return _ask(cohort, question, starting, idle)
    with cohort.rng.lent_to(cohort.generators):
        return _ask(cohort, question, starting, idle)


def _ask(cohort: Cohort, question: Asked, starting: Any, idle: Any) -> Decision:
    assert cohort.caller is not None
    actor = cohort.actor
    if cohort.initial is None:
        try:
            actor.use(cohort.caller, starting)
        except Exception as error:
            blame_policy(error, cohort.name)
            raise
        cohort.initial = actor.hidden.saved()[1]
    actor.idle = idle
    actor.ask(question.obs, starting, question.inputs)
    return actor.answer()
