"""Walks through an env's wrappers, and tells what they do on a reset.

A *layer* is one of those wrappers, or the env inside them all.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from mprunner import interrupts
from mprunner.envs.adapter import env_adapters
from mprunner.serialize import pickling

INTERFACE = ("reset", "step", "observation_space", "action_space")  # which every kind of env has
MISSING = object()
_INNER = ("env", "gym_env", "aec_env")  # the customary names for what a wrapper wraps


def is_env(obj: Any) -> bool:
    """Tell whether `obj` is an env of any library. A simulator with only `step` and `reset` is not."""
    if isinstance(obj, gymnasium.Env):
        return True
    return not isinstance(obj, type) and all(hasattr(obj, name) for name in INTERFACE)


def has_agents(env: Any) -> bool:
    """Tell whether `env` has the multi-agent interface, in which each space is a method that takes the agent."""
    return callable(env.observation_space) and not isinstance(env.observation_space, gymnasium.Space)


def layers(env: Any) -> list[Any]:
    """Return an env's wrappers from the outside in, and then the env itself."""
    return [env, *itertools.takewhile(is_env, holders(env)[1:])]


def holders(env: Any) -> list[Any]:
    """Return the `layers`, followed by any simulator that the env holds as a wrapper holds its env."""
    found = {id(env): env}
    while (env := inside(env)) is not None and id(env) not in found:
        found[id(env)] = env
    return list(found.values())


def inside(layer: Any) -> Any:
    """Return what `layer` wraps, or None."""
    kind: type = type(layer)
    for name in _stored_names(kind):
        if hasattr(inner := stored(layer, name), "step"):
            return inner
    return None


@functools.lru_cache(maxsize=1024)
def _stored_names(kind: type) -> list[str]:
    """Return those of the customary names that this class does not compute, since reading them could do anything."""
    return [name for name in _INNER if not hasattr(getattr(kind, name, None), "__get__")]


def _name_of_inner(layer: Any) -> str:
    kind: type = type(layer)
    return next(name for name in _stored_names(kind) if stored(layer, name) is inside(layer))


def stored(layer: Any, name: str) -> Any:
    """Return an attribute or `MISSING`, without the `__getattr__` by which wrappers show those of their envs.

    This avoids `vars`: once an object's `__dict__` has been asked for, Python reads all its attributes more slowly.
    That would cost CartPole 3% of each step.
    """
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return MISSING


def may_share_process(env: Any) -> bool:
    """Tell whether every layer of `env` is known to compute, and to leave other envs in its process alone."""
    adapters = env_adapters("may_share_process")
    if stored(layers(env)[-1], "render_mode") == "human":  # there is one window for a process, and it waits
        return False
    return all(
        any(adapter.may_share_process(layer) for adapter in adapters) and _has_own_methods(layer)
        for layer in layers(env)
    )


def _has_own_methods(layer: Any) -> bool:
    return all(
        getattr(stored(layer, name), "__func__", None) is getattr(type(layer), name) for name in ("step", "reset")
    )


def replace_inner(env: Any, new: Any) -> Any:
    """Return `new` inside the wrappers of `env`, in the place of the env that they have had."""
    chain = layers(env)
    if len(chain) == 1:
        return new
    setattr(chain[-2], _name_of_inner(chain[-2]), new)
    return env


class Links:
    """Notices when a wrapper puts another env in place of the one inside it, as one that draws a new task does."""

    def __init__(self, chain: list[Any]) -> None:
        """Watch `chain`, in which each layer wraps the next. Wrappers that are known to keep theirs cost nothing."""
        adapters = env_adapters("keeps_inner_env")
        self._links: list[tuple[Any, Any, Any]] = [
            (layer, _name_of_inner(layer), inner)
            for layer, inner in itertools.pairwise(chain)
            if not any(adapter.keeps_inner_env(layer) for adapter in adapters)
        ]
        self.can_change = bool(self._links)

    def have_changed(self) -> bool:
        """Tell whether any wrapper holds another env than it did at first."""
        for layer, name, inner in self._links:  # noqa: SIM110, since `any` takes three times as long
            if getattr(layer, name, None) is not inner:
                return True
        return False


def spec_of(env: Any) -> bytes | None:
    """Return the pickle of the spec that rebuilds `env` with its wrappers, or None if it has no such spec."""
    with interrupts.held(but_ctrl_c=True):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return pickling.dumps_reply(env.spec) if isinstance(env.spec, EnvSpec) else None
        except Exception:
            return None


def remembering(env: Any) -> str | None:
    """Return the class name of the innermost layer that carries something through a seeded reset, or None.

    A normaliser does so, and a wrapper that makes an episode of each life.
    """
    questions: list[Callable[[Any], Any]] = [one.remembers_episodes for one in env_adapters("remembers_episodes")]
    questions += [one.game_ender for one in env_adapters("game_ender")]
    for layer in reversed(layers(env)):
        for question in questions:
            if question(layer):
                return type(layer).__name__
    return None


def reset_has_side_effects(envs: Iterable[Any]) -> bool:
    """Tell whether any of `envs` records a video of each reset, or refuses a reset before its episode has ended."""
    return any(layers_mind_resets(layers(env)) for env in envs)


def layers_mind_resets(chain: Iterable[Any]) -> bool:
    """Tell the same as `reset_has_side_effects`, for layers that the caller has listed already."""
    adapters = env_adapters("reset_has_side_effects")
    return any(adapter.reset_has_side_effects(layer) for layer in chain for adapter in adapters)
