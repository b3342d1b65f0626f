"""Presents other kinds of env as Gymnasium envs."""

from __future__ import annotations

import warnings
from typing import Any

from mprunner import pickling


def adapt(env: Any) -> Any:
    """`env` with Gymnasium's interface."""
    missing = [name for name in ("reset", "step", "observation_space", "action_space") if not hasattr(env, name)]
    if missing:
        raise TypeError(f"expected an env, found {env!r}, which has no {missing[0]}")
    return env


def layers(env: Any) -> list[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    found = [env]
    while hasattr(inner := vars(found[-1]).get("env"), "step") and inner not in found:
        found.append(inner)
    return found


def access(env: Any, verb: str, name: str, value: Any) -> Any:
    """Get, set or call `name` on the outermost layer that has it. For "call", `value` is `(args, kwargs)`.

    A new attribute is set on the env itself, and calling what is no method gives its value.
    """
    stack = layers(env)
    owner = next((layer for layer in stack if name in vars(layer) or hasattr(type(layer), name)), stack[-1])
    if verb == "set":
        return setattr(owner, name, value)
    found = getattr(owner, name)
    return found(*value[0], **value[1]) if verb == "call" and callable(found) else found


def spec_of(env: Any) -> bytes | None:
    """The pickle of the spec that rebuilds `env` with its wrappers, if it has one."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return None if env.spec is None else pickling.dumps_reply(env.spec)
    except Exception:
        return None


def agents_of(env: Any) -> tuple[Any, ...] | None:
    return None
