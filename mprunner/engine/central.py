"""Central inference, as the parent sees it: answering workers' observations with its own policy."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from mprunner.engine import central_actor, plain_answers
from mprunner.engine.blueprint import Blueprint
from mprunner.engine.central_actor import (
    ASKING,
    EXTRAS,
    EXTRAS_BYTES,
    LATENCY_SAMPLES,
    STARTING,
    CentralAddress,
    NoteReader,
    write_note,
)
from mprunner.engine.central_inputs import CohortInputs
from mprunner.engine.rng import RngState, borrowing_globals, on_torch_threads, rng_seed, torch_threads
from mprunner.engine.schema import Schema
from mprunner.envs.casting import blame
from mprunner.envs.spaces import Codec
from mprunner.policy import generators, tensordicts
from mprunner.policy.actor import LocalActor
from mprunner.policy.agents import make_caller
from mprunner.policy.binding import Setting
from mprunner.policy.caller import Caller, Decision
from mprunner.policy.calling import Policy, is_named
from mprunner.policy.notices import Notices
from mprunner.policy.snapshot import Snapshot
from mprunner.policy.state_form import States
from mprunner.shm import Catalog, Columns
from mprunner.shm.layout import Specs
from mprunner.workers.call import Call
from mprunner.workers.mailbox import Mailbox
from mprunner.workers.pool import Pool
from mprunner.workers.service import LOST


@dataclass
class Cohort:
    """Envs that share a forward pass: all of them, or one runner's."""

    envs: slice
    actor: LocalActor
    rng: RngState
    inputs: CohortInputs
    caller: Caller | None = None
    generators: list[generators.Found] = field(default_factory=list)  # the policy's, if they draw from `rng`
    initial: list[np.ndarray] | None = None  # the hidden state before the present call's first step


class _Rows:
    """A cohort's part of the mailbox. Observations of variable size are kept beside it."""

    def __init__(self, arrays: Columns, schema: Schema, envs: slice) -> None:
        self.asking, self.starting = arrays[ASKING][envs], arrays[STARTING][envs]
        self.obs = self._leaves(arrays, "obs", schema.observations, envs)
        self.action = self._leaves(arrays, "action", schema.actions, envs)

    def _leaves(self, arrays: Columns, name: str, codec: Codec, envs: slice) -> list[np.ndarray]:
        found = [arrays.get((name, at)) for at in range(len(codec.leaves))]
        return [np.empty(len(self.asking), object) if column is None else column[envs] for column in found]


