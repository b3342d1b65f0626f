"""Presents other kinds of env as Gymnasium envs."""

from __future__ import annotations

import difflib
import functools
import inspect
import itertools
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.step_api_compatibility import convert_to_terminated_truncated_step_api

from mprunner import arguments, handlers, installing
from mprunner.envs.agents import Joint
from mprunner.serialize import pickling

_INTERFACE = ("reset", "step", "observation_space", "action_space")
_INNER = ("env", "gym_env", "aec_env")  # where wrappers keep what they wrap
_MISSING = object()


def is_env(obj: Any) -> bool:
    """Whether `obj` has what every kind of env has. A simulator may well have `step` and `reset` too."""
    return isinstance(obj, gymnasium.Env) or (not isinstance(obj, type) and _first_missing(obj) is None)


def _first_missing(env: Any) -> str | None:
    return next((name for name in _INTERFACE if not hasattr(env, name)), None)


def has_agents(env: Any) -> bool:
    """Whether it has PettingZoo's interface, in which each space is a method that takes the agent."""
    return callable(env.observation_space) and not isinstance(env.observation_space, gymnasium.Space)


def adapt(env: Any) -> Any:
    """`env` with Gymnasium's interface, if it is a PettingZoo env or an old Gym one."""
    if missing := _first_missing(env):
        hint = ". Pass this function itself, as in make_env(...) where you had make_env" if callable(env) else ""
        raise TypeError(f"expected an env, found {env!r}, which has no {missing}{hint}")
    if isinstance(env, gymnasium.vector.VectorEnv) and env.num_envs > 1:
        raise TypeError(
            f"expected one env, found a vector env of {env.num_envs}. Pass a function that makes one env, or give "
            "MultiEpisodeRunner a function num_envs -> VectorEnv with native=True"
        )
    if has_agents(env):
        return Joint(env)
    gym = sys.modules.get("gym")
    if gym is not None and isinstance(env.observation_space, gym.Space):
        shimmy = installing.require("shimmy", "gym")
        old = tuple(map(int, gym.__version__.split(".")[:2])) < (0, 26) or _takes_no_seed(env)
        return shimmy.GymV21CompatibilityV0(env=env) if old else shimmy.GymV26CompatibilityV0(env=env)
    return _OldInterface(env) if _takes_no_seed(env) else env


