"""From the command line's words to an env and a runner."""

from __future__ import annotations

import functools
from typing import Any

import gymnasium

from mprunner.envs import make
from mprunner.multi import MultiEpisodeRunner
from mprunner.runner import DEFAULT_MAX_STEPS
from mprunner.workers.system import available_cores


def source(env: str, kwargs: dict[str, Any]) -> Any:
    """What a runner takes as `env_id`."""
    spec: Any = make.resolve(env, "ENV")
    return functools.partial(gymnasium.make, spec, **kwargs) if kwargs else spec


def start(
    env: str,
    env_kwargs: dict[str, Any],
    runners: int | None,
    envs_per_runner: int,
    max_steps: int | None = None,
    **more: Any,
) -> MultiEpisodeRunner:
    return MultiEpisodeRunner(
        source(env, env_kwargs),
        max_steps or DEFAULT_MAX_STEPS,
        runners or available_cores(),
        envs_per_runner=envs_per_runner,
        **more,
    )
