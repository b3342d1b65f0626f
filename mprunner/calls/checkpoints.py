"""`state_dict` and `load_state_dict`, as the parent runs them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mprunner import arguments, pickling
from mprunner import seeds as seeding
from mprunner.calls.team import Team

FORMAT = 1


def _shape_of(team: Team) -> dict[str, Any]:
    blueprint = team.blueprint
    return {
        "n_runners": team.n_runners,
        "envs_per_runner": blueprint.width,
        "native": blueprint.native,
        "max_steps": blueprint.rules.max_steps,
        "forward_passes": 0 if team.central is None else len(team.central.units),
    }


def save(team: Team) -> dict[str, Any]:
    if team.iteration_dropped:
        team.close_iteration()
    team.cancel_abandoned()
    runners = [runner for worker in team.pool.ask_all("save") for runner in worker]
    reasons = sorted({reason for _, some in runners for reason in some})
    if reasons:
        arguments.warn(f"state_dict: {'; '.join(reasons)}. After loading, such envs start a new seeded episode.")
    units = [] if team.central is None else team.central.units
    central = [(unit.memory.axes, unit.memory.leaves, unit.streams.state()) for unit in units]
    return {
        "format": FORMAT,
        "shape": _shape_of(team),
        "seeds": list(team.blueprint.seeds),
        "counts": dict(team.counts),
        "stale": team.stale,
        "attributes": [(env, name, value) for (env, name), value in team.blueprint.attributes.items()],
        "runners": [state for state, _ in runners],
        "central": pickling.dumps(central),
    }


def load(team: Team, state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        found = f"format {state.get('format')!r}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise ValueError(f"state: expected what state_dict() returned, in format {FORMAT}, found {found}")
    for name, value in _shape_of(team).items():
        if state["shape"][name] != value:
            raise ValueError(f"state: expected {name}={value} as in this runner, found {state['shape'][name]}")
    team.close_iteration()
    blueprint, pool, team.stale = team.blueprint, team.pool, True
    counts = dict(state["counts"])
    spare = seeding.again(state["seeds"], "loaded", counts["calls"])
    calls = [
        pool.submit(worker, "load", state["runners"][share.start : share.stop], spare[blueprint.envs_of(worker)])
        for worker, share in enumerate(blueprint.shares)
    ]
    team.done = [done for worker in pool.results(calls) for done in worker]
    blueprint.seeds, team.counts = list(state["seeds"]), counts
    blueprint.attributes = {(env, name): value for env, name, value in state["attributes"]}
    for unit, saved in zip(team.central.units if team.central else [], pickling.loads(state["central"]), strict=True):
        unit.memory.axes, unit.memory.leaves = saved[:2]
        unit.streams.restore(saved[2])
    team.stale = state["stale"]
