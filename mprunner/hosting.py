"""The service that hosts a worker's runners, and the jobs that the parent gives it."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from mprunner import pickling
from mprunner.envs import adapters, make, probe
from mprunner.envs.group import Group, Rules, SerialGroup, blame
from mprunner.envs.native import NativeGroup
from mprunner.policy.calling import Decision
from mprunner.policy.replica import Replicas
from mprunner.runner import DEFAULT_MAX_STEPS, EpisodeRunner
from mprunner.shm import Block, Columns, attach
from mprunner.stepping import board, checkpoint, outbox
from mprunner.stepping.loop import Stepping, Times, resume
from mprunner.stepping.stepper import Outcome, Sink, Source, Stepper, stream_seed
from mprunner.stepping.streams import Streams, one_torch_thread
from mprunner.workers.objects import Objects
from mprunner.workers.pulse import Pulse

Token = tuple[int, int]
"""Names a job: the number of the parent's call, and the job's number within it."""

Report = tuple[dict[Any, outbox.Manifest], Any, Any]
"""A runner's `Outcome`, with manifests in place of its parts."""


@dataclass(frozen=True)
class Setup:
    """All that a worker needs to build its runners. Lists have one entry for each of its envs."""

    runners: range
    width: int
    sources: list[make.Source]
    seeds: list[int]
    rules: Rules
    native: bool
    place: str  # "worker", "caller" (n_workers=0) or "remote" (no shared memory)
    attributes: list[tuple[int, str, bytes]] = field(default_factory=list)  # from `set_attr`, for a restart
    registry: make.Registry | None = field(default_factory=make.Registry)


