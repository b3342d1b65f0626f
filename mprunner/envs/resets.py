"""What a reset does besides starting an episode, as far as the types of an env's wrappers show."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from mprunner.envs import wrappers
from mprunner.envs.adapter import env_adapters


def remembering(env: Any, with_lives: bool) -> str | None:
    """Return the class name of the innermost layer that carries something through a seeded reset, or None.

    A normaliser does so. With `with_lives`, a wrapper that makes an episode of each life counts too.
    """
    questions: list[Callable[[Any], Any]] = [one.remembers_episodes for one in env_adapters("remembers_episodes")]
    if with_lives:
        questions += [one.game_ender for one in env_adapters("game_ender")]
    for layer in reversed(wrappers.layers(env)):
        for question in questions:
            if question(layer):
                return type(layer).__name__
    return None


def reset_has_side_effects(envs: Iterable[Any]) -> bool:
    """Tell whether any of `envs` records a video of each reset, or refuses a reset before its episode has ended."""
    return any(layers_mind_resets(wrappers.layers(env)) for env in envs)


def layers_mind_resets(layers: Iterable[Any]) -> bool:
    """Tell the same as `reset_has_side_effects`, for layers that the caller has listed already."""
    adapters = env_adapters("reset_has_side_effects")
    return any(adapter.reset_has_side_effects(layer) for layer in layers for adapter in adapters)
