"""`state_dict` and `load_state_dict`. Every key in this module is part of the stored format."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from mprunner import arguments, pickling, seeds
from mprunner.engine.blueprint import Assignment
from mprunner.engine.collector import Collector, Counts
from mprunner.engine.order import Effect, Order, Report
from mprunner.engine.runner import Runner
from mprunner.engine.worker import Worker
from mprunner.envs import adapters, state
from mprunner.workers.service import Job

FORMAT = 1


class SavedRunner(NamedTuple):
    data: bytes  # its envs, running episodes, random streams and hidden state
    reasons: list[str]  # why any of its envs are missing from that


class Save(NamedTuple):
    def run(self, worker: Worker) -> list[SavedRunner]:
        return [_save_runner(runner) for runner in worker.runners]


def _save_runner(runner: Runner) -> SavedRunner:
    runner.activate()
    group, hidden, envs, reasons = runner.group, runner.local.hidden, [], []
    for at, env in enumerate(group.envs):
        try:
            envs.append(group.on_env(at, state.save, env))
        except state.Unsaveable as reason:
            envs.append(b"")
            reasons.append(str(reason))
    saved = {
        "makes": [state.make_of(env) for env in group.envs],
        "envs": envs,
        "group": group.state(),
        "memory": (hidden.axes, hidden.leaves),
        "streams": runner.rng.state(),
    }
    return SavedRunner(pickling.dumps(saved), reasons)


class Load(NamedTuple):
    """An env that is missing from the state gets its `assignments`, and starts a new episode with its seed."""

    runners: list[bytes]
    seeds: list[int]  # for this worker's envs
    assignments: list[Assignment]

    def run(self, worker: Worker) -> Report[None]:
        for position, (runner, data) in enumerate(zip(worker.runners, self.runners, strict=True)):
            group = runner.group
            missing = _load_runner(runner, pickling.loads(data))
            numbers = {group.offset + at for at in missing}
            for assignment in self.assignments if missing else ():
                if assignment.env in numbers:
                    worker.assign(assignment)
            if missing:
                group.restart_unsaved(missing, self.seeds[position * group.width : (position + 1) * group.width])
        return Report(worker.ended(), None)


def _load_runner(runner: Runner, saved: dict[str, Any]) -> list[int]:
    """Returns the places of the envs that are missing from `saved`."""
    runner.activate()
    group, hidden = runner.group, runner.local.hidden
    makes = [state.make_of(env) for env in group.envs]
    if makes != saved["makes"]:
        raise ValueError(f"state: expected envs made as {makes[0]}, found {saved['makes'][0]}")
    group.restore(saved["group"])
    hidden.axes, hidden.leaves = saved["memory"]
    for at, (env, env_state) in enumerate(zip(group.envs, saved["envs"], strict=True)):
        if env_state:
            group.on_env(at, state.load, env, env_state)
    runner.rng.restore(saved["streams"])
    return [at for at, env_state in enumerate(saved["envs"]) if not env_state]


class LoadOrder(Order[Report[None], None]):
    def __init__(self, collector: Collector, saved: Mapping[str, Any]) -> None:
        self.effect = Effect.SPENDS if saved["stale"] else Effect.RESTARTS
        self._collector, self._saved, self._counts = collector, saved, Counts(**saved["counts"])
        self._assignments = [
            Assignment(env, name, value, adapters.set_attribute) for env, name, value in saved["attributes"]
        ]
        blueprint, spare = collector.blueprint, seeds.again(saved["seeds"], "loaded", self._counts.calls)
        jobs: dict[int, Job[Worker, Report[None]]] = {}
        for worker, (share, envs) in enumerate(zip(blueprint.shares, blueprint.envs_of_worker, strict=True)):
            own = [assignment for assignment in self._assignments if assignment.env in envs]
            jobs[worker] = Load(saved["runners"][share.start : share.stop], spare[envs.start : envs.stop], own)
        super().__init__(jobs)

    def result(self) -> None:
        collector, blueprint = self._collector, self._collector.blueprint
        blueprint.seeds, collector.counts = list(self._saved["seeds"]), self._counts
        blueprint.assignments = {}
        blueprint.note(self._assignments)
        cohorts = [] if collector.central is None else collector.central.cohorts
        for cohort, (axes, leaves, streams) in zip(cohorts, pickling.loads(self._saved["central"]), strict=True):
            cohort.actor.hidden.axes, cohort.actor.hidden.leaves = axes, leaves
            cohort.rng.restore(streams)


def _shape_of(collector: Collector) -> dict[str, Any]:
    blueprint = collector.blueprint
    return {
        "n_runners": blueprint.n_runners,
        "envs_per_runner": blueprint.width,
        "native": blueprint.native,
        "max_steps": blueprint.rules.max_steps,
        "forward_passes": 0 if collector.central is None else len(collector.central.cohorts),
    }


def save(collector: Collector) -> dict[str, Any]:
    collector.catch_up()
    runners = [runner for some in collector.ask(Save()).values() for runner in some]
    if reasons := sorted({reason for runner in runners for reason in runner.reasons}):
        arguments.warn(f"state_dict: {'; '.join(reasons)}. After loading, such envs start a new seeded episode.")
    cohorts = [] if collector.central is None else collector.central.cohorts
    central = [(cohort.actor.hidden.axes, cohort.actor.hidden.leaves, cohort.rng.state()) for cohort in cohorts]
    return {
        "format": FORMAT,
        "shape": _shape_of(collector),
        "seeds": list(collector.blueprint.seeds),
        "counts": dataclasses.asdict(collector.counts),
        "stale": not collector.episodes_are_current,
        "attributes": [(one.env, one.name, one.value) for one in collector.blueprint.assignments.values()],
        "runners": [runner.data for runner in runners],
        "central": pickling.dumps(central),
    }


def load(collector: Collector, saved: Mapping[str, Any]) -> None:
    if not isinstance(saved, Mapping) or saved.get("format") != FORMAT:
        found = f"format {saved.get('format')!r}" if isinstance(saved, Mapping) else f"a {type(saved).__name__}"
        raise ValueError(f"state: expected what state_dict() returned, in format {FORMAT}, found {found}")
    for name, value in _shape_of(collector).items():
        if saved["shape"][name] != value:
            raise ValueError(f"state: expected {name}={value} as in this runner, found {saved['shape'][name]}")
    order = LoadOrder(collector, saved)
    collector.end_iteration()
    collector.run(order)
