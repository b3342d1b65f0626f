"""Carries the parent's registered env ids to a worker that does not inherit them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from mprunner import interrupts
from mprunner.serialize import pickling
from mprunner.workers.process_adapter import ProcessAdapter


class GymnasiumProcess(ProcessAdapter):
    """Lets a user's function call `gymnasium.make` in a worker with any id that the parent knows.

    Each entry is pickled apart and its entry point is loaded on use. So an entry that needs torch, or that cannot be
    pickled, troubles no other.
    """

    def carried_state(self) -> Callable[[], None]:
        entries = {}
        with interrupts.held(but_ctrl_c=True):
            for env_id, spec in gym.registry.items():
                with contextlib.suppress(Exception):
                    entries[env_id] = pickling.dumps(_deferred(spec))
        return functools.partial(_register, entries)


def _deferred(spec: EnvSpec) -> EnvSpec:
    """Return `spec` with an entry point that is unpickled only when an env is made."""
    if not callable(spec.entry_point):
        return spec
    maker: Any = functools.partial(_make_later, pickling.dumps(spec.entry_point))
    if hasattr(spec.entry_point, "metadata"):
        maker.metadata = spec.entry_point.metadata
    return dataclasses.replace(spec, entry_point=maker)


def _make_later(entry_point: bytes, /, **kwargs: Any) -> Any:
    return pickling.loads(entry_point)(**kwargs)


def _register(entries: dict[str, bytes]) -> None:
    warnings.filterwarnings("ignore", ".*Overriding environment")  # when their package is imported after all
    for env_id, entry in entries.items():
        if env_id not in gym.registry:
            with contextlib.suppress(Exception):
                gym.registry[env_id] = pickling.loads(entry)
