"""Reads, sets and calls an env's attributes through its wrappers, for `get_attr`, `set_attr` and `call`."""

from __future__ import annotations

import difflib
from typing import Any, NamedTuple

from mprunner import arguments
from mprunner.envs.wrappers import MISSING, holders, inside, layers, stored


def has_own(layer: Any, name: str) -> bool:
    """Tell whether this very layer has the attribute, and does not merely show that of the env inside it."""
    return hasattr(type(layer), name) or stored(layer, name) is not MISSING


def _owner(env: Any, name: str) -> Any:
    """Return the outermost of the `holders` that has the attribute `name`, or else the innermost layer."""
    layer, passed = env, []
    while not has_own(layer, name):
        passed.append(id(layer))
        inner = inside(layer)
        if inner is None or id(inner) in passed:
            return layers(env)[-1]
        layer = inner
    return layer


def get_attribute(env: Any, name: str, *default: Any) -> Any:
    """Return the attribute of the outermost layer that has it."""
    return getattr(_owner(env, name), name, *default)


def set_attribute(env: Any, name: str, value: Any) -> None:
    """Set an attribute where `get_attribute` finds it. A new attribute is set on the innermost layer."""
    owner = _owner(env, name)
    if not has_own(owner, name):
        _warn_if_misspelt(env, name)
    setattr(owner, name, value)


def _warn_if_misspelt(env: Any, name: str) -> None:
    """Warn if `name` is close to one that the env has. `goal2` beside `goal`, or `goal_x` beside `goal_y`, is not."""
    known = {one for layer in holders(env) for one in dir(layer)}
    for other in difflib.get_close_matches(name, known, cutoff=0.85):
        is_slip = len(other) != len(name) or sorted(other) == sorted(name)
        if is_slip and name not in other and other not in name:
            arguments.warn(f"set_attr: the env had no attribute {name!r}, and now has one. Did you mean {other!r}?")
            return


def call_method(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the method of the outermost layer that has it. An attribute that is not callable gives its value."""
    found = getattr(_owner(env, name), name)
    return found(*args, **kwargs) if callable(found) else found


class Layer(NamedTuple):
    """Picks one of an env's layers by its class. It holds the class's name, since a worker may have a copy of it."""

    module: str
    name: str

    @classmethod
    def checked(cls, wrapper: Any) -> Layer | None:
        """Return the `Layer` for a user's `wrapper=` argument, or None for None."""
        if wrapper is not None and not isinstance(wrapper, type):
            raise TypeError(f"wrapper: expected a class, such as NormalizeObservation, found {wrapper!r:.80}")
        return None if wrapper is None else cls(wrapper.__module__, wrapper.__qualname__)

    def matches(self, layer: Any) -> bool:
        """Tell whether `layer` is of this class or of a subclass."""
        return any((kind.__module__, kind.__qualname__) == self for kind in type(layer).__mro__)

    def find(self, env: Any) -> Any:
        """Return the outermost layer that matches, or raise ValueError."""
        for layer in layers(env):
            if self.matches(layer):
                return layer
        found = ", ".join(type(layer).__name__ for layer in layers(env))
        raise ValueError(f"wrapper: expected one of this env's layers ({found}), found {self.module}.{self.name}")

    def get(self, env: Any, name: str) -> Any:
        return getattr(self.find(env), name)

    def set(self, env: Any, name: str, value: Any) -> None:
        """Set an attribute of this layer. A new name is refused, since here it could only be a misspelt one."""
        layer = self.find(env)
        if not hasattr(layer, name):
            raise AttributeError(f"{type(layer).__name__} has no attribute {name!r}")
        setattr(layer, name, value)
