"""Central inference, as the parent sees it: answering workers' observations with its own policy."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from mprunner.envs.group import blame
from mprunner.policy.agents import make_caller
from mprunner.policy.calling import Caller, Decision, Policy, is_random
from mprunner.policy.memory import Memory, arrange
from mprunner.policy.publish import Snapshot
from mprunner.shm import Catalog, Columns, Layout, Lease, Ring
from mprunner.stepping.board import SAMPLES, Asking, Finished
from mprunner.stepping.schema import Schema
from mprunner.stepping.stepper import stream_seed
from mprunner.stepping.streams import Streams
from mprunner.workers.pool import Call, Pool

PERCENTILES = (50, 75, 90, 95)


@dataclass
class _Unit:
    """Envs that share a forward pass: all of them, or one runner's."""

    envs: slice
    memory: Memory
    streams: Streams
    caller: Caller | None = None
    initial: list[np.ndarray] | None = None  # the state before this call's first step
    asking: list[slice] = field(default_factory=list)
    starting: list[int] = field(default_factory=list)


class Central:
    def __init__(self, pool: Pool, catalog: Catalog, schema: Schema, width: int, seeds: list[int], batch: bool) -> None:
        self._pool, self._schema, self._width, self._batch = pool, schema, width, batch
        self._count, self._versions = len(seeds), itertools.count()
        self._size = size = self._count if batch else width
        self.units = [_Unit(slice(at, at + size), Memory(size), Streams(0)) for at in range(0, self._count, size)]
        self.reseed(seeds)
        self._ring = Ring(catalog)
        self._questions = self._ring.lease(Layout(schema.observations.specs(("obs",), (self._count,))))
        self._questions.owner.fill(0)
        self._obs = _leaves(self._questions.columns, "obs", len(schema.observations.leaves), self._count)
        self._answers: Lease | None = None
        self._extras: dict[Any, Any] = {}
        self._passes: collections.deque[tuple[float, int]] = collections.deque(maxlen=SAMPLES)
        self._waits = [collections.deque[float](maxlen=SAMPLES) for _ in range(self._count // width)]

    def reseed(self, seeds: list[int], first_label: int = 0) -> None:
        """Start the streams over, as far as `seeds` reaches."""
        for label, unit in enumerate(self.units, first_label):
            if seeds[unit.envs]:
                unit.streams.reseed(stream_seed(seeds[unit.envs], -1 - label))

    def use(self, policy: Any) -> int:
        """Answer with `policy` itself from now on. Returns a new version, since nothing is compared."""
        listed = isinstance(policy, list | tuple)
        if listed and (self._batch or len(policy) != len(self.units) or any(map(is_random, policy))):
            raise ValueError('policy: with inference="central" a list needs batch=False and a policy for each runner')
        for unit, one in zip(self.units, policy if listed else [policy] * len(self.units), strict=True):
            if isinstance(one, Snapshot):
                raise TypeError('policy: inference="central" calls the policy itself, so pass that and no Snapshot')
            unit.caller = (
                None if is_random(one) else make_caller(Policy(one), self._schema.observations, self._schema.actions)
            )
            if unit.caller is None:
                unit.memory.begin(None, [])
        self._answers, self._extras = None, {}
        return next(self._versions)

    @property
    def initial_state(self) -> Any:
        axes = self.units[0].memory.axes
        same = zip(*(unit.initial or [] for unit in self.units), strict=False)
        return None if axes is None else arrange(axes, [np.concatenate(leaves) for leaves in same])

    def serve(self, calls: list[Call], token: Any, redo: Callable[[Sequence[int]], list[Call]]) -> dict[int, Any]:
        """Answer until every job has finished. Returns each worker's reports."""
        for unit in self.units:
            unit.initial, unit.asking, unit.starting = None, [], []
        return self.units[0].streams.run(self._serve, {call.worker: call for call in calls}, token, redo)

    def _serve(self, calls: dict[int, Call], token: Any, redo: Callable[[Sequence[int]], list[Call]]) -> dict[int, Any]:
        pool, reports, asking = self._pool, {}, []
        while calls:
            arrived = list(calls.values())
            if self._batch:
                pool.results(arrived)
            else:
                arrived = pool.ready(arrived)
            began = perf_counter()
            for call in arrived:
                reply = calls.pop(call.worker).value
                if reply is None:  # restarted half-way
                    calls[call.worker] = redo([call.worker])[0]
                elif not isinstance(reply, Asking):
                    reports[call.worker] = self._note_waits(reply)
                elif reply.groups is None:
                    calls[call.worker] = self._send(call.worker, token, None)
                else:
                    asking.append((call.worker, reply.groups))
            while asking and not (self._batch and calls):
                together = asking if self._batch else asking[:1]
                asking = asking[len(together) :]
                answers, answered = self._decide([group for _, groups in together for group in groups])
                calls |= {worker: self._send(worker, token, answers) for worker, _ in together}
                self._passes.append((perf_counter() - began, answered))
        return reports

    def _send(self, worker: int, token: Any, answers: Any) -> Call:
        keep = (self._questions, self._answers)
        return self._pool.submit(worker, "answer", token, self._questions.block, answers, keep=keep)

    def _note_waits(self, reply: Any) -> Any:
        if not isinstance(reply, Finished):
            return reply
        for first_env, seconds in reply.latencies:
            self._waits[first_env // self._width].append(seconds)
        return reply.reports

    def _decide(self, groups: list[tuple[int, list[int], Columns]]) -> tuple[Any, int]:
        units = {}
        for first, starting, inline in groups:
            unit = units[first // self._size] = self.units[first // self._size]
            base = first - unit.envs.start
            unit.asking.append(slice(base, base + self._width))
            unit.starting += [base + at for at in starting]
            for (_, at), column in inline.items():
                self._obs[at][np.equal(self._obs[at], None)] = column[0]  # type: ignore[call-overload]
                self._obs[at][first : first + self._width] = column
        inline_actions: Columns = {}
        for unit in units.values():
            self._write(unit.envs, self._forward(unit), inline_actions)
        assert self._answers is not None
        return (self._answers.block, inline_actions), len(groups) * self._width

    def _forward(self, unit: _Unit) -> Decision:
        assert unit.caller is not None
        asking, starting, unit.asking, unit.starting = unit.asking, unit.starting, [], []
        unit.streams.activate()
        try:
            if unit.initial is None:
                unit.memory.begin(unit.caller, starting)
                unit.initial = [leaf.copy() for leaf in unit.memory.leaves]
            rows = ... if len(asking) * self._width == self._size else np.r_[tuple(asking)]
            return unit.memory.decide(unit.caller, [column[unit.envs] for column in self._obs], starting, rows)
        except Exception as error:
            blame(error, f"envs {unit.envs.start}-{unit.envs.stop - 1}")
            raise

    def _write(self, envs: slice, decision: Decision, inline: Columns) -> None:
        extras = {key: ((self._count, *value.shape[1:]), value.dtype) for key, value in decision.extras.items()}
        if self._schema.agents is not None or not self._batch:  # other passes may have had others
            extras = self._extras | extras
        if self._answers is None or extras != self._extras:
            before, self._extras = {} if self._answers is None else self._answers.columns, extras
            self._answers = self._ring.lease(Layout(self._schema.actions.specs(("action",), (self._count,)) | extras))
            for key, column in self._answers.columns.items():  # other runners may have their answers already
                column[...] = before[key] if key in before and before[key].shape == column.shape else 0
        columns = self._answers.columns
        for at, value in enumerate(decision.action):
            if value.dtype == object:
                inline.setdefault(("action", at), np.empty(self._count, object))[envs] = value
            else:
                columns["action", at][envs] = value
        for key in extras:
            columns[key][envs] = decision.extras.get(key, 0)

    def latency(self) -> dict[str, Any]:
        if not self._passes:
            raise RuntimeError("latency: nothing has been measured yet; collect with a policy first")
        seconds, answered = np.array(self._passes).T
        observers = [_percentiles(np.array(waits), self._width) if waits else {} for waits in self._waits]
        return {"agent": _percentiles(seconds, answered), "observers": observers}


def _percentiles(seconds: np.ndarray, answered: Any) -> dict[str, dict[int, float]]:
    samples = {"latency": seconds, "throughput": answered / seconds}
    return {name: {p: float(np.percentile(values, p)) for p in PERCENTILES} for name, values in samples.items()}


def _leaves(columns: Columns, name: str, leaves: int, count: int) -> list[np.ndarray]:
    return [columns[name, at] if (name, at) in columns else np.empty(count, object) for at in range(leaves)]
