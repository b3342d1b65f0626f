"""`call`, `get_attr` and `set_attr`, for runners and vector envs.

A job tries every one of its envs, also after one has raised. Otherwise the envs that share a worker
with the culprit would differ from the rest, and data would depend on the number of workers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NewType

import numpy as np

from mprunner import pickling
from mprunner.engine.blueprint import Assignment, Blueprint
from mprunner.engine.collector import Collector
from mprunner.engine.order import Order
from mprunner.engine.runner import Runner
from mprunner.engine.worker import Worker
from mprunner.envs.casting import blame
from mprunner.workers.failure import Failure
from mprunner.workers.service import decode_result, encode_result

_PLAIN = frozenset({bool, int, float, str, type(None)})


class Answers(NamedTuple):
    """What some envs returned, each copied at once, since the next env may reuse the same object."""

    values: list[Any]  # a plain value, the bytes of an array of the expected kind, or a list that holds a pickle


class ArrayKind(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


ArrayBytes = NewType("ArrayBytes", bytes)
"""Answers that were all arrays of the expected kind, end to end. Action masks are asked for on every step."""


class CallEnvs(NamedTuple):
    """Calls `function(env, name, *args, **kwargs)`."""

    function: Callable[..., Any]
    name: str
    arguments: bytes | None  # the pickle of `(args, kwargs)`. Each env gets its own copy
    envs: list[int] | None  # None for all
    expected: ArrayKind | None = None

    def run(self, worker: Worker) -> Answers | ArrayBytes:
        return self.prepare(worker)()

    def prepare(self, worker: Worker) -> Callable[[], Answers | ArrayBytes]:
        if self.envs is None:
            places = [(runner, range(len(runner.group.envs))) for runner in worker.runners]
        else:
            places = [(runner, range(at, at + 1)) for runner, at in map(worker.find, self.envs)]
        function = worker.pulse.beating(self.function if self.arguments is None else self._with_arguments)
        shape, dtype = (None, None) if self.expected is None else (self.expected.shape, np.dtype(self.expected.dtype))
        return functools.partial(_call_envs, function, self.name, places, shape, dtype)

    def _with_arguments(self, env: Any, name: str) -> Any:
        assert self.arguments is not None
        args, kwargs = pickling.loads(self.arguments)
        return self.function(env, name, *args, **kwargs)


def _call_envs(
    function: Callable[[Any, str], Any], name: str, places: list[tuple[Runner, range]], shape: Any, dtype: Any
) -> Answers | ArrayBytes:
    values: list[Any] = []
    errors, all_expected = [], True
    for runner, some in places:
        runner.activate()
        envs = runner.group.envs
        for at in some:
            try:
                value = function(envs[at], name)
                if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
                    values.append(value.tobytes())
                else:
                    all_expected = False
                    values.append(value if type(value) in _PLAIN else [encode_result(value)])
            except Exception as error:
                blame(error, f"env {runner.group.offset + at}")
                errors.append(error)
    if errors:
        raise errors.pop(0)
    return ArrayBytes(b"".join(values)) if all_expected else Answers(values)


class CallOrder(Order[Answers | ArrayBytes, list[Any]]):
    """Its result has what `function(env, name, *args, **kwargs)` returned for each of `envs`, or for all."""

    may_deliver = False

    def __init__(
        self,
        collector: Collector,
        envs: Sequence[int] | None,
        function: Callable[..., Any],
        name: str,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        """`function` must be importable, as it is pickled by name."""
        data = pickling.ByValue((args, kwargs or {}), "args and kwargs").data if args or kwargs else None
        self._names, self.job = collector.pool.names, CallEnvs(function, name, data, None)
        self._positions: dict[int, list[int]] | None = None
        self._rows = np.empty(0)  # like all the arrays that the job expects, stacked
        if envs is None:
            super().__init__(self.job)
        else:
            self._positions = _positions(collector.blueprint, envs)
            chosen = {worker: [envs[at] for at in some] for worker, some in self._positions.items()}
            super().__init__({worker: self.job._replace(envs=some) for worker, some in chosen.items()})

    def expect(self, values: list[Any]) -> None:
        """Make ready to be run again on all envs, which gave `values` the last time."""
        like = values[0]
        if type(like) is np.ndarray and like.ndim and like.size and like.dtype.kind in "biuf":
            self.jobs = self.job = self.job._replace(expected=ArrayKind(like.shape, like.dtype.str))
            self._rows = np.empty((len(values), *like.shape), like.dtype)

    def result(self) -> list[Any]:
        replies = self.replies.values()
        if Answers not in map(type, replies) and replies:
            rows = np.ndarray(self._rows.shape, self._rows.dtype, bytearray().join(replies))  # type: ignore[arg-type]
            return list(map(rows.__getitem__, range(len(rows))))
        values = [value for worker, reply in self.replies.items() for value in self._read(worker, reply)]
        if self._positions is None:
            return values
        by_position = dict(zip([at for some in self._positions.values() for at in some], values, strict=True))
        return [by_position[at] for at in range(len(values))]

    def _read(self, worker: int, reply: Answers | ArrayBytes) -> Iterator[Any]:
        for value in reply.values if isinstance(reply, Answers) else [reply]:
            if isinstance(value, bytes):
                yield from np.frombuffer(bytearray(value), self._rows.dtype).reshape(-1, *self._rows.shape[1:])
            else:
                yield decode_result(value[0], self._names[worker]) if type(value) is list else value


def _positions(blueprint: Blueprint, envs: Sequence[int]) -> dict[int, list[int]]:
    """Where in `envs` each worker's envs are."""
    positions: dict[int, list[int]] = {}
    for position, env in enumerate(envs):
        positions.setdefault(blueprint.worker_of(env), []).append(position)
    return positions


