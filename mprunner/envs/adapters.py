"""Presents other kinds of env as Gymnasium envs."""

from __future__ import annotations

import inspect
import sys
import warnings
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.step_api_compatibility import convert_to_terminated_truncated_step_api

from mprunner import arguments, pickling
from mprunner.envs.agents import Joint

_INNER = ("env", "gym_env", "aec_env")  # where wrappers keep what they wrap
_MISSING = object()


def adapt(env: Any) -> Any:
    """`env` with Gymnasium's interface, if it is a PettingZoo env or an old Gym one."""
    missing = [name for name in ("reset", "step", "observation_space", "action_space") if not hasattr(env, name)]
    if missing:
        raise TypeError(f"expected an env, found {env!r}, which has no {missing[0]}")
    if callable(env.observation_space) and hasattr(env, "possible_agents"):
        return Joint(env)
    gym = sys.modules.get("gym")
    if gym is not None and isinstance(env.observation_space, gym.Space):
        shimmy = arguments.require("shimmy", "gym")
        old = tuple(map(int, gym.__version__.split(".")[:2])) < (0, 26) or _takes_no_seed(env)
        return shimmy.GymV21CompatibilityV0(env=env) if old else shimmy.GymV26CompatibilityV0(env=env)
    return _OldInterface(env) if _takes_no_seed(env) else env


def _takes_no_seed(env: Any) -> bool:
    try:
        inspect.signature(env.reset).bind(seed=0)
    except TypeError:
        return True
    except ValueError:  # written in C
        pass
    return False


class _OldInterface(gymnasium.Env[Any, Any]):
    """Old Gym's methods with Gymnasium's spaces, which shimmy does not take."""

    def __init__(self, env: Any) -> None:
        self.env, self.observation_space, self.action_space = env, env.observation_space, env.action_space
        self.render, self.close = (getattr(env, name, lambda: None) for name in ("render", "close"))  # type: ignore[method-assign]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and hasattr(self.env, "seed"):
            self.env.seed(seed)
        return self.env.reset(), {}

    def step(self, action: Any) -> Any:
        return convert_to_terminated_truncated_step_api(self.env.step(action))


def layers(env: Any) -> list[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    found = [env]
    while (inner := _inside(found[-1])) is not None and not any(inner is layer for layer in found):
        found.append(inner)
    return found


def _stored(layer: Any, name: str) -> Any:
    """An attribute, or `_MISSING`, without the `__getattr__` by which wrappers show those of their envs.

    Once an object's `__dict__` has been asked for, Python reads all its attributes more slowly. That
    would cost CartPole 3% of each step.
    """
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return _MISSING


def _inside(layer: Any) -> Any:
    for name in _INNER:
        is_computed = hasattr(getattr(type(layer), name, None), "__get__")
        if not is_computed and hasattr(inner := _stored(layer, name), "step"):
            return inner
    return None


def _owner(env: Any, name: str) -> Any:
    """The outermost layer that has the attribute `name`, or else the env itself. It may be asked on every step."""
    layer, passed = env, []
    while not hasattr(type(layer), name) and _stored(layer, name) is _MISSING:
        passed.append(id(layer))
        inner = _inside(layer)
        if inner is None or id(inner) in passed:
            break
        layer = inner
    return layer


def get_attribute(env: Any, name: str) -> Any:
    return getattr(_owner(env, name), name)


def set_attribute(env: Any, name: str, value: Any) -> None:
    """Set it where `get_attribute` finds it. A new attribute is set on the env itself."""
    setattr(_owner(env, name), name, value)


def call_method(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calling what is no method gives its value."""
    found = getattr(_owner(env, name), name)
    return found(*args, **kwargs) if callable(found) else found


def spec_of(env: Any) -> bytes | None:
    """The pickle of the spec that rebuilds `env` with its wrappers, if it has one."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return pickling.dumps_reply(env.spec) if isinstance(env.spec, EnvSpec) else None
    except Exception:
        return None