def _reset_parameters(env: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(env.reset)
    except ValueError:  # written in C
        return None


def _takes_no_seed(env: Any) -> bool:
    try:
        if (signature := _reset_parameters(env)) is not None:
            signature.bind_partial(seed=0)
    except TypeError:
        return True
    return False


def reset_of(env: Any) -> Callable[..., Any]:
    """`env.reset`, with None for a `seed` or `options` that has no default. `SyncVectorEnv` passes both."""
    needed = {name for layer in layers(env) for name in _needed_by_reset(layer)}
    try:
        if needed and (signature := _reset_parameters(env)) is not None:
            signature.bind_partial(**dict.fromkeys(needed))
    except TypeError:  # a layer outside gives the inner one its arguments
        needed = set(_needed_by_reset(env))
    return functools.partial(env.reset, **dict.fromkeys(needed)) if needed else env.reset


def _needed_by_reset(layer: Any) -> list[str]:
    signature = _reset_parameters(layer)
    listed = [] if signature is None else signature.parameters.values()
    named = [one for one in listed if one.kind is not one.VAR_KEYWORD and one.default is one.empty]
    return [one.name for one in named if one.name in ("seed", "options")]


class _OldInterface(gymnasium.Env[Any, Any]):
    """For an env with Gymnasium's spaces whose `reset` takes no seed, which shimmy does not take.

    Its methods may return what old Gym's do, or what Gymnasium's do.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.render, self.close = (getattr(env, name, lambda: None) for name in ("render", "close"))  # type: ignore[method-assign]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        elif isinstance(self.env, gymnasium.Env):
            gymnasium.Env.reset(self.env, seed=seed)  # which seeds its `np_random`
        result = self.env.reset()
        self.action_space = self.env.action_space
        return result if self._has_info(result) else (result, {})

    def _has_info(self, result: Any) -> bool:
        if type(result) is not tuple or len(result) != 2 or not isinstance(result[1], dict):
            return False
        space = self.observation_space
        return not (isinstance(space, spaces.Tuple) and len(space) == 2 and isinstance(space[1], spaces.Dict))

    def step(self, action: Any) -> Any:
        return convert_to_terminated_truncated_step_api(self.env.step(action))


def layers(env: Any) -> list[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    return [env, *itertools.takewhile(is_env, holders(env)[1:])]


def holders(env: Any) -> list[Any]:
    """The `layers`, and any simulator that the env holds as a wrapper holds its env."""
    found = [env]
    while (inner := inside(found[-1])) is not None and not any(inner is layer for layer in found):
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


def inside(layer: Any) -> Any:
    for name in _INNER:
        is_computed = hasattr(getattr(type(layer), name, None), "__get__")
        if not is_computed and hasattr(inner := _stored(layer, name), "step"):
            return inner
    return None


def _owner(env: Any, name: str) -> Any:
    """The first of the `holders` that has the attribute `name`, or else the env itself. It may run on every step."""
    layer, passed = env, []
    while not hasattr(type(layer), name) and _stored(layer, name) is _MISSING:
        passed.append(id(layer))
        inner = inside(layer)
        if inner is None or id(inner) in passed:
            return layers(env)[-1]
        layer = inner
    return layer


def get_attribute(env: Any, name: str, *default: Any) -> Any:
    return getattr(_owner(env, name), name, *default)


def set_attribute(env: Any, name: str, value: Any) -> None:
    """Set it where `get_attribute` finds it. A new attribute is set on the env itself."""
    owner = _owner(env, name)
    if not hasattr(type(owner), name) and _stored(owner, name) is _MISSING:
        _warn_if_misspelt(env, name)
    setattr(owner, name, value)


def _warn_if_misspelt(env: Any, name: str) -> None:
    """Names such as `goal2` beside `goal`, or `goal_x` beside `goal_y`, are taken as meant."""
    known = {one for layer in holders(env) for one in dir(layer)}
    for other in difflib.get_close_matches(name, known, cutoff=0.85):
        is_slip = len(other) != len(name) or sorted(other) == sorted(name)
        if is_slip and name not in other and other not in name:
            arguments.warn(f"set_attr: the env had no attribute {name!r}, and now has one. Did you mean {other!r}?")
            return


def call_method(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calling what is no method gives its value."""
    found = getattr(_owner(env, name), name)
    return found(*args, **kwargs) if callable(found) else found


class Layer(NamedTuple):
    """Picks one of an env's layers by its class. It holds the class's name, since a worker may have a copy of it."""

    module: str
    name: str

    @classmethod
    def checked(cls, wrapper: Any) -> Layer | None:
        if wrapper is not None and not isinstance(wrapper, type):
            raise TypeError(f"wrapper: expected a class, such as NormalizeObservation, found {wrapper!r:.80}")
        return None if wrapper is None else cls(wrapper.__module__, wrapper.__qualname__)

    def matches(self, layer: Any) -> bool:
        return any((kind.__module__, kind.__qualname__) == self for kind in type(layer).__mro__)

    def find(self, env: Any) -> Any:
        """The outermost that matches."""
        for layer in layers(env):
            if self.matches(layer):
                return layer
        found = ", ".join(type(layer).__name__ for layer in layers(env))
        raise ValueError(f"wrapper: expected one of this env's layers ({found}), found {self.module}.{self.name}")

    def get(self, env: Any, name: str) -> Any:
        return getattr(self.find(env), name)

    def set(self, env: Any, name: str, value: Any) -> None:
        """Unlike `set_attribute` it makes no new attribute, which could only be a misspelt one."""
        layer = self.find(env)
        if not hasattr(layer, name):
            raise AttributeError(f"{type(layer).__name__} has no attribute {name!r}")
        setattr(layer, name, value)


def spec_of(env: Any) -> bytes | None:
    """The pickle of the spec that rebuilds `env` with its wrappers, if it has one."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return pickling.dumps_reply(env.spec) if isinstance(env.spec, EnvSpec) else None
    except Exception as error:
        handlers.pass_on(error)
        return None
