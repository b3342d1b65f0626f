"""Central inference, as the parent's calls see it: its mailboxes, and who answers at them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mprunner.core.config import RunnerConfig
from mprunner.core.rng import borrowing_globals, rng_seed
from mprunner.core.schema import Schema
from mprunner.inference import client
from mprunner.inference.client import ASKING, EXTRAS, EXTRAS_BYTES, STARTING, CentralAddress
from mprunner.inference.cohorts import Division
from mprunner.inference.process import InferenceProcess
from mprunner.inference.server import InferenceServer
from mprunner.policy import process_settings
from mprunner.policy.adapter import chosen_interaction
from mprunner.policy.notices import Notices
from mprunner.policy.state_form import States
from mprunner.shm import Catalog
from mprunner.shm.layout import Specs
from mprunner.workers.mailbox import Mailbox
from mprunner.workers.pool import Pool
from mprunner.workers.service import LOST, Call


class Central:
    """`use` a policy, send jobs that name the `addresses`, and `serve` their calls."""

    def __init__(
        self, pool: Pool, catalog: Catalog, schema: Schema, config: RunnerConfig, division: Division, notices: Notices
    ) -> None:
        self._pool = pool
        self._catalog = catalog
        self._schema = schema
        self._blueprint = config
        self.division = division
        self.server = InferenceServer(schema, division, config.shares, notices)
        self.cohorts = self.server.cohorts
        self._process: InferenceProcess | None = None
        self._versions = itertools.count()
        self._lanes: list[Mailbox] = []
        self._threads: dict[Any, int] = {}
        self.reseed(config.seeds)

    def reseed(self, seeds: list[int], first_label: int = 0) -> None:
        """Start the random streams over, for as many cohorts as `seeds` reaches."""
        for label, cohort in enumerate(self.cohorts[:1] if self.division.batch else self.cohorts, first_label):
            if own := seeds[cohort.envs[0] :]:
                cohort.rng.reseed(rng_seed(own, -1 - label))

    def use(self, policy: Any) -> int:
        """Answer with `policy` itself from now on. Returns a new version, since nothing is compared."""
        self.server.use(policy, chosen_interaction())
        return next(self._versions)

    @property
    def lanes(self) -> list[Mailbox]:
        """The same ones until a call fails. A call that uses them must keep their segments."""
        if not self._lanes:
            lanes = [self._new_mailbox(self.division.rows_in(lane)) for lane in range(self.division.lanes)]
            self.server.open(lanes)
            self._lanes = lanes
        return self._lanes

    def _new_mailbox(self, count: int) -> Mailbox:
        rows = (count,)
        specs: Specs = {ASKING: (rows, bool), STARTING: (rows, bool), EXTRAS: ((count * EXTRAS_BYTES,), np.uint8)}
        specs |= self._schema.observations.specs(("obs",), rows) | self._schema.actions.specs(("action",), rows)
        return Mailbox(self._pool, self._catalog, specs, rings=not self.division.batch)

    def addresses(self) -> tuple[CentralAddress, ...]:
        """One for each cohort."""
        lanes, in_callers_process = tuple(lane.address for lane in self.lanes), self._blueprint.backend == "caller"
        callers = [cohort.caller for cohort in self.cohorts if cohort.caller is not None]
        return tuple(CentralAddress(lanes, self.division, in_callers_process, caller.sources) for caller in callers)

    def begin_call(self) -> None:
        """Call this before a call's jobs are sent."""
        for cohort in self.cohorts:
            cohort.initial = None
            cohort.inputs.clear()
        if self._blueprint.backend == "caller":
            self._threads = process_settings.thread_counts()
            client.answerers[self.lanes[0].segment.id] = self

    def states(self) -> States | None:
        """The hidden state of all envs before the last call's first step, and after its last."""
        nesting = self.cohorts[0].actor.hidden.nesting
        if nesting is None:
            return None
        before = zip(*(cohort.initial or [] for cohort in self.cohorts), strict=False)
        after = zip(*(cohort.actor.hidden.leaves() for cohort in self.cohorts), strict=False)
        return States(nesting, list(map(self._by_env, before)), list(map(self._by_env, after)))

    def _by_env(self, by_cohort: Sequence[np.ndarray]) -> np.ndarray:
        joined = np.empty((self._blueprint.n_envs, *by_cohort[0].shape[1:]), np.result_type(*by_cohort))
        for cohort, rows in zip(self.cohorts, by_cohort, strict=True):
            joined[cohort.envs] = rows
        return joined

    def new_process(self) -> InferenceProcess:
        """One that answers in this process's place, once it has begun a batch. It lasts until a call is abandoned."""
        self._stop_process()
        self._process = InferenceProcess(self.server, self._pool, self.lanes)
        return self._process

    def serve(self, calls: Sequence[Call[Any]]) -> None:
        """Answer until each of these calls has ended. Raises the error of one that fails."""
        by_worker = {call.worker: call for call in calls}
        for lane in self.lanes:
            lane.calls = by_worker
        if self._process is not None and self._process.is_answering:
            self._process.serve(calls)
        else:
            borrowing_globals(self.server.serve, list(by_worker))
        self._pool.results(calls)
        for call in calls:
            if call.value is LOST:
                self._forget_questions(call.worker)
        for lane in self.lanes:
            lane.calls = {}

    def _forget_questions(self, worker: int) -> None:
        """It may have died in the middle of one."""
        for lane in self.lanes:
            lane.clear(worker)
        for runner in self._blueprint.shares[worker]:
            for key in (ASKING, STARTING):
                self.lanes[self.division.lane_of(runner)].arrays[key][self.division.rows_of(runner)] = False

    def answer_own_worker(self, lane: int) -> None:
        """Answer the one question that a worker in this very process has just asked."""
        process_settings.on_threads(self._threads, self.server.answer_once, lane)

    def abandon(self) -> None:
        """Send away the workers that wait for an answer. The next call gets new mailboxes."""
        for lane in self._lanes:
            lane.close()
        self.release()

    def release(self) -> None:
        self._lanes = []
        self.server.open([])
        self._stop_process()

    def _stop_process(self) -> None:
        if self._process is not None:
            self._process.stop()
            self._process = None
