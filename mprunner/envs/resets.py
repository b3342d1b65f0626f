"""What a reset does besides starting an episode, as far as the types of an env's wrappers show."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mprunner.envs import wrappers
from mprunner.envs.adapter import env_adapters


def remembering(env: Any, with_lives: bool) -> str | None:
    """Return the class name of the innermost layer that carries something through a seeded reset, or None.

    A normaliser does so. With `with_lives`, a wrapper that makes an episode of each life counts too.
    """
    adapters = env_adapters()
    for layer in reversed(wrappers.layers(env)):
        for adapter in adapters:
            if adapter.remembers_episodes(layer) or (with_lives and adapter.game_ender(layer) is not None):
                return type(layer).__name__
    return None


def reset_has_side_effects(envs: Iterable[Any]) -> bool:
    """Tell whether any of `envs` records a video of each reset, or refuses a reset before its episode has ended."""
    return any(layers_mind_resets(wrappers.layers(env)) for env in envs)


def layers_mind_resets(layers: Iterable[Any]) -> bool:
    """Tell the same as `reset_has_side_effects`, for layers that the caller has listed already."""
    adapters = env_adapters()
    return any(adapter.reset_has_side_effects(layer) for layer in layers for adapter in adapters)
