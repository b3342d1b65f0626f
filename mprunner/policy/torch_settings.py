"""The settings of torch that belong to a process or a thread, and that decide what a policy computes."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from mprunner import handlers
from mprunner.serialize import walk
from mprunner.spaces import casting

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


class TorchSettings(NamedTuple):
    values: dict[str, Any]  # by their getters in `torch`, or their names in `torch.backends`
    autocast: dict[str, Any]  # the dtype, by the kinds of device for which it is on


def present() -> TorchSettings | None:
    """None unless torch is loaded."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    kinds = [kind for kind in _AUTOCAST_DEVICES if torch.amp.is_autocast_available(kind)]
    autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    return TorchSettings(_values(torch), autocast)


def _values(torch: Any) -> dict[str, Any]:
    values = {}
    for name in (*_SETTERS, *_FLAGS):
        with handlers.suppress(RuntimeError):  # torch refuses to tell once its two ways to set a precision are mixed
            values[name] = getattr(torch, name)() if name in _SETTERS else operator.attrgetter(name)(torch.backends)
    return values


@contextlib.contextmanager
def applied(settings: TorchSettings | None) -> Iterator[None]:
    """Only autocasting ends with the block."""
    with contextlib.ExitStack() as stack:
        if settings is not None:
            import torch

            own = _values(torch)
            for name, value in settings.values.items():
                if value == own.get(name):
                    continue
                if name in _SETTERS:
                    getattr(torch, _SETTERS[name])(value)
                else:
                    backend, flag = name.split(".")
                    setattr(getattr(torch.backends, backend), flag, value)
            for kind, dtype in settings.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
        yield


def is_on_device(policy: Any) -> bool:
    """Whether it holds a tensor that is not on the CPU."""
    return any(casting.is_on_device(part.value) for part in walk.walk(policy, lambda _: True))
