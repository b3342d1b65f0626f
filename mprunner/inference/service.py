"""What runs inside an `InferenceProcess`: copies of the policy, which answer the workers."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mprunner.inference.cohorts import CohortState, Division
from mprunner.inference.server import InferenceServer
from mprunner.policy import changes
from mprunner.policy.shipping import Replicas
from mprunner.serialize import generators
from mprunner.shm import ShmHandle, attach
from mprunner.spaces.codec import Codec
from mprunner.workers.heartbeat import Heartbeat
from mprunner.workers.mailbox import BorrowedMailbox, MailboxAddress
from mprunner.workers.service import Job

R = TypeVar("R")


class Copy(NamedTuple):
    """A snapshot of a policy."""

    structure_id: int
    block: ShmHandle
    generator_states: list[Any]


class PolicySetup(NamedTuple):
    """What to act with, and the process-wide settings under which the parent would."""

    policy: Copy | list[Copy]
    settings: list[Callable[[], AbstractContextManager[None]]]  # as `FrameworkAdapter.settings` gives them
    environment: dict[str, str]


def copies_of(setup: PolicySetup) -> list[Copy]:
    return setup.policy if isinstance(setup.policy, list) else [setup.policy]


class InferenceService:
    """What the jobs below run on."""

    def __init__(
        self, observations: Codec, actions: Codec, division: Division, shares: list[range], heartbeat: Heartbeat
    ) -> None:
        self.heartbeat = heartbeat
        self.server = InferenceServer(observations, actions, division, shares)
        self._replicas = Replicas(division.n_runners, as_originals=True)
        self._lanes: list[BorrowedMailbox] = []
        # After a fork, OpenMP would wait for ever for the helpers of the main thread. Another thread gets new ones.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "mprunner")

    def run(self, job: Job[InferenceService, R]) -> R:
        return self._thread.submit(job.run, self).result()

    def stop(self) -> None:
        pass

    def open(self, lanes: list[MailboxAddress]) -> None:
        if not self._lanes:
            self._lanes = [BorrowedMailbox(address, self.heartbeat) for address in lanes]
            self.server.open(self._lanes)

    @contextlib.contextmanager
    def acting(
        self, setup: PolicySetup, states: list[CohortState], must_audit: bool = False
    ) -> Iterator[list[changes.Audit]]:
        """Act under the parent's settings and from its states. Yields the audits that are due."""
        for name in os.environ.keys() - setup.environment.keys():
            del os.environ[name]
        os.environ.update(setup.environment.items() - os.environ.items())
        copies = copies_of(setup)
        distinct, policies, audits = {copy.structure_id: copy for copy in copies}, {}, []
        for structure_id, copy in distinct.items():
            replica = self._replicas.find(structure_id, distinct)
            loaded = replica.renew(attach(copy.block))
            for (_, generator), state in zip(loaded.generators, copy.generator_states, strict=True):
                if state is not None:
                    generators.set_state(generator, state)
            policies[structure_id] = loaded.policy
            if must_audit or self._replicas.auditor.is_due(replica.name):
                audits.append(changes.Audit(loaded.policy, with_streams=True))
        chosen = [policies[copy.structure_id] for copy in copies]
        with contextlib.ExitStack() as stack:
            for applied in setup.settings:
                stack.enter_context(applied())
            self.server.use(chosen if isinstance(setup.policy, list) else chosen[0], replica.interaction)
            for cohort, state in zip(self.server.cohorts, states, strict=True):
                cohort.restore(state)
            self.server.begin_call()
            yield audits


class TrialJob(NamedTuple):
    """The job that puts the parent's last questions to the copy."""

    setup: PolicySetup
    states: list[CohortState]
    questions: Any  # one `Asked` for each cohort
    must_audit: bool

    def run(self, service: InferenceService) -> tuple[list[np.ndarray], list[str]]:
        """Return the answers, and what the copy has changed in itself."""
        with service.acting(self.setup, self.states, self.must_audit) as audits:
            answers = service.server.answer_on_trial(self.questions)
        return answers, changes.changed_in(audits)


class BatchReply(NamedTuple):
    """What the parent takes over after a batch."""

    states: list[CohortState]
    passes: list[tuple[float, int]]
    changed: list[str]  # what the copy has changed in itself


class BatchJob(NamedTuple):
    """Answers `workers` until they have left."""

    setup: PolicySetup
    states: list[CohortState]
    lanes: list[MailboxAddress]
    workers: list[int]

    def run(self, service: InferenceService) -> BatchReply:
        server = service.server
        service.open(self.lanes)
        server.passes.clear()
        with service.acting(self.setup, self.states) as audits:
            server.serve(self.workers)
        states = [cohort.state() for cohort in server.cohorts]
        return BatchReply(states, list(server.passes), changes.changed_in(audits))