class Assign(NamedTuple):
    assignments: list[Assignment]

    def run(self, worker: Worker) -> list[Failure | None]:
        """What each assignment raised."""
        failures: list[Failure | None] = []
        for assignment in self.assignments:
            try:
                worker.assign(assignment)
                failures.append(None)
            except Exception as error:
                failures.append(Failure.of(error))
        return failures


class AssignOrder(Order[list[Failure | None], None]):
    """Notes the values that envs took, for their replacements, and then raises the first error."""

    must_outlast_restart = True  # a replacement that was built meanwhile did not get the values

    def __init__(self, collector: Collector, assignments: list[Assignment]) -> None:
        self._collector, self._assignments = collector, assignments
        self._positions = _positions(collector.blueprint, [assignment.env for assignment in assignments])
        jobs = {worker: Assign([assignments[at] for at in some]) for worker, some in self._positions.items()}
        super().__init__(jobs)

    def result(self) -> None:
        failures: dict[int, Failure] = {}
        for worker, positions in self._positions.items():
            failures |= {at: one for at, one in zip(positions, self.replies[worker], strict=True) if one is not None}
        blueprint = self._collector.blueprint
        blueprint.note(one for at, one in enumerate(self._assignments) if at not in failures)
        if failures:
            first = min(failures)
            raise failures[first].rebuild(self._collector.pool.names[blueprint.worker_of(self._assignments[first].env)])


def assign(
    collector: Collector,
    setter: Callable[[Any, str, Any], object],
    name: str,
    envs: Sequence[int],
    values: Sequence[Any],
) -> None:
    """Call `setter(env, name, value)` for each of `envs` and its value."""
    pickles = {id(value): value for value in values}
    pickles = {key: pickling.ByValue(value, "values").data for key, value in pickles.items()}
    assignments = [Assignment(env, name, pickles[id(value)], setter) for env, value in zip(envs, values, strict=True)]
    collector.run(AssignOrder(collector, assignments))
