"""MuJoCo's models and data. They are loaded in place where they fit, since renderers hold on to them."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mprunner.envs.state.memory import Attribute, Region, bounds
from mprunner.envs.state.objects import attributes_of, set_attributes

SIMULATORS = (("mujoco", "MjModel"), ("mujoco", "MjData"))
RENDERER = ("gymnasium.envs.mujoco.mujoco_rendering", "MujocoRenderer")
_PARTS = ("opt", "stat")  # of a model

Later = Callable[[Callable[[], object]], None]
"""Takes a change, to be made once the whole state has been read."""


def _fields(struct: Any) -> Iterator[tuple[str, Any]]:
    return ((name, getattr(struct, name)) for name in dir(struct) if not name.startswith("_"))


def regions(simulators: list[Any]) -> list[Region]:
    """The arrays of these models and data, of which an env may keep views."""
    structs = [(one, one) for one in simulators]
    structs += [(getattr(one, part), Attribute(one, part)) for one in simulators if _is_model(one) for part in _PARTS]
    return [
        Region(*bounds(value), Attribute(owner, name))
        for struct, owner in structs
        for name, value in _fields(struct)
        if isinstance(value, np.ndarray) and value.size
    ]


def _is_model(simulator: Any) -> bool:
    return isinstance(simulator, sys.modules["mujoco"].MjModel)


def _layout(simulator: Any) -> list[Any]:
    """All of a model that cannot be overwritten: its sizes, names and read-only arrays."""
    fields = _fields(simulator if _is_model(simulator) else simulator.model)
    values = [value for _, value in fields if not isinstance(value, np.ndarray) or not value.flags.writeable]
    return [
        value.tobytes() if isinstance(value, np.ndarray) else value
        for value in values
        if isinstance(value, int | bytes | np.ndarray)
    ]


def load_simulator(later: Later, present: Any, data: bytes) -> Any:
    saved = pickle.loads(data)
    if type(present) is not type(saved) or _layout(present) != _layout(saved):
        return saved
    later(functools.partial(overwrite, present, saved))
    return present


def overwrite(present: Any, saved: Any) -> None:
    """The model too, since an env may have randomised it."""
    if not _is_model(saved):
        sys.modules["mujoco"].mj_copyData(present, present.model, saved)
        return
    for source, target in ((saved, present), *((getattr(saved, part), getattr(present, part)) for part in _PARTS)):
        for name, value in _fields(source):
            if isinstance(value, np.ndarray) and value.flags.writeable:
                getattr(target, name)[...] = value
            elif isinstance(value, int | float) and source is not saved:
                setattr(target, name, value)


def renderer_attributes(renderer: Any) -> dict[str, Any]:
    """Without its viewers, which it makes when they are first needed."""
    return attributes_of(renderer) | {"viewer": None, "_viewers": {}}


def load_renderer(present: Any, kind: Any, attributes: dict[str, Any]) -> Any:
    if isinstance(present, kind) and present.model is attributes["model"] and present.data is attributes["data"]:
        return present
    renderer: Any = object.__new__(kind)
    set_attributes(renderer, attributes)
    return renderer
