"""The settings of torch that belong to a process or a thread, and that decide what a policy computes."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mprunner import interrupts

_SETTERS = {
    "get_num_threads": "set_num_threads",
    "get_default_dtype": "set_default_dtype",
    "get_default_device": "set_default_device",
    "get_float32_matmul_precision": "set_float32_matmul_precision",
    "are_deterministic_algorithms_enabled": "use_deterministic_algorithms",
}
_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "mkldnn.enabled",
)
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


def captured() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return a picklable function whose block gives another process the settings that this thread has now."""
    kinds = [kind for kind in _AUTOCAST_DEVICES if torch.amp.is_autocast_available(kind)]
    autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    return functools.partial(_applied, _values(), autocast)


def _values() -> dict[str, Any]:
    """Return the settings by their getters in `torch`, or their names in `torch.backends`."""
    values = {}
    with interrupts.held(but_ctrl_c=True):
        for name in (*_SETTERS, *_FLAGS):
            # torch refuses to tell once its two ways to set a precision are mixed.
            with contextlib.suppress(RuntimeError):
                values[name] = getattr(torch, name)() if name in _SETTERS else operator.attrgetter(name)(torch.backends)
    return values


@contextlib.contextmanager
def _applied(values: dict[str, Any], autocast: dict[str, torch.dtype]) -> Iterator[None]:
    """Give this process another's `_values`, and its dtype for each kind of device that autocasts in the block."""
    own = _values()
    for name, value in values.items():
        if value == own.get(name):
            continue
        if name in _SETTERS:
            getattr(torch, _SETTERS[name])(value)
        else:
            backend, flag = name.split(".")
            setattr(getattr(torch.backends, backend), flag, value)
    with contextlib.ExitStack() as stack:
        for kind, dtype in autocast.items():
            stack.enter_context(torch.autocast(kind, dtype))
        yield
