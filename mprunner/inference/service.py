"""What runs inside an `InferenceProcess`: copies of the policy, which answer the workers."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from mprunner.inference.cohorts import CohortState, Division
from mprunner.inference.server import InferenceServer
from mprunner.policy.own_changes import Changes
from mprunner.policy.replica import Replicas
from mprunner.policy.structure import LoadedPolicy
from mprunner.serialize import generators
from mprunner.shm import ShmHandle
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
    def acting(self, setup: PolicySetup, states: list[CohortState]) -> Iterator[dict[int, CopyReport]]:
        """Act under the parent's settings and from its states. At the end, what it yields has each copy's report."""
        for name in os.environ.keys() - setup.environment.keys():
            del os.environ[name]
        os.environ.update(setup.environment.items() - os.environ.items())
        listed = setup.policy if isinstance(setup.policy, list) else [setup.policy]
        copies = {copy.structure_id: copy for copy in listed}
        replicas = {structure_id: self._replicas.find(structure_id, copies) for structure_id in copies}
        loaded = {key: replica.renew(copies[key].block) for key, replica in replicas.items()}
        reports: dict[int, CopyReport] = {}
        with contextlib.ExitStack() as stack:
            for key, replica in replicas.items():
                stack.callback(replica.finish, False)
                replica.begin(keeps=True)
                for (_, generator), state in zip(loaded[key].generators, copies[key].generator_states, strict=True):
                    if state is not None:
                        generators.set_state(generator, state)
            for applied in setup.settings:
                stack.enter_context(applied())
            chosen = [loaded[copy.structure_id].policy for copy in listed]
            self.server.use(chosen if isinstance(setup.policy, list) else chosen[0], replica.interaction)
            for cohort, state in zip(self.server.cohorts, states, strict=True):
                cohort.restore(state)
            self.server.begin_call()
            before = {key: _streams_of(one) for key, one in loaded.items()}
            yield reports
            for key, replica in reversed(replicas.items()):
                drawn = [generators.state_if_any(generator) for _, generator in loaded[key].generators]
                reports[key] = CopyReport(
                    replica.finish(True), drawn if _streams_of(loaded[key]) != before[key] else None
                )


def _streams_of(loaded: LoadedPolicy) -> list[bytes]:
    return [generators.state_bytes(generator) for _, generator in loaded.generators]


class CopyReport(NamedTuple):
    """What a copy has done to itself in a batch."""

    changes: Changes | None
    generator_states: list[Any] | None  # if it has drawn from any of its generators


class TrialJob(NamedTuple):
    """The job that only loads and binds the copy, to show that it can be."""

    setup: PolicySetup
    states: list[CohortState]

    def run(self, service: InferenceService) -> None:
        with service.acting(self.setup, self.states):
            pass


class BatchReply(NamedTuple):
    """What the parent takes over after a batch."""

    states: list[CohortState]
    passes: list[tuple[float, int]]
    reports: dict[int, CopyReport]  # by structure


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
        with service.acting(self.setup, self.states) as reports:
            server.serve(self.workers)
        states = [cohort.state() for cohort in server.cohorts]
        return BatchReply(states, list(server.passes), reports)
