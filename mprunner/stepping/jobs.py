"""A worker's jobs: running its runners' work in turn, and holding the results until they are delivered."""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from mprunner.policy.calling import Decision
from mprunner.shm import Block
from mprunner.stepping import board, outbox
from mprunner.stepping.loop import Stepping, Times, resume
from mprunner.stepping.stepper import Outcome, Stepper

Token = tuple[int, int]
"""Names a job: the number of the parent's call, and the job's number within it."""

Report = tuple[dict[Any, outbox.Manifest], Any, Any]
"""A runner's `Outcome`, with manifests in place of its parts."""

Work = list[tuple[Stepper, Stepping[Outcome]]]
Describe = Callable[[Stepper, Any, outbox.Pieces], outbox.Manifest]


@dataclass(slots=True)
class _Job:
    token: Token
    work: Work
    describe: Describe
    outcomes: list[Any]
    waiting: dict[int, tuple[Any, float]] = field(default_factory=dict)  # by position: observations, and since when
    latencies: collections.deque[tuple[int, float]] | None = None


class Jobs:
    """`start` and `answer` return a `Report` for each runner, or a `board.Asking` if some wait for the parent."""

    def __init__(self, steppers: list[Stepper], on_streams: Callable[..., Any], holds: bool) -> None:
        """`on_streams(streams, function, *args)` calls a function on a runner's random streams."""
        self._steppers, self._on_streams, self._holds = steppers, on_streams, holds
        self._held: dict[Token, dict[Any, outbox.Pieces]] = {}
        self._open: _Job | None = None
        self._call = -1

    def start(self, token: Token, work: Work, describe: Describe) -> Any:
        if token[0] != self._call:
            self._call = token[0]
            self._held.clear()
            for stepper in self._steppers:
                stepper.times = Times()
        self._open = job = _Job(token, work, describe, [None] * len(work))
        for position in range(len(work)):
            self._resume(job, position, None)
        return self._reply(job, None)

    def answer(self, token: Token, questions: Block | None, answers: board.Answers | None) -> Any:
        """Carry a job on with the parent's decisions, if any. None if a restart has lost the job."""
        job = self._open
        if job is None or job.token != token:
            return None
        if answers is not None:
            job.latencies, now = job.latencies or collections.deque(maxlen=board.SAMPLES), perf_counter()
            for position in list(job.waiting):
                group = job.work[position][0].group
                job.latencies.append((group.offset, now - job.waiting.pop(position)[1]))
                self._resume(job, position, board.read_answer(answers, group))
        return self._reply(job, questions)

    def deliver(self, token: Token, moves: list[outbox.Move], release: bool) -> bool:
        """Put a job's columns where the parent wants them. False if a restart has lost them."""
        parts = self._held.pop(token, None) if release else self._held.get(token)
        if parts is not None:
            outbox.deliver(parts, moves)
        return parts is not None

    def _resume(self, job: _Job, position: int, decision: Decision | None) -> None:
        stepper, work = job.work[position]
        try:
            finished, value = self._on_streams(stepper.streams, resume, work, decision)
        finally:
            stepper.streams.take_back()
        if finished:
            job.outcomes[position] = value
        else:
            job.waiting[position] = (value, perf_counter())

    def _reply(self, job: _Job, questions: Block | None) -> Any:
        if job.waiting:
            return board.ask(questions, [(job.work[at][0].group, obs) for at, (obs, _) in job.waiting.items()])
        self._open = None
        reports: list[Report] = []
        for position, outcome in enumerate(job.outcomes):
            manifests = {}
            for name, pieces in outcome.parts.items():
                manifests[name] = job.describe(job.work[position][0], name, pieces)
                if self._holds:
                    self._held.setdefault(job.token, {})[position, name] = pieces
            reports.append((manifests, outcome.episodes, outcome.facts))
        return board.Finished(reports, list(job.latencies)) if job.latencies else reports
