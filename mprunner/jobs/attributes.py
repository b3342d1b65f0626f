"""`call`, `get_attr` and `set_attr`, for runners and vector envs.

A job tries every one of its envs, also after one has raised. Otherwise the envs that share a worker
with the culprit would differ from the rest, and data would depend on the number of workers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
    """What some envs returned, each copied at once, since the next env may reuse the same object.

    Action masks are asked for on every step, and their bytes travel many times faster than their pickles.
    """

    values: list[Any]  # a plain value, the bytes of an array, or a list that holds a pickle
    dtype: str | None  # of all those arrays, like `shape`
    shape: tuple[int, ...]

    def read(self, worker: str) -> list[Any]:
        values, dtype, shape = self
        if dtype is not None and all([type(value) is bytes for value in values]):  # noqa: C419
            rows = np.ndarray((len(values), *shape), dtype, bytearray().join(values))
            return list(map(rows.__getitem__, range(len(values))))
        return [self._read_one(value, worker) for value in values]

    def _read_one(self, value: Any, worker: str) -> Any:
        if type(value) is bytes:
            return np.ndarray(self.shape, self.dtype, bytearray(value))
        return decode_result(value[0], worker) if type(value) is list else value


class CallEnvs(NamedTuple):
    """Calls `function(env, name, *args, **kwargs)`."""

    function: Callable[..., Any]
    name: str
    arguments: bytes | None  # the pickle of `(args, kwargs)`. Each env gets its own copy
    envs: list[int] | None  # None for all

    def run(self, worker: Worker) -> Answers:
        function, name, arguments, _ = self
        values: list[Any] = []
        errors, like = [], None
        for runner, places in self._places(worker):
            runner.activate()
            for at in places:
                try:
                    if arguments is None:
                        value = function(runner.group.envs[at], name)
                    else:
                        args, kwargs = pickling.loads(arguments)
                        value = function(runner.group.envs[at], name, *args, **kwargs)
                    if like is None and type(value) is np.ndarray and value.ndim and value.dtype.kind in "biuf":
                        like = value.dtype, value.shape
                    if type(value) is np.ndarray and (value.dtype, value.shape) == like:
                        values.append(value.tobytes())
                    else:
                        values.append(value if type(value) in _PLAIN else [encode_result(value)])
                except Exception as error:
                    blame(error, f"env {runner.group.offset + at}")
                    errors.append(error)
                worker.pulse.beat()
        if errors:
            raise errors.pop(0)
        return Answers(values, None, ()) if like is None else Answers(values, like[0].str, like[1])

    def _places(self, worker: Worker) -> list[tuple[Runner, Sequence[int]]]:
        if self.envs is None:
            return [(runner, range(len(runner.group.envs))) for runner in worker.runners]
        return [(runner, [at]) for runner, at in map(worker.find, self.envs)]


class CallOrder(Order[Answers, list[Any]]):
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
        self._names = collector.pool.names
        self._positions = None if envs is None else _positions(collector.blueprint, envs)
        if envs is None or self._positions is None:
            super().__init__(CallEnvs(function, name, data, None))
        else:
            chosen = {worker: [envs[at] for at in some] for worker, some in self._positions.items()}
            super().__init__({worker: CallEnvs(function, name, data, some) for worker, some in chosen.items()})

    def result(self) -> list[Any]:
        values = [value for worker, reply in self.replies.items() for value in reply.read(self._names[worker])]
        if self._positions is None:
            return values
        by_position = dict(zip([at for some in self._positions.values() for at in some], values, strict=True))
        return [by_position[at] for at in range(len(values))]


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
