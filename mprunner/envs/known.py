"""Wrappers of other libraries whose habits matter here. They are known by type, and none is imported for that."""

from __future__ import annotations

from typing import Any

from mprunner.envs import wrappers
from mprunner.libraries import loaded_types

_REMEMBERING = (
    ("gymnasium.wrappers.stateful_observation", "NormalizeObservation"),
    ("gymnasium.wrappers.stateful_reward", "NormalizeReward"),
    ("gymnasium.wrappers.vector.stateful_observation", "NormalizeObservation"),
    ("gymnasium.wrappers.vector.stateful_reward", "NormalizeReward"),
    ("gym.wrappers.normalize", "NormalizeObservation"),
    ("gym.wrappers.normalize", "NormalizeReward"),
)
ONE_LIFE = ("stable_baselines3.common.atari_wrappers", "EpisodicLifeEnv")
_RECORDING = (("gymnasium.wrappers.rendering", "RecordVideo"), ("gym.wrappers.record_video", "RecordVideo"))
SB3_MONITOR = ("stable_baselines3.common.monitor", "Monitor")


def remembering(env: Any, with_lives: bool) -> str | None:
    """The class name of a layer that carries something from one episode to the next, through a seeded reset."""
    kinds = loaded_types(*_REMEMBERING, *[ONE_LIFE] * with_lives)
    for layer in reversed(wrappers.layers(env)):
        if isinstance(layer, kinds) and getattr(layer, "update_running_mean", True):
            return type(layer).__name__
    return None


def cutting_scores(env: Any) -> list[str]:
    """The settings by which an EnvPool reports single lives or clipped rewards."""
    core = getattr(env, "unwrapped", env)
    return [name for name in ("episodic_life", "reward_clip") if is_envpool(core) and core.config.get(name)]


def is_envpool(env: Any) -> bool:
    return isinstance(env, loaded_types(("envpool.python.envpool", "EnvPoolMixin")))


def reset_has_side_effects(envs: list[Any]) -> bool:
    """Whether a layer records a video of each reset, or refuses one before its episode has ended."""
    recording, monitor = loaded_types(*_RECORDING), loaded_types(SB3_MONITOR)
    layers: list[Any] = [layer for env in envs for layer in wrappers.layers(env)]
    strict = any(isinstance(layer, monitor) and not vars(layer)["allow_early_resets"] for layer in layers)
    return strict or any(isinstance(layer, recording) for layer in layers)
