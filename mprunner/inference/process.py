"""`InferenceProcess`: a process that answers for central inference with a copy of the policy, while the user learns.

A thread would share the GIL and the global random generators with the user's code. A process has its own, so the
copy draws exactly what the policy would have drawn in the parent. The parent remains the owner of all that lasts:
each batch takes the hidden state and the random streams along, and brings them back.

This module has the parent's side, and `service` the other.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mprunner import interrupts, notices
from mprunner.errors import ClosedError, WorkerDied
from mprunner.inference import service
from mprunner.inference.server import Asked, InferenceServer
from mprunner.policy import changes
from mprunner.policy.adapter import frameworks
from mprunner.policy.calling import Policy, contents_of
from mprunner.policy.rng import borrowing_globals
from mprunner.policy.shipping import Publisher
from mprunner.serialize import own_modules, pickling, walk
from mprunner.shm import Ring
from mprunner.workers.mailbox import Mailbox
from mprunner.workers.pool import Pool
from mprunner.workers.service import LOST, Call, raise_first
from mprunner.workers.session import Options, Session
from mprunner.workers.watchdog import TICK

_NAME = "the process that acts for stream()"
_STEPS_BETWEEN_CHECKS = 64  # each costs as much as one


class InferenceProcess:
    """Answers a stream's batches in another process. `try_out` a policy, and then `begin` each batch."""

    def __init__(self, server: InferenceServer, workers: Pool, lanes: list[Mailbox]) -> None:
        self._server = server
        self._workers = workers
        self._lanes = lanes
        self._session: Session | None = None
        self._ring: Ring | None = None
        self._publishers: dict[int, Publisher] = {}  # by place in a list of policies
        self._setup: tuple[service.PolicySetup, object] | None = (
            None  # of the batch in flight, and the memory that it names
        )
        self._call: Call[service.BatchReply] | None = None
        self._questions: list[Asked] = []
        self._structures: set[int] = set()  # of the last setup
        self._unchecked_steps = 0

    @property
    def is_answering(self) -> bool:
        return self._setup is not None

    @contextlib.contextmanager
    def try_out(self, policy: Any, start_method: str) -> Iterator[None]:
        """Watch the batches that the parent answers, and warn and give up unless a copy would have done the same."""
        with own_modules.by_value():
            audits = [changes.Audit(Policy(one), with_streams=True) for one in _distinct(policy).values()]
        yield
        with own_modules.by_value():
            changed = changes.changed_in(audits)
        if changed:
            self._give_up(_changes_itself(changed))
            return
        self._questions = self._server.last_questions()
        self._check(policy, functools.partial(self._start, policy, start_method))

    def _check(
        self, policy: Any, prepare: Callable[[], None] | None = None
    ) -> tuple[service.PolicySetup, object] | None:
        """Return the setup for `policy` as it is now, or None if a copy cannot be trusted with it."""
        try:
            if prepare is not None:
                prepare()
            setup, keep = self._setup_for(policy)
            structures = {copy.structure_id for copy in service.copies_of(setup)}
            is_new, self._structures = structures != self._structures, structures
            problem = None
            if is_new or self._unchecked_steps >= _STEPS_BETWEEN_CHECKS:
                problem, self._unchecked_steps = self._compare(setup, keep, is_new), 0
        except ClosedError:
            raise
        except Exception as error:
            if interrupts.came_from_handler(error) or (prepare is None and isinstance(error, WorkerDied)):
                raise
            problem = f"a copy of the policy cannot act in another process ({type(error).__name__}: {error})"
        if problem is None:
            return setup, keep
        self._give_up(problem)
        return None

    def _start(self, policy: Any, start_method: str) -> None:
        with own_modules.by_value():
            parts = [part.value for part in walk.walk(policy)]
        answers = [framework.needs_spawn(parts) for framework in frameworks()]  # each of which may refuse
        options = Options.checked(1, 1, "spawn" if any(answers) else start_method, True, None)
        server = self._server
        recipe = functools.partial(
            service.InferenceService, server.observations, server.actions, server.division, server.shares
        )
        self._session = Session(options, [_NAME], lambda *_: recipe, notices.current())
        self._session.start(service.__name__)
        self._ring = Ring(self._session.catalog)
        for lane in self._lanes:
            self._session.catalog.add(lane.segment)

    def _compare(self, setup: service.PolicySetup, keep: object, is_new: bool) -> str | None:
        """Put the same questions to both. Returns what is amiss. `is_new` says that more than weights have changed."""
        server, questions = self._server, self._questions
        states = [cohort.state() for cohort in server.cohorts]
        job = service.TrialJob(setup, states, pickling.ByValue(questions, "observations"), is_new)
        call = self._pool.submit(0, job, keep)
        # A policy that may have begun to change itself is not asked before its copy has been.
        own = None if is_new else borrowing_globals(server.answer_on_trial, questions)
        self._wait(call, ())
        assert call.value is not LOST
        copied, changed = call.value
        if changed:
            return _changes_itself(changed)
        first = list(map(_bits, own or borrowing_globals(server.answer_on_trial, questions)))
        if first == list(map(_bits, copied)):
            return None
        # What the policy itself does not repeat, such as a time among its extras, says nothing about the copy.
        second = borrowing_globals(server.answer_on_trial, questions)
        columns = itertools.zip_longest(first, map(_bits, second), map(_bits, copied))
        if all(one != again or one == other for one, again, other in columns):
            return None
        return (
            "a copy of the policy in another process does not give the very same numbers. If it reads something that "
            "is neither an attribute nor a global of its own module, the last batches may have missed a change to that"
        )

    @property
    def _pool(self) -> Pool:
        assert self._session is not None and self._session.pool is not None
        return self._session.pool

    def _setup_for(self, policy: Any) -> tuple[service.PolicySetup, object]:
        assert self._ring is not None
        distinct, copies, snapshots = _distinct(policy), {}, []
        with own_modules.by_value():
            for place, one in distinct.items():
                if place not in self._publishers:
                    self._publishers[place] = Publisher(self._ring, itertools.count(), as_original=True)
                snapshots.append(self._publishers[place].publish(one))
                structure_id, lease, _ = contents_of(snapshots[-1])
                copies[id(one)] = service.Copy(structure_id, lease.block, self._publishers[place].generator_states())
        chosen = [copies[id(one)] for one in policy] if isinstance(policy, list | tuple) else copies[id(policy)]
        settings = list(filter(None, (framework.settings() for framework in frameworks())))
        return service.PolicySetup(chosen, settings, dict(os.environ)), snapshots

    def begin(self, policy: Any, calls: Sequence[Call[Any]], steps: int) -> bool:
        """Have a copy of `policy` as it is now answer `calls` for `steps`. False if the parent must do that."""
        self._setup = None  # first, so that its memory can serve again
        self._setup = None if self._session is None else self._check(policy)
        if self._setup is None:
            return False
        self._unchecked_steps += steps
        self._send(calls)
        return True

    def _send(self, calls: Sequence[Call[Any]]) -> None:
        assert self._setup is not None
        (setup, keep), states = self._setup, [cohort.state() for cohort in self._server.cohorts]
        job = service.BatchJob(setup, states, [lane.address for lane in self._lanes], [call.worker for call in calls])
        self._call = self._pool.submit(0, job, keep)

    def serve(self, calls: Sequence[Call[Any]]) -> None:
        """Wait until it has answered the calls of `begin`, or else those that replace some of them."""
        if self._call is None:
            self._send(calls)
        call, self._call = self._call, None
        assert call is not None
        self._wait(call, calls)
        self._pool.echo()
        assert call.value is not LOST
        server, report = self._server, call.value
        for cohort, state in zip(server.cohorts, report.states, strict=True):
            cohort.restore(state)
        server.passes += report.passes
        if report.changed and LOST not in self._workers.results(calls):
            self._give_up(f"{_changes_itself(report.changed)}, and what it has changed in the last batch is lost")

    def _wait(self, own: Call[Any], calls: Sequence[Call[Any]]) -> None:
        """Wait for the process, and meanwhile tell it of workers that have died, which only the parent can see."""
        while not self._pool.wait([own], 1, TICK):
            self._workers.poll()
            raise_first(calls)
            for call in calls:
                if call.done and call.value is LOST:
                    for lane in self._lanes:
                        lane.report_gone(call.worker)
        raise_first([own])

    def _give_up(self, reason: str) -> None:
        self.stop()
        notices.warn_once(
            f'stream: nothing overlaps, because {reason}. With inference="central" each batch is therefore collected '
            "before the one before it is handed out. lag=0 would give fresher data as fast."
        )

    def stop(self) -> None:
        """End the process. May be called twice."""
        if self._session is not None and self._session.pool is not None:
            self._session.pool.kill()  # it has nothing to close
            self._session.abort()
        if self._ring is not None:
            self._ring.close()
        self._session = self._ring = self._setup = self._call = None
        self._publishers = {}


def _distinct(policy: Any) -> dict[int, Any]:
    """Return each policy once, by an index that it has in the list."""
    listed = policy if isinstance(policy, list | tuple) else [policy]
    return {place: listed[place] for place in {id(one): place for place, one in enumerate(listed)}.values()}


def _changes_itself(names: list[str]) -> str:
    return f"the policy changes {', '.join(map(repr, names))} while it acts, which a copy cannot do for it"


def _bits(column: np.ndarray) -> Any:
    return repr(column.tolist()) if column.dtype == object else (column.shape, column.tobytes())
