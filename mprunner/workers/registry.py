"""Carries the parent's registered env ids to a worker that does not inherit them.

A user's function may call `gymnasium.make` on any of them. Each is pickled apart and loaded on use, so that an entry
which needs torch, or cannot be pickled, troubles no other.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import sys
import warnings
from typing import Any

from mprunner import interrupts
from mprunner.serialize import pickling


def entries() -> dict[str, bytes]:
    found = {}
    for env_id, spec in getattr(sys.modules.get("gymnasium"), "registry", {}).items():
        with interrupts.held(), contextlib.suppress(Exception):
            found[env_id] = pickling.dumps(_deferred(spec))
    return found


def _deferred(spec: Any) -> Any:
    if not callable(spec.entry_point):
        return spec
    maker: Any = functools.partial(_make_later, pickling.dumps(spec.entry_point))
    if hasattr(spec.entry_point, "metadata"):
        maker.metadata = spec.entry_point.metadata
    return dataclasses.replace(spec, entry_point=maker)


def _make_later(entry_point: bytes, /, **kwargs: Any) -> Any:
    return pickling.loads(entry_point)(**kwargs)


def register(given: dict[str, bytes]) -> None:
    warnings.filterwarnings("ignore", ".*Overriding environment")  # when their package is imported after all
    registry = importlib.import_module("gymnasium").registry
    for env_id, entry in given.items():
        if env_id not in registry:
            with contextlib.suppress(Exception):
                registry[env_id] = pickling.loads(entry)
