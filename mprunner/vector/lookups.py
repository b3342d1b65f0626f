"""Small functions that a worker runs on an env for the parent. They import neither torch nor SB3."""

from __future__ import annotations

from typing import Any

import gymnasium

from mprunner.envs import wrapper_attrs, wrappers

_MISSING = object()


def spaces_of(env: Any, _: str) -> tuple[Any, Any]:
    return env.observation_space, env.action_space


def get(env: Any, name: str, default: Any) -> Any:
    try:
        return wrapper_attrs.get_attribute(env, name)
    except AttributeError:
        return default


def has(env: Any, name: str) -> bool:
    return get(env, name, _MISSING) is not _MISSING


def assign(env: Any, name: str, value: Any) -> None:
    """Set an attribute where Gymnasium's vector envs would."""
    if isinstance(env, gymnasium.Env):
        env.set_wrapper_attr(name, value)
    else:
        setattr(env, name, value)


def is_wrapped(env: Any, _: str, wrapper: wrapper_attrs.Layer) -> bool:
    return any(map(wrapper.matches, wrappers.layers(env)[:-1]))
