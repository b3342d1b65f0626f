"""The calls that reach envs without collecting: resets, attributes and methods."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from mprunner import arguments, seeds
from mprunner.calls.team import Team
from mprunner.pickling import ByValue


def reset(team: Team, env: int | None, seed: Any, options: Any) -> None:
    blueprint = team.blueprint
    if not (options is None or isinstance(options, Mapping)):
        raise TypeError(f"options: expected a dict, found {options!r:.80}")
    if env is not None:
        _reset_one(team, arguments.index("env_id", env, team.n_envs), seed, options)
    elif seed is not None:
        fresh = seeds.for_envs(seed, team.n_envs, "seed")
        team.close_iteration()
        blueprint.seeds, team.counts = fresh, dict.fromkeys(team.counts, 0)
        team.reset_all(fresh, options)
    else:
        team.close_iteration()
        team.reset_all(team.renewed_seeds() if team.stale else None, options)


def _reset_one(team: Team, env: int, seed: Any, options: Any) -> None:
    if team.blueprint.native:
        raise TypeError("reset(env_id): a native env resets all its envs together; call reset()")
    given = None if seed is None else [arguments.integer("seed", seed, 0)]
    shipped = None if options is None else ByValue(options, "options")
    team.prepare()
    worker, team.stale = team.blueprint.worker_of(env), True
    (done,) = team.pool.results([team.pool.submit(worker, "reset_one", env, given, shipped)])
    team.done[team.blueprint.envs_of(worker)], team.stale = done, False


def on_envs(team: Team, verb: str, envs: Any, name: str, value: Any) -> list[Any]:
    """Get, set or call `name` on `envs`, and return the results in their order."""
    blueprint = team.blueprint
    if not isinstance(name, str):
        raise TypeError(f"name: expected an attribute's name, found {name!r}")
    if verb == "call" and name in ("step", "reset", "close"):
        raise ValueError(f"call({name!r}) would change the envs behind the runner's back; use the runner's own methods")
    if blueprint.native and envs is not None:
        raise TypeError("envs: a native env is one object, so leave envs out to reach each runner's")
    listed = range(0, team.n_envs, blueprint.width if blueprint.native else 1) if envs is None else envs
    chosen = [
        arguments.index("envs", env, team.n_envs) for env in (listed if isinstance(listed, Iterable) else [listed])
    ]
    if verb == "set" and isinstance(value, list):
        if len(value) != len(chosen):
            raise ValueError(
                f"values: expected {len(chosen)}, one per env, found {len(value)}. To give each env a list, repeat it"
            )
        pickles = [ByValue(one, "values").data for one in value]
    else:
        pickles = [ByValue(value, "values" if verb == "set" else "args and kwargs").data] * len(chosen)
    team.cancel_abandoned()
    positions: dict[int, list[int]] = {}
    for position, env in enumerate(chosen):
        positions.setdefault(blueprint.worker_of(env), []).append(position)
    calls = [
        team.pool.submit(worker, "on_envs", verb, [chosen[at] for at in some], name, [pickles[at] for at in some])
        for worker, some in positions.items()
    ]
    results: dict[int, Any] = {}
    for some, values in zip(positions.values(), team.pool.results(calls), strict=True):
        results.update(zip(some, values, strict=True))
    if verb == "set":
        blueprint.attributes |= {(env, name): data for env, data in zip(chosen, pickles, strict=True)}
        team.probed.clear()
    return [results[position] for position in range(len(chosen))]


def remembering(team: Team) -> str | None:
    """The layer of the env, if any, whose seeded reset does not forget its past. Looked for once."""
    if not team.probed:
        team.close_iteration()
        team.stale = True
        team.probed += team.pool.results([team.pool.submit(0, "remembering", team.blueprint.seeds[0] % 2**31)])
    return team.probed[0]
