"""The *deputy*: a process that answers for central inference with a copy of the policy, while the user learns.

A thread would share the GIL and the global random generators with the user's code. A process has its own, so the
copy draws exactly what the policy would have drawn in the parent. The parent remains the owner of all that lasts:
each shift takes the hidden state and the random streams along, and brings them back.

This module has the parent's side, and `shift` the deputy's.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mprunner import pickling
from mprunner.engine import shift
from mprunner.engine.answering import Answering
from mprunner.engine.rng import borrowing_globals
from mprunner.errors import ClosedError
from mprunner.policy import changes, jax_parts, torch_settings
from mprunner.policy.calling import Policy
from mprunner.policy.publish import Publisher
from mprunner.policy.snapshot import contents_of
from mprunner.shm import Ring
from mprunner.workers.call import Call, raise_first
from mprunner.workers.mailbox import Mailbox
from mprunner.workers.pool import TICK, Pool
from mprunner.workers.service import LOST
from mprunner.workers.session import Options, Session

_NAME = "the process that acts for stream()"


class Deputy:
    """`try_out` a policy, and then `begin` each batch that the user should not have to wait for."""

    def __init__(self, answering: Answering, workers: Pool, lanes: list[Mailbox]) -> None:
        self._answering, self._workers, self._lanes = answering, workers, lanes
        self._session: Session | None = None
        self._ring: Ring | None = None
        self._publishers: dict[int, Publisher] = {}  # by place in a list of policies
        self._duty: tuple[shift.Duty, object] | None = None  # of the batch in flight, and the memory that it names
        self._call: Call[shift.ShiftReport] | None = None

    @property
    def is_on_duty(self) -> bool:
        return self._duty is not None

    @contextlib.contextmanager
    def try_out(self, policy: Any, start_method: str) -> Iterator[None]:
        """Around batches that the parent answers. Unless a copy would have done the same, it warns and never acts."""
        with pickling.own_modules_by_value():
            audits = [changes.Audit(Policy(one), with_streams=True) for one in _distinct(policy).values()]
        yield
        with pickling.own_modules_by_value():
            changed = [name for audit in audits for name in audit.changed()]
        if changed:
            self._give_up(_changes_itself(changed))
            return
        try:
            self._start(policy, start_method)
            problem = self._rehearse(policy)
        except ClosedError:
            raise
        except Exception as error:
            problem = f"a copy of the policy cannot act in another process ({type(error).__name__}: {error})"
        if problem is not None:
            self._give_up(problem)

    def _start(self, policy: Any, start_method: str) -> None:
        if jax_parts.is_held_by(policy) and not jax_parts.runs_on_cpu():
            raise TypeError("JAX keeps its device for one process")
        # A fork of a process that has used a device, or JAX, cannot use it.
        must_spawn = jax_parts.is_held_by(policy) or torch_settings.is_on_device(policy)
        options = Options.checked(1, 1, "spawn" if must_spawn else start_method, True, None)
        answering = self._answering
        recipe = functools.partial(shift.Office, answering.schema, answering.division, answering.shares)
        self._session = Session(options, [_NAME], lambda *_: recipe)
        self._session.start(shift.__name__)
        self._ring = Ring(self._session.catalog)
        for lane in self._lanes:
            self._session.catalog.add(lane.segment)

    def _rehearse(self, policy: Any) -> str | None:
        """Put the last questions to both. Returns what is amiss."""
        answering, (duty, keep) = self._answering, self._duty_for(policy)
        questions, states = answering.last_questions(), [cohort.state() for cohort in answering.cohorts]
        call = self._pool.submit(0, shift.Rehearsal(duty, states, pickling.ByValue(questions, "observations")), keep)
        first, second = (borrowing_globals(answering.rehearse, questions) for _ in range(2))
        self._wait(call, ())
        assert call.value is not LOST
        # What the policy itself does not repeat, such as a time among its extras, says nothing about the copy.
        columns = itertools.zip_longest(*(map(_bits, answer) for answer in (first, second, call.value)))
        if all(own != again or own == copied for own, again, copied in columns):
            return None
        return "a copy of the policy in another process does not give the very same numbers"

    @property
    def _pool(self) -> Pool:
        assert self._session is not None and self._session.pool is not None
        return self._session.pool

    def _duty_for(self, policy: Any) -> tuple[shift.Duty, object]:
        assert self._ring is not None
        distinct, copies, snapshots = _distinct(policy), {}, []
        with pickling.own_modules_by_value():
            for place, one in distinct.items():
                if place not in self._publishers:
                    self._publishers[place] = Publisher(self._ring, itertools.count(), as_original=True)
                snapshots.append(self._publishers[place].publish(one))
                skeleton_id, lease, _ = contents_of(snapshots[-1])
                copies[id(one)] = shift.Copy(skeleton_id, lease.block, self._publishers[place].generator_states())
        chosen = [copies[id(one)] for one in policy] if isinstance(policy, list | tuple) else copies[id(policy)]
        return shift.Duty(chosen, torch_settings.present()), snapshots

    def begin(self, policy: Any, calls: Sequence[Call[Any]]) -> bool:
        """Have a copy of `policy` as it is now answer `calls`. False if the parent must do that."""
        self._duty = None
        if self._session is None:
            return False
        try:
            self._duty = self._duty_for(policy)
        except TypeError as error:
            self._give_up(f"the policy can no longer be copied ({error})")
            return False
        self._send(calls)
        return True

    def _send(self, calls: Sequence[Call[Any]]) -> None:
        assert self._duty is not None
        (duty, keep), states = self._duty, [cohort.state() for cohort in self._answering.cohorts]
        job = shift.Shift(duty, states, [lane.address for lane in self._lanes], [call.worker for call in calls])
        self._call = self._pool.submit(0, job, keep)

    def serve(self, calls: Sequence[Call[Any]]) -> None:
        """Wait until it has answered the calls of `begin`, or else those that replace some of them."""
        if self._call is None:
            self._send(calls)
        call, self._call = self._call, None
        assert call is not None
        self._wait(call, calls)
        assert call.value is not LOST
        answering, report = self._answering, call.value
        for cohort, state in zip(answering.cohorts, report.states, strict=True):
            cohort.restore(state)
        answering.passes += report.passes
        for topic, message in report.notices.items():
            answering.notices.tell(message, topic)
        if report.changed and LOST not in self._workers.results(calls):
            self._give_up(f"{_changes_itself(report.changed)}, and what it has changed in the last batch is lost")

    def _wait(self, own: Call[Any], calls: Sequence[Call[Any]]) -> None:
        """Only the parent can tell that a worker has failed or died."""
        while not self._pool.wait([own], 1, TICK):
            self._workers.poll()
            raise_first(calls)
            for call in calls:
                for lane in self._lanes if call.done and call.value is LOST else ():
                    lane.report_gone(call.worker)
        raise_first([own])

    def _give_up(self, reason: str) -> None:
        self.dismiss()
        self._answering.notices.tell(
            f'stream: nothing overlaps, because {reason}. With inference="central" each batch is therefore collected '
            "before the one before it is handed out. The data is the same, and lag=0 would give fresher data as fast."
        )

    def dismiss(self) -> None:
        """End the process. May be called twice."""
        if self._session is not None and self._session.pool is not None:
            self._session.pool.kill()  # it has nothing to close
            self._session.abort()
        if self._ring is not None:
            self._ring.close()
        self._session = self._ring = self._duty = self._call = None
        self._publishers = {}


def _distinct(policy: Any) -> dict[int, Any]:
    """Each policy once, by a place that it has in the list."""
    listed = policy if isinstance(policy, list | tuple) else [policy]
    return {place: listed[place] for place in {id(one): place for place, one in enumerate(listed)}.values()}


def _changes_itself(names: list[str]) -> str:
    return f"the policy changes {', '.join(map(repr, names))} while it acts, which a copy cannot do for it"


def _bits(column: np.ndarray) -> Any:
    return repr(column.tolist()) if column.dtype == object else (column.shape, column.tobytes())
