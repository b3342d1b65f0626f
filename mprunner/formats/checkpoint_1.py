"""Loads an env from a checkpoint of format 1, which has a kind, some attributes and a simulator for each layer."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

from mprunner.envs import wrappers
from mprunner.envs.state import mujoco
from mprunner.serialize import pickling


class _Unpickler(pickling.Unpickler):
    def __init__(self, data: bytes, layers: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._layers = layers

    def persistent_load(self, position: int) -> Any:
        return self._layers[position]


def make_of(env: Any) -> list[str]:
    return [type(layer).__name__ for layer in wrappers.holders(env)]


def prepare(env: Any, data: bytes) -> Callable[[], None]:
    layers = wrappers.holders(env)
    saved = [(layer, *state) for layer, state in zip(layers, _Unpickler(data, layers).load(), strict=True)]

    def commit() -> None:
        for layer, kind, attributes, simulator in saved:
            if kind == "own":
                layer.__setstate__(attributes)
                continue
            vars(layer).update(attributes)
            if kind == "mujoco":
                mujoco.overwrite(layer.model, simulator[0])
                mujoco.overwrite(layer.data, simulator[1])
            elif kind == "atari":
                layer.restore_state(simulator)

    return commit
