"""Looks ids up in Gymnasium's registry, to which `ale_py` adds its games only once it is imported."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

import gymnasium
from gymnasium.envs import registration

from mprunner import installing
from mprunner.envs.adapter import EnvAdapter


class GymnasiumIds(EnvAdapter):
    priority = 1  # old Gym has many of the same ids

    def find_env(self, env_id: str) -> Any:
        spec = _registered(env_id)
        if spec is None and (env_id.startswith("ALE/") or "NoFrameskip" in env_id):
            installing.require("ale_py", "atari")
            return _registered(env_id)
        return spec


class OtherAtariIds(EnvAdapter):
    """Finds an id such as `Pong-v4`, which does not show that it is an Atari game's."""

    priority = -1  # only an id that nobody else knows is worth the import

    def find_env(self, env_id: str) -> Any:
        if importlib.util.find_spec("ale_py") is None:
            return None
        importlib.import_module("ale_py")
        return _registered(env_id)


def _registered(env_id: str) -> registration.EnvSpec | None:
    """Find a spec as `gymnasium.make` does. Unlike `gymnasium.spec`, that takes an id without a version."""
    try:
        return registration._find_spec(env_id)
    except gymnasium.error.Error:
        return None
