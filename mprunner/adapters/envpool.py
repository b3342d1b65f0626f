"""Reads the settings of an EnvPool, which takes them all, and its seed too, only when it is made."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from envpool.python.envpool import EnvPoolMixin

from mprunner.envs.adapter import EnvAdapter


class EnvPool(EnvAdapter):
    def score_settings(self, env: Any) -> list[str]:
        config = _config_of(env)
        return [name for name in ("episodic_life", "reward_clip") if config.get(name)]

    def seeded_config(self, env: Any) -> Hashable:
        config = _config_of(env)
        return repr(sorted(config.items())) if config else None


def _config_of(env: Any) -> dict[str, Any]:
    """Return the settings of a pool, or an empty dict for any other env."""
    return env.config if isinstance(env, EnvPoolMixin) else {}  # type: ignore[misc]
