"""Saves the whole state of an env and its wrappers, and puts it back into a new env of the same make."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from mprunner import pickling
from mprunner.envs import adapters

# Windows, renderers and log files, which the new env has of its own.
_NOT_STATE = frozenset(
    "env spec _cached_spec screen surf clock window window_surface viewer mujoco_renderer results_writer "  # noqa: SIM905
    "_ezpickle_args _ezpickle_kwargs".split()
)
_MUJOCO, _ATARI = ("model", "data"), ("ale",)


class Unsaveable(Exception):
    """The env's state cannot be captured. The message names the layer."""


class _Pickler(pickling.Pickler):
    """Refers to the env's layers by position, so that what points at one points at the new one."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self._positions = {id(layer): at for at, layer in enumerate(layers)}

    def persistent_id(self, obj: Any) -> int | None:
        return self._positions.get(id(obj))


class _Unpickler(pickling.Unpickler):
    def __init__(self, data: bytes, layers: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._layers = layers

    def persistent_load(self, pid: int) -> Any:
        return self._layers[pid]


def save(env: Any) -> bytes:
    """Raises `Unsaveable` rather than save part of the state."""
    layers = adapters.layers(env)
    states = []
    for layer in layers:
        try:
            states.append(_state_of(layer, layers))
            _Unpickler(_Pickler(layers).dumps(states[-1]), layers).load()
        except Unsaveable:
            raise
        except Exception as error:
            raise Unsaveable(f"{type(layer).__name__} cannot be pickled ({error})") from None
    return _Pickler(layers).dumps(states)


def make_of(env: Any) -> list[str]:
    return [type(layer).__name__ for layer in adapters.layers(env)]


def load(env: Any, data: bytes) -> None:
    layers = adapters.layers(env)
    for layer, (kind, attributes, simulator) in zip(layers, _Unpickler(data, layers).load(), strict=True):
        if kind == "own":
            layer.__setstate__(attributes)
            continue
        vars(layer).update(attributes)
        if kind == "mujoco":
            _load_mujoco(layer, *simulator)
        elif kind == "atari":
            layer.restore_state(simulator)


def _is_a(layer: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(layer, getattr(sys.modules[module], name))


def _state_of(layer: Any, layers: list[Any]) -> tuple[str, Any, Any]:
    def attributes(*without: str) -> dict[str, Any]:
        return {
            name: value for name, value in vars(layer).items() if name not in without and not _is_scenery(name, value)
        }

    if _is_a(layer, "gymnasium.envs.mujoco.mujoco_env", "MujocoEnv"):
        return "mujoco", attributes(*_MUJOCO), (layer.model, layer.data)
    if _is_a(layer, "ale_py.env", "AtariEnv"):
        return "atari", attributes(*_ATARI), layer.clone_state(include_rng=True)
    kind: Any = type(layer)
    if isinstance(layer, EzPickle):
        raise Unsaveable(f"{kind.__name__} pickles only its constructor's arguments")
    if kind.__getstate__ is not object.__getstate__ or kind.__reduce__ is not object.__reduce__:
        try:
            _Pickler(layers).dumps(attributes())
        except Exception:  # it holds a handle, which its own methods may know how to carry
            return "own", _own_state(layer, attributes(), layers), None
    return "plain", attributes(), None


def _is_scenery(name: str, value: Any) -> bool:
    """An env may well call a counter `clock` or an array `window`."""
    data = isinstance(value, int | float | str | list | tuple | dict | np.ndarray | np.generic)
    return (name in _NOT_STATE and (not data or name.startswith("_ez"))) or type(value).__module__.startswith("pygame")


def _own_state(layer: Any, attributes: dict[str, Any], layers: list[Any]) -> Any:
    """What `__getstate__` gives, if a clone made from it has all the attributes that can be compared."""
    clone = pickling.loads(pickling.dumps(layer))
    for name, value in attributes.items():
        try:
            before = _Pickler(layers).dumps(value)
        except (TypeError, pickle.PicklingError):
            before = None
        kept = vars(clone).get(name)
        if (kept is None) != (value is None) or (before is not None and _Pickler(layers).dumps(kept) != before):
            raise Unsaveable(f"{type(layer).__name__}'s pickle drops its attribute {name!r}")
    if not hasattr(layer, "__setstate__"):
        raise Unsaveable(f"{type(layer).__name__} has no __setstate__")
    return layer.__getstate__()


def _load_mujoco(env: Any, model: Any, data: Any) -> None:
    """In place, since a renderer holds both. The model too, which an env may have randomised."""
    for source, target in ((model, env.model), (model.opt, env.model.opt)):
        for name in dir(source):
            value = getattr(source, name)
            if isinstance(value, np.ndarray) and value.flags.writeable:
                getattr(target, name)[...] = value
            elif isinstance(value, int | float) and source is not model:
                setattr(target, name, value)
    sys.modules["mujoco"].mj_copyData(env.data, env.model, data)
