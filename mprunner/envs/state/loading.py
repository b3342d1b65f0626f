"""Reads a saved env, and changes the present one only once all of it has been read."""

from __future__ import annotations

import functools
import io
import pickle
import random
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from mprunner.envs import wrappers
from mprunner.envs.state import atari, memory, mujoco, names, objects, paths, scenery
from mprunner.envs.state.objects import Unsaveable
from mprunner.envs.state.paths import ABSENT, Path
from mprunner.envs.state.scenery import OpenFile
from mprunner.serialize import pickling


def _constant(present: Any, kind: type, attributes: dict[str, Any]) -> Any:
    """An env may compare with a global by identity. So a copy serves only if the global has changed."""
    if type(present) is kind and objects.attributes_of(present) == attributes:
        return present
    copy: Any = object.__new__(kind)
    objects.set_attributes(copy, attributes)
    return copy


def _code(present: Any, name: str, data: bytes | None) -> Any:
    """A class or function of a script. `data` is its copy, if one could be made."""
    found = present or names.in_modules(name)
    if found is None and data is None:
        raise LookupError(f"the env has no {name}")
    return pickling.loads(data) if found is None and data is not None else found


FUNCTIONS: dict[str, Any] = {
    "atari": atari.load_emulator,
    "clock": scenery.new_clock,
    "code": _code,
    "constant": _constant,
    "lock": lambda is_reentrant: threading.RLock() if is_reentrant else threading.Lock(),
    "mujoco": mujoco.load_simulator,
    "mujoco renderer": mujoco.load_renderer,
    "reference": lambda target: weakref.ref(set() if target is None else target),
    "set attributes": objects.set_attributes,
    "set state and attributes": objects.set_state_and_attributes,
    "share dict": objects.share_dict,
    "surface": scenery.new_surface,
    "tensor": memory.tensor,
    "view": memory.view,
}
"""What a saved env calls, by name. These names, and those in `global_generators` and `Loader`, are stored."""


def global_generators() -> dict[str, Any]:
    """An env may hold one of these, or a method of it. The runner saves their states."""
    found = {"numpy": np.random.random.__self__, "random": random.seed.__self__}  # type: ignore[attr-defined]
    return found | ({"torch": sys.modules["torch"].default_generator} if "torch" in sys.modules else {})


class Loader(pickling.Unpickler):
    def __init__(self, data: bytes, layers: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._layers = layers
        self._claimed: set[int] = set(map(id, layers))  # the present env's objects that take the place of a saved one
        self.changes: list[Callable[[], object]] = []
        known = functools.cache(functools.partial(names.known_to, layers))
        self._own = {
            "claim": self._claim,
            "find": self._find,
            "find global": lambda name: known().get(name),
            "find unclaimed": self._find_unclaimed,
            "later": self.changes.append,
            "overwrite": self._overwrite,
            "set own state": lambda obj, state: self.changes.append(functools.partial(obj.__setstate__, state)),
        }

    def persistent_load(self, name: str) -> Any:
        if name == "torch":
            import torch  # noqa: F401
        return self._own.get(name) or FUNCTIONS.get(name) or global_generators()[name]

    def _find(self, path: Path | None) -> Any:
        found = None if path is None else paths.follow(self._layers, path)
        return None if found is ABSENT else found

    def _find_unclaimed(self, path: Path | None) -> Any:
        found = self._find(path)
        if id(found) in self._claimed:
            return None
        self._claimed.add(id(found))
        return found

    def _claim(self, path: Path | None, kind: type) -> Any:
        """The present object in this place if it is of this kind, and otherwise a new one without attributes."""
        if path is not None and len(path) == 1:  # a layer. The caller has compared the names of their classes
            return self._find(path)
        found = self._find_unclaimed(path)
        return found if type(found) is kind else object.__new__(kind)

    def _overwrite(self, obj: Any, saved: tuple[dict[str, Any], list[str]]) -> None:
        """`saved` are the attributes, and the names of those that stay as they are."""
        attributes, kept = saved
        change = functools.partial(_replace_attributes, obj, attributes, kept)
        if id(obj) in self._claimed:
            self.changes.append(change)
        else:
            change()

    def leave_unmade(self, fixed: dict[Path, OpenFile | None], drawn_on: list[Path]) -> None:
        """An env that has not opened its window yet must still look so, or it would never open one."""
        gaps: list[Path] = []
        for path, file in fixed.items():
            if self._find(path) is not None:
                continue
            if file is not None and isinstance(path[-1], str):
                self.changes.append(functools.partial(self._open_again, path, file))
            elif gap := self._gap(path):
                gaps.append(gap)
            else:
                raise Unsaveable(
                    f"the env has no window, font or log of its own at {paths.describe(self._layers, path)}"
                )
        gaps += [gap for path in drawn_on if gaps and (gap := self._gap(path))]
        for gap in dict.fromkeys(gaps):
            self.changes.append(functools.partial(self._unmake, gap, paths.follow(self._layers, gap) is ABSENT))

    def _gap(self, path: Path) -> Path | None:
        """The way to the first attribute on `path` that the present env has no value for."""
        for depth in range(2, len(path) + 1):
            if self._find(path[:depth]) is None:
                return path[:depth] if isinstance(path[depth - 1], str) else None
        return None

    def _unmake(self, gap: Path, was_absent: bool) -> None:
        holder, name = paths.follow(self._layers, gap[:-1]), str(gap[-1])
        if name not in objects.attributes_of(holder):
            return
        if was_absent:
            objects.remove_attributes(holder, [name])
        else:
            objects.set_attributes(holder, {name: None})

    def _open_again(self, path: Path, file: OpenFile) -> None:
        objects.set_attributes(paths.follow(self._layers, path[:-1]), {str(path[-1]): scenery.open_again(file)})


def _replace_attributes(obj: Any, attributes: dict[str, Any], kept: list[str]) -> None:
    objects.remove_attributes(obj, objects.attributes_of(obj).keys() - attributes.keys() - set(kept))
    objects.set_attributes(obj, attributes)


def prepare(env: Any, data: bytes) -> Callable[[], None]:
    """Read what `save` wrote. `env` stays as it is until the result is called. It may raise `Unsaveable`."""
    graph, fixed, drawn_on = pickle.loads(data)
    loader = Loader(graph, wrappers.layers(env))
    loader.load()
    loader.leave_unmade(fixed, drawn_on)
    changes = loader.changes

    def commit() -> None:
        for change in changes:
            change()

    return commit
