"""The service that hosts a worker's runners, and the jobs that the parent gives it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mprunner import pickling
from mprunner.envs import adapters, make, probe
from mprunner.envs.group import Group, Rules, SerialGroup, blame
from mprunner.envs.native import NativeGroup
from mprunner.policy.replica import Replicas
from mprunner.runner import DEFAULT_MAX_STEPS, EpisodeRunner
from mprunner.shm import Block, attach
from mprunner.stepping import checkpoint, outbox
from mprunner.stepping.jobs import Jobs, Token
from mprunner.stepping.stepper import EpisodeBlock, Sink, Source, Stepper, stream_seed
from mprunner.stepping.streams import Streams, as_in_a_worker
from mprunner.workers.objects import Objects
from mprunner.workers.pulse import Pulse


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
    """Its objects are `EpisodeRunner`s, and its methods are the requests that the parent may send."""

    def __init__(self, setup: Setup, pulse: Pulse) -> None:
        self._setup, self._by_value = setup, setup.place == "remote"
        self._on_streams = as_in_a_worker if setup.place == "caller" else _in_a_worker
        self._steppers: list[Stepper] = []
        self._replicas = Replicas(len(setup.runners) + 1)
        jobs = Jobs(self._steppers, self._on_streams, holds=not self._by_value)
        self._start, self.answer, self.deliver = jobs.start, jobs.answer, jobs.deliver
        super().__init__({index: functools.partial(self._build, index, pulse) for index in setup.runners}, pulse)
        for env, name, value in setup.attributes:
            self.on_envs("set", [env], name, [value])

    def _share(self, of_envs: list[Any], position: int) -> list[Any]:
        """The entries of this worker's runner number `position`."""
        return of_envs[position * self._setup.width : (position + 1) * self._setup.width]

    def _home_of(self, env: int) -> tuple[Stepper, int]:
        return self._steppers[env // self._setup.width - self._setup.runners.start], env % self._setup.width

    def _build(self, index: int, pulse: Pulse) -> EpisodeRunner:
        setup, position = self._setup, len(self._steppers)
        seeds = self._share(setup.seeds, position)
        streams = Streams(stream_seed(seeds, index))
        with contextlib.ExitStack() as on_error:
            sources = self._share(setup.sources, position)
            group = self._on_streams(streams, _make_group, setup, index * setup.width, sources, pulse, on_error)
            self._steppers.append(stepper := Stepper(group, streams, self._replicas, pulse))
            self._on_streams(streams, stepper.reseed, seeds, index, [None] * setup.width)
            on_error.pop_all()
        return EpisodeRunner._around(stepper)

    def _blame(self, error: Exception, index: int) -> None:
        """Groups name the very env."""

    # What the parent asks between jobs

    def describe(self) -> list[tuple[Any, Any, bytes | None]]:
        """Each runner's codecs, and its first env's spec."""
        groups = [stepper.group for stepper in self._steppers]
        return [(group.observations, group.actions, adapters.spec_of(group.envs[0])) for group in groups]

    def done(self) -> list[bool]:
        return [done for stepper in self._steppers for done in stepper.group.done]

    def stats(self, duration: float) -> list[dict[str, Any]]:
        return [stats for stepper in self._steppers for stats in stepper.stats(duration)]

    def reset_one(self, env: int, seeds: list[int] | None, options: Any) -> list[bool]:
        stepper, at = self._home_of(env)
        self._on_streams(stepper.streams, stepper.group.reset, [at], seeds, [options])
        return self.done()

    def reset(self, seeds: list[int] | None, options: Any) -> None:
        """Reset every env. Seeds start the runners' streams over too."""
        each = [options] * self._setup.width
        for position, (index, stepper) in enumerate(zip(self._setup.runners, self._steppers, strict=True)):
            if seeds is None:
                self._on_streams(stepper.streams, stepper.group.reset, range(len(each)), None, each)
            else:
                self._on_streams(stepper.streams, stepper.reseed, self._share(seeds, position), index, each)

    def on_envs(self, verb: str, envs: list[int], name: str, values: Sequence[bytes]) -> list[Any]:
        """Get, set or call an attribute of each of `envs`, with one pickle of `values` for each."""
        results = []
        for env, value in zip(envs, values, strict=True):
            stepper, at = self._home_of(env)
            access = (adapters.access, stepper.group.envs[at], verb, name, pickling.loads(value))
            results.append(self._on_streams(stepper.streams, stepper.group.on_env, at, *access))
            self._pulse.beat()
        return results

    def remembering(self, seed: int) -> Any:
        """The name of a layer of the first env whose seeded reset does not forget its past, or None."""
        streams, group = self._steppers[0].streams, self._steppers[0].group
        args = (group.envs[0], seed, functools.partial(streams.reseed, seed), self._pulse.beat)
        return self._on_streams(streams, group.on_env, 0, probe.remembering, *args)

    def save(self) -> list[tuple[bytes, list[str]]]:
        return [checkpoint.save(stepper) for stepper in self._steppers]

    def load(self, states: list[bytes], seeds: list[int]) -> list[bool]:
        for position, (stepper, state) in enumerate(zip(self._steppers, states, strict=True)):
            self._on_streams(stepper.streams, checkpoint.load, stepper, state, self._share(seeds, position))
        return self.done()

    # Jobs. `sources` has one entry for each of this worker's runners.

    def rollout(self, token: Token, sources: list[Source], steps: int, kind: int, block: Block | None) -> Any:
        shared = None if block is None else attach(block)

        def describe(stepper: Stepper, name: Any, pieces: outbox.Pieces) -> outbox.Manifest:
            if name == "steps":
                return outbox.manifest(pieces, 2, self._by_value, shared, (slice(None), stepper.group.span))
            return outbox.manifest(pieces, 1, self._by_value, shared if name == "state" else None, stepper.group.span)

        pairs = zip(self._steppers, sources, strict=True)
        return self._start(token, [(s, s.rollout(source, steps, kind, shared)) for s, source in pairs], describe)

    def collect(
        self, token: Token, sources: list[Source], steps: int | None, block: Block | None, budget: int | None, fps: Any
    ) -> Any:
        shared = None if block is None else attach(block)

        def describe(stepper: Stepper, at: int, pieces: outbox.Pieces) -> outbox.Manifest:
            return outbox.manifest(pieces, 1, self._by_value, shared, stepper.group.offset + at)

        pairs = zip(self._steppers, sources, strict=True)
        return self._start(token, [(s, s.collect(source, steps, shared, budget, fps)) for s, source in pairs], describe)

    def fill(self, token: Token, sources: list[Source], steps: int, sink: Sink) -> Any:
        pairs = zip(self._steppers, sources, strict=True)
        return self._start(token, [(s, s.fill(source, steps, sink)) for s, source in pairs], self._describe_rows)

    def episodes(self, token: Token, blocks: list[tuple[int, Source, EpisodeBlock]], budget: int | None) -> Any:
        """Each block names its runner. Central inference gives a runner at most one."""
        steppers = [self._steppers[index - self._setup.runners.start] for index, _, _ in blocks]
        work = [(s, s.episodes(source, block, budget)) for s, (_, source, block) in zip(steppers, blocks, strict=True)]
        return self._start(token, work, self._describe_rows)

    def _describe_rows(self, stepper: Stepper, name: Any, pieces: outbox.Pieces) -> outbox.Manifest:
        return outbox.manifest(pieces, 1, self._by_value)


def _in_a_worker(streams: Streams, function: Callable[..., Any], /, *args: Any) -> Any:
    streams.activate()
    return function(*args)


def _make_group(
    setup: Setup, offset: int, sources: list[make.Source], pulse: Pulse, on_error: contextlib.ExitStack
) -> Group:
    envs = []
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


def _close_quietly(env: Any) -> None:
    with contextlib.suppress(Exception):
        env.close()