class Central:
    """`use` a policy, send jobs that name the `addresses`, and `serve` their calls."""

    def __init__(
        self, pool: Pool, catalog: Catalog, schema: Schema, blueprint: Blueprint, batch: bool, notices: Notices
    ) -> None:
        """With `batch`, one forward pass answers all runners. Otherwise each gets its own, as its request comes."""
        self._pool, self._catalog, self._schema, self._blueprint, self._batch = pool, catalog, schema, blueprint, batch
        self._notices = notices
        size = blueprint.n_envs if batch else blueprint.width
        self.cohorts = [
            Cohort(
                slice(at, at + size), LocalActor(size, f"envs {at}-{at + size - 1}"), RngState(0), CohortInputs(size)
            )
            for at in range(0, blueprint.n_envs, size)
        ]
        self.passes: collections.deque[tuple[float, int]] = collections.deque(maxlen=LATENCY_SAMPLES)  # seconds, envs
        self._versions = itertools.count()
        self._mailbox: Mailbox | None = None
        self._rows: list[_Rows] = []
        self._torch_threads: int | None = None
        self.reseed(blueprint.seeds)

    def reseed(self, seeds: list[int], first_label: int = 0) -> None:
        """Start the random streams over, for as many cohorts as `seeds` reaches."""
        for label, cohort in enumerate(self.cohorts, first_label):
            if seeds[cohort.envs]:
                cohort.rng.reseed(rng_seed(seeds[cohort.envs], -1 - label))

    def use(self, policy: Any) -> int:
        """Answer with `policy` itself from now on. Returns a new version, since nothing is compared."""
        listed = isinstance(policy, list | tuple)
        if listed and (self._batch or len(policy) != len(self.cohorts) or any(map(is_named, policy))):
            raise ValueError('policy: with inference="central" a list needs batch=False and a policy for each runner')
        setting = Setting(self._notices, tensordicts.chosen_interaction(), keeps_own_streams=self._batch)
        found: dict[int, list[generators.Found]] = {}
        for cohort, one in zip(self.cohorts, policy if listed else [policy] * len(self.cohorts), strict=True):
            if isinstance(one, Snapshot):
                raise TypeError('policy: inference="central" calls the policy itself, so pass that and no Snapshot')
            if is_named(one):
                cohort.caller = None
                cohort.actor.hidden.forget()
                continue
            cohort.caller = make_caller(Policy(one), self._schema.observations, self._schema.actions, setting)
            if id(one) not in found:
                found[id(one)] = [] if self._batch else generators.held_by(Policy(one))
            cohort.generators = found[id(one)]
        return next(self._versions)

    @property
    def mailbox(self) -> Mailbox:
        """The same one until a call fails."""
        if self._mailbox is None:
            rows = (self._blueprint.n_envs,)
            specs: Specs = {ASKING: (rows, bool), STARTING: (rows, bool), EXTRAS: ((rows[0] * EXTRAS_BYTES,), np.uint8)}
            specs |= self._schema.observations.specs(("obs",), rows) | self._schema.actions.specs(("action",), rows)
            mailbox = Mailbox(self._pool, self._catalog, specs, rings=not self._batch)
            self._rows = [_Rows(mailbox.arrays, self._schema, cohort.envs) for cohort in self.cohorts]
            self._mailbox = mailbox
        return self._mailbox

    def addresses(self) -> tuple[CentralAddress, ...]:
        """One for each cohort."""
        in_callers_process = self._blueprint.backend == "caller"
        callers = [cohort.caller for cohort in self.cohorts if cohort.caller is not None]
        return tuple(CentralAddress(self.mailbox.address, in_callers_process, caller.sources) for caller in callers)

    def blank_observations(self) -> None:
        """For a call in which some runners never ask, so that the policy sees the same rows for them in every run."""
        for rows in self._rows:
            for column in rows.obs:
                column[...] = None if column.dtype == object else 0

    def begin_call(self) -> None:
        """Call this before a call's jobs are sent."""
        for cohort in self.cohorts:
            cohort.initial = None
            cohort.inputs.clear()
        if self._blueprint.backend == "caller":
            self._torch_threads = torch_threads()
            central_actor.answerers[self.mailbox.segment.id] = self

    def states(self) -> States | None:
        """The hidden state of all envs before the last call's first step, and after its last."""
        nesting = self.cohorts[0].actor.hidden.nesting
        if nesting is None:
            return None
        before = zip(*(cohort.initial or [] for cohort in self.cohorts), strict=False)
        after = zip(*(cohort.actor.hidden.leaves() for cohort in self.cohorts), strict=False)
        return States(nesting, list(map(np.concatenate, before)), list(map(np.concatenate, after)))

    def serve(self, calls: Sequence[Call[Any]]) -> None:
        """Answer until each of these calls has ended. Raises the error of one that fails."""
        mailbox = self.mailbox
        mailbox.calls = {call.worker: call for call in calls}
        try:
            borrowing_globals(self._serve_together if self._batch else self._serve_each, mailbox)
        finally:
            for cohort in self.cohorts:
                cohort.actor.hidden.settle()
        self._pool.results(calls)
        for call in calls:
            if call.value is LOST:  # it may have died in the middle of a question
                envs = self._blueprint.envs_of_worker[call.worker]
                mailbox.clear(call.worker)
                for key in (ASKING, STARTING):
                    mailbox.arrays[key][envs.start : envs.stop] = False
        mailbox.calls = {}

    def _serve_each(self, mailbox: Mailbox) -> None:
        working = list(mailbox.calls)
        while working:
            for worker, note in mailbox.receive_any(working).items():
                if note is None:
                    working.remove(worker)
                else:
                    mailbox.send({worker: self._answer(self._cohorts_of(worker), [note])})

    def _serve_together(self, mailbox: Mailbox) -> None:
        (cohort,), working, plain = self.cohorts, list(mailbox.calls), None
        assert cohort.caller is not None
        if plain_answers.suits(cohort.caller, self._schema):
            plain = plain_answers.PlainAnswers(cohort.caller, mailbox.arrays)
            cohort.actor.hidden.forget()
            cohort.rng.activate()
        while True:
            notes: dict[int, bytes | None] = {}
            mailbox.receive(working.copy(), notes)
            if None in notes.values() and not (working := [w for w in working if notes[w] is not None]):
                return
            if plain is None:
                mailbox.broadcast(working, self._answer([0], [note for note in notes.values() if note]))
                continue
            began = perf_counter()
            answer, asking = plain.answer()
            self.passes.append((perf_counter() - began, asking))
            mailbox.broadcast(working, answer)

    def answer_own_worker(self) -> None:
        """Answer the one question that a worker in this very process has just asked."""
        notes: dict[int, Any] = {}
        self.mailbox.receive([0], notes)
        answer = on_torch_threads(self._torch_threads, self._answer, self._cohorts_of(0), [notes[0]])
        self.mailbox.send({0: answer})

    def _cohorts_of(self, worker: int) -> Sequence[int]:
        return [0] if self._batch else self._blueprint.shares[worker]

    def _answer(self, cohorts: Sequence[int], notes: list[bytes]) -> bytes:
        """Make a forward pass for each of `cohorts` that has asked. Returns the note for their workers."""
        began = perf_counter()
        for note in filter(None, notes):
            self._read_questions(note)
        answers, answered = {}, 0
        for index in cohorts:
            cohort, rows = self.cohorts[index], self._rows[index]
            if asking := int(np.count_nonzero(rows.asking)):
                answered += asking
                if columns := self._forward(cohort, rows, asking):
                    answers[cohort.envs.start] = columns
                elif not self._batch:
                    answers[cohort.envs.start] = {}
        note = write_note(answers) if any(answers.values()) else b""
        self.passes.append((perf_counter() - began, answered))
        return note

    def _read_questions(self, note: bytes) -> None:
        for first, columns in NoteReader().read(note).items():
            index, start = divmod(first, len(self._rows[0].asking))
            for key, items in columns.items():
                if key[0] != "obs":
                    self.cohorts[index].inputs.put(key, start, items)
                    continue
                column = self._rows[index].obs[key[1]]
                column[np.equal(column, None)] = items[0]  # type: ignore[call-overload]  # for runners that never asked
                column[start : start + len(items)] = items

    def _forward(self, cohort: Cohort, rows: _Rows, asking: int) -> Columns:
        """Write a cohort's actions into the mailbox. Returns what has no room there."""
        cohort.rng.activate()
        if cohort.generators:
            with cohort.rng.lent_to(cohort.generators):
                decision = self._decide(cohort, rows, asking)
        else:
            decision = self._decide(cohort, rows, asking)
        rows.asking.fill(False)
        rows.starting.fill(False)
        left = decision.extras
        for at, column in enumerate(decision.action):
            if column.dtype == object:
                left = left | {("action", at): column}
            else:
                rows.action[at][...] = column
        if self._batch:
            return left
        cohort.actor.hidden.settle()  # the policy serves another cohort next, and may reuse its arrays for that
        return {key: column.copy() for key, column in left.items()} if len(self.cohorts) > 1 else left

    def _decide(self, cohort: Cohort, rows: _Rows, asking: int) -> Decision:
        assert cohort.caller is not None
        actor, starting = cohort.actor, rows.starting.nonzero()[0]
        if cohort.initial is None:
            try:
                actor.use(cohort.caller, starting)
            except Exception as error:
                blame(error, f"envs {cohort.envs.start}-{cohort.envs.stop - 1}")
                raise
            cohort.initial = actor.hidden.saved()[1]
        actor.idle = () if asking == len(rows.asking) else (~rows.asking).nonzero()[0]
        actor.ask(rows.obs, starting, cohort.inputs.columns)
        return actor.answer()

    def abandon(self) -> None:
        """Send away the workers that wait for an answer. The next call gets a new mailbox."""
        if self._mailbox is not None:
            self._mailbox.close()
        self.release()

    def release(self) -> None:
        self._mailbox, self._rows = None, []
