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
from mprunner.engine.worker import Worker
from mprunner.workers.failure import Failure
from mprunner.workers.service import decode_result, encode_result

_PLAIN = frozenset({bool, int, float, str, type(None)})


class Answers(NamedTuple):
    """What some envs returned, each copied at once, since the next env may reuse the same object.

    Action masks are asked for on every step, and their bytes travel many times faster than their pickles.
    """

    kinds: list[str | tuple[str, tuple[int, ...]] | None]  # None for a plain value, "pickle", or a dtype and a shape
    values: list[Any]


class CallEnvs(NamedTuple):
    """Calls `function(env, name, *args, **kwargs)`."""

    function: Callable[..., Any]
    name: str
    arguments: bytes | None  # the pickle of `(args, kwargs)`. Each env gets its own copy
    envs: list[int] | None  # None for all

    def run(self, worker: Worker) -> Answers:
        answers, errors = Answers([], []), []
        places = self._places(worker)
        for runner, at in places:
            try:
                runner.activate()
                _add(answers, runner.group.on_env(at, self._call, runner.group.envs[at]))
            except Exception as error:
                errors.append(error)
            worker.pulse.beat()
        if errors:
            raise errors.pop(0)
        return answers

    def _places(self, worker: Worker) -> list[Any]:
        if self.envs is not None:
            return [worker.find(env) for env in self.envs]
        return [(runner, at) for runner in worker.runners for at in range(len(runner.group.envs))]

    def _call(self, env: Any) -> Any:
        if self.arguments is None:
            return self.function(env, self.name)
        args, kwargs = pickling.loads(self.arguments)
        return self.function(env, self.name, *args, **kwargs)


def _add(answers: Answers, value: Any) -> None:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        answers.kinds.append((value.dtype.str, value.shape))
        answers.values.append(value.tobytes())
    elif type(value) in _PLAIN:
        answers.kinds.append(None)
        answers.values.append(value)
    else:
        answers.kinds.append("pickle")
        answers.values.append(encode_result(value))


def _read(answers: Answers, worker: str) -> list[Any]:
    values = []
    for kind, value in zip(*answers, strict=True):
        if isinstance(kind, tuple):
            value = np.ndarray(kind[1], kind[0], bytearray(value))
        elif kind is not None:
            value = decode_result(value, worker)
        values.append(value)
    return values


class CallOrder(Order[Answers, list[Any]]):
    """Its result has what `function(env, name, *args, **kwargs)` returned for each of `envs`, or for all."""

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
        values = [value for worker, reply in self.replies.items() for value in _read(reply, self._names[worker])]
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
