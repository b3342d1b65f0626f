"""Checks the arguments of `MultiEpisodeRunner`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mprunner import arguments, seeds
from mprunner.arguments import MAX_ENVS
from mprunner.core.builder import DEFAULT_MAX_STEPS
from mprunner.core.collector import Collector
from mprunner.core.config import RunnerConfig, checked_worker_init
from mprunner.envs import make
from mprunner.envs.group import EpisodeConfig
from mprunner.inference.cohorts import Division
from mprunner.workers.session import Options, Session

MAX_COHORTS = 64


@dataclass(frozen=True)
class Settings:
    """The checked arguments of a `MultiEpisodeRunner`."""

    options: Options
    config: RunnerConfig
    max_bytes: int | None
    division: Division | None  # None for local inference
    ray_options: dict[str, Any]

    @classmethod
    def checked(cls, **given: Any) -> Settings:
        """Check the constructor's arguments, which are given by name. Nothing is started."""
        n_runners, width, max_steps = (
            arguments.integer(n, given[n]) for n in ("n_runners", "envs_per_runner", "max_steps")
        )
        if n_runners * width > MAX_ENVS:
            raise ValueError(f"n_runners * envs_per_runner: expected at most {MAX_ENVS}, found {n_runners * width}")
        central = arguments.choice("inference", given["inference"], ("local", "central")) == "central"
        cohorts = _cohorts(given["cohorts"], n_runners, central and given["batch"])
        n_workers = n_runners // cohorts if given["n_workers"] is None else given["n_workers"]
        options = Options.checked(
            n_runners, n_workers, *(given[n] for n in ("start_method", "daemon", "timeout", "max_restarts"))
        )
        ray = arguments.choice("backend", given["backend"], ("process", "ray")) == "ray"
        if ray and (central or options.n_workers == 0):
            raise ValueError('backend="ray": expected inference="local" and at least one worker')
        if given["resources"] is not None and not (ray and isinstance(given["resources"], Mapping)):
            raise ValueError('resources: expected a dict of Ray actor options, together with backend="ray"')
        config = RunnerConfig(
            sources=_sources(given["env_id"], n_runners * width, given["native"], max_steps),
            seeds=seeds.for_envs(given["base_seed"], n_runners * width, "base_seed"),
            spans=[range(runner * width, (runner + 1) * width) for runner in range(n_runners)],
            shares=options.shares(n_runners),
            rules=EpisodeConfig(max_steps, info_paths("info_keys", given["info_keys"])),
            backend="ray" if ray else "process" if options.n_workers else "caller",
            native=bool(given["native"]),
            worker_init=checked_worker_init(given["worker_init"]),
        )
        max_bytes = None if given["max_bytes"] is None else arguments.integer("max_bytes", given["max_bytes"])
        division = Division(n_runners, width, bool(given["batch"]), cohorts) if central else None
        return cls(options, config, max_bytes, division, dict(given["resources"] or {}))

    def start(self, session: Session) -> Collector:
        return Collector(session, self.config, self.max_bytes, self.division, self.ray_options)


def _cohorts(given: Any, n_runners: int, shares_passes: bool) -> int:
    cohorts = arguments.integer("cohorts", given)
    if cohorts > 1 and not shares_passes:
        raise ValueError(f'cohorts: expected 1 unless inference="central" and batch=True, found {cohorts}')
    if cohorts > min(n_runners, MAX_COHORTS):
        raise ValueError(f"cohorts: expected at most n_runners={n_runners} and at most {MAX_COHORTS}, found {cohorts}")
    return cohorts


def _sources(env_id: Any, n_envs: int, native: bool, max_steps: int) -> list[make.EnvSource]:
    if not isinstance(env_id, list | tuple):
        sources = [make.resolve(env_id)] * n_envs
    elif len(env_id) != n_envs:
        raise ValueError(f"env_id: expected {n_envs} entries (n_runners * envs_per_runner), found {len(env_id)}")
    else:
        sources = [make.resolve(one, f"env_id[{at}]") for at, one in enumerate(env_id)]
    if native:
        for source in {id(source): source for source in sources}.values():
            make.check_native(source, None if max_steps == DEFAULT_MAX_STEPS else max_steps)
    return sources


def info_paths(name: str, keys: Any) -> tuple[tuple[Any, ...], ...]:
    keys = () if keys is None else keys
    if not isinstance(keys, list | tuple) or not all(key and isinstance(key, str | tuple | list) for key in keys):
        raise TypeError(
            f'{name}: expected a list of keys or paths, such as ["lives", ("episode", "r")], found {keys!r}'
        )
    return tuple(dict.fromkeys((key,) if isinstance(key, str) else tuple(key) for key in keys))