class RunnerHost(Objects):
    """A method that runs a job returns a `Report` for each runner, or with central inference a
    `board.Asking`, after which `answer` carries the job on."""

    def __init__(self, setup: Setup, pulse: Pulse) -> None:
        self._setup = setup
        self._steppers: dict[int, Stepper] = {}
        self._replicas = Replicas(len(setup.runners) + 1)
        self._held: dict[Token, dict[Any, outbox.Pieces]] = {}
        self._job: _Job | None = None
        self._call = -1
        super().__init__({index: functools.partial(self._build, index, pulse) for index in setup.runners}, pulse)
        for env, name, value in setup.attributes:
            self.on_envs("set", [env], name, [value])

    def _build(self, index: int, pulse: Pulse) -> EpisodeRunner:
        setup = self._setup
        mine = slice((index - setup.runners.start) * setup.width, (index + 1 - setup.runners.start) * setup.width)
        seeds = setup.seeds[mine]
        streams = Streams(stream_seed(seeds, index))
        with self._using(streams), contextlib.ExitStack() as on_error:
            group = self._make_group(index * setup.width, setup.sources[mine], pulse, on_error)
            stepper = self._steppers[index] = Stepper(group, streams, self._replicas, pulse)
            stepper.reseed(seeds, index, [None] * setup.width)
            on_error.pop_all()
        return EpisodeRunner._around(stepper)

    def _make_group(
        self, offset: int, sources: list[make.Source], pulse: Pulse, on_error: contextlib.ExitStack
    ) -> Group:
        setup, envs = self._setup, []
        limit = None if setup.rules.max_steps == DEFAULT_MAX_STEPS else setup.rules.max_steps
        for at, source in enumerate(sources[:1] if setup.native else sources, offset):
            try:
                envs.append(make.make_native(source, setup.width, limit) if setup.native else make.make(source))
            except Exception as error:
                blame(error, f"env {at}")
                raise
            on_error.callback(_close_quietly, envs[-1])
            pulse.beat()
        if setup.native:
            return NativeGroup(envs[0], offset, setup.rules, pulse.beating)
        return SerialGroup(envs, offset, setup.rules, pulse.beating)

    def _blame(self, error: Exception, index: int) -> None:
        """Groups name the very env."""

    def _using(self, streams: Streams) -> contextlib.AbstractContextManager[Any]:
        if self._setup.place != "caller":
            streams.activate()
            return _NOTHING
        stack = contextlib.ExitStack()
        stack.enter_context(streams.borrowed())
        stack.enter_context(one_torch_thread())
        return stack

    # What the parent asks between jobs

    def describe(self) -> list[tuple[Any, Any, bytes | None]]:
        """Each runner's codecs, and its first env's spec."""
        groups = [stepper.group for stepper in self._steppers.values()]
        return [(group.observations, group.actions, adapters.spec_of(group.envs[0])) for group in groups]

    def done(self) -> list[bool]:
        return [done for stepper in self._steppers.values() for done in stepper.group.done]

    def stats(self, duration: float) -> list[dict[str, Any]]:
        return [stats for stepper in self._steppers.values() for stats in stepper.stats(duration)]

    def reset(self, env: int | None, seeds: list[int] | None, options: Any) -> list[bool]:
        """Reset one env or, with None, all. Seeds for all start the runners' streams over too."""
        width = self._setup.width
        for position, (index, stepper) in enumerate(self._steppers.items()):
            if env is None or env // width == index:
                with self._using(stepper.streams):
                    if env is not None:
                        stepper.group.reset([env % width], seeds, [options])
                    elif seeds is None:
                        stepper.group.reset(range(width), None, [options] * width)
                    else:
                        stepper.reseed(seeds[position * width :][:width], index, [options] * width)
        return self.done()

    def on_envs(self, verb: str, envs: list[int], name: str, values: Sequence[bytes]) -> list[Any]:
        """Get, set or call an attribute of each of `envs`, with one pickle of `values` for each."""
        results = []
        for env, value in zip(envs, values, strict=True):
            stepper, at = self._steppers[env // self._setup.width], env % self._setup.width
            with self._using(stepper.streams):
                target = stepper.group.envs[0 if self._setup.native else at]
                results.append(stepper.group.on_env(at, adapters.access, target, verb, name, pickling.loads(value)))
            self._pulse.beat()
        return results

    def remembering(self, seed: int) -> str | None:
        """The name of a layer of the first env whose seeded reset does not forget its past."""
        stepper = next(iter(self._steppers.values()))
        with self._using(stepper.streams):
            restart = functools.partial(stepper.streams.reseed, seed)
            return stepper.group.on_env(0, probe.remembering, stepper.group.envs[0], seed, restart, self._pulse.beat)  # type: ignore[no-any-return]

    def save(self) -> list[tuple[bytes, list[str]]]:
        return [checkpoint.save(stepper) for stepper in self._steppers.values()]

    def load(self, states: list[bytes], seeds: list[int]) -> list[bool]:
        width = self._setup.width
        for position, (stepper, state) in enumerate(zip(self._steppers.values(), states, strict=True)):
            with self._using(stepper.streams):
                checkpoint.load(stepper, state, seeds[position * width :][:width])
        return self.done()

    # Jobs. `sources` has one entry for each of this worker's runners.

    def rollout(self, token: Token, sources: list[Source], steps: int, kind: int, block: Block | None) -> Any:
        shared = None if block is None else attach(block)

        def describe(stepper: Stepper, name: Any, pieces: outbox.Pieces) -> outbox.Manifest:
            mine = slice(stepper.group.offset, stepper.group.offset + stepper.group.width)
            if name == "steps":
                return outbox.manifest(pieces, 2, shared is None, shared, (slice(None), mine))
            return outbox.manifest(pieces, 1, shared is None, shared if name == "state" else None, mine)

        pairs = zip(self._steppers.values(), sources, strict=True)
        return self._run(token, [(s, s.rollout(source, steps, kind, shared)) for s, source in pairs], describe)

    def collect(
        self, token: Token, sources: list[Source], steps: int | None, block: Block | None, budget: int | None, fps: Any
    ) -> Any:
        shared: Columns | None = None if block is None else attach(block)

        def describe(stepper: Stepper, at: int, pieces: outbox.Pieces) -> outbox.Manifest:
            return outbox.manifest(pieces, 1, self._setup.place == "remote", shared, stepper.group.offset + at)

        pairs = zip(self._steppers.values(), sources, strict=True)
        return self._run(token, [(s, s.collect(source, steps, shared, budget, fps)) for s, source in pairs], describe)

    def fill(self, token: Token, sources: list[Source], steps: int, sink: Sink) -> Any:
        pairs = zip(self._steppers.values(), sources, strict=True)
        return self._run(token, [(s, s.fill(source, steps, sink)) for s, source in pairs], self._describe_rows)

    def episodes(self, token: Token, blocks: list[tuple[int, Source, tuple[Any, ...]]], budget: int | None) -> Any:
        """Each block names its runner. Central inference gives a runner at most one."""
        steppers = self._steppers
        work = [(steppers[index], steppers[index].episodes(source, *block, budget)) for index, source, block in blocks]
        return self._run(token, work, self._describe_rows)

    def _describe_rows(self, stepper: Stepper, name: Any, pieces: outbox.Pieces) -> outbox.Manifest:
        return outbox.manifest(pieces, 1, self._setup.place == "remote")

    def _run(self, token: Token, work: list[tuple[Stepper, Stepping[Outcome]]], describe: Callable[..., Any]) -> Any:
        if token[0] != self._call:
            self._call = token[0]
            self._held.clear()
            for stepper in self._steppers.values():
                stepper.times = Times()
        self._job = job = _Job(token, work, describe, [None] * len(work), {})
        for position in range(len(work)):
            self._resume(job, position, None)
        return self._reply(job, None)

    def answer(self, token: Token, questions: Block | None, answers: board.Answers | None) -> Any:
        """Carry a job on with the parent's decisions, if any. None if a restart has lost the job."""
        job = self._job
        if job is None or job.token != token:
            return None
        latencies = []
        for position in list(job.waiting) if answers is not None else ():
            assert answers is not None
            decision = board.read_answer(answers, job.work[position][0].group)
            latencies.append((job.work[position][0].group.offset, perf_counter() - job.waiting.pop(position)[1]))
            self._resume(job, position, decision)
        job.latencies += latencies
        return self._reply(job, questions)

    def _resume(self, job: _Job, position: int, decision: Decision | None) -> None:
        stepper, work = job.work[position]
        with self._using(stepper.streams):
            try:
                finished, value = resume(work, decision)
            finally:
                stepper.streams.take_back()
        if finished:
            job.outcomes[position] = value
        else:
            job.waiting[position] = (value, perf_counter())

    def _reply(self, job: _Job, questions: Block | None) -> Any:
        if job.waiting:
            return board.ask(questions, [(job.work[at][0].group, obs) for at, (obs, _) in job.waiting.items()])
        self._job, reports, held = None, [], {}
        for position, ((stepper, _), outcome) in enumerate(zip(job.work, job.outcomes, strict=True)):
            manifests = {name: job.describe(stepper, name, pieces) for name, pieces in outcome.parts.items()}
            held |= {(position, name): pieces for name, pieces in outcome.parts.items()}
            reports.append((manifests, outcome.episodes, outcome.facts))
        if held and self._setup.place != "remote":
            self._held[job.token] = held
        return board.Finished(reports, list(job.latencies)) if job.latencies else reports

    def deliver(self, token: Token, moves: list[outbox.Move], release: bool) -> bool:
        """Put a job's columns where the parent wants them. False if a restart has lost them."""
        parts = self._held.pop(token, None) if release else self._held.get(token)
        if parts is not None:
            outbox.deliver(parts, moves)
        return parts is not None


@dataclass
class _Job:
    token: Token
    work: list[tuple[Stepper, Stepping[Outcome]]]
    describe: Callable[..., outbox.Manifest]
    outcomes: list[Any]
    waiting: dict[int, tuple[Any, float]]  # by position: the observations, and since when
    latencies: collections.deque[tuple[int, float]] = field(default_factory=lambda: collections.deque(maxlen=10_000))


_NOTHING = contextlib.nullcontext()


def _close_quietly(env: Any) -> None:
    with contextlib.suppress(Exception):
        env.close()
