"""The settings of torch that belong to a process or a thread, and that decide what a policy computes."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from mprunner import interrupts
from mprunner.policy.adapter import FrameworkAdapter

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
    """The settings of one process."""

    values: dict[str, Any]  # by their getters in `torch`, or their names in `torch.backends`
    autocast: dict[str, Any]  # the dtype, by the kinds of device for which it is on

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give this process these settings. Only autocasting ends with the block."""
        own = _values()
        for name, value in self.values.items():
            if value == own.get(name):
                continue
            if name in _SETTERS:
                getattr(torch, _SETTERS[name])(value)
            else:
                backend, flag = name.split(".")
                setattr(getattr(torch.backends, backend), flag, value)
        with contextlib.ExitStack() as stack:
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield


class SettingsAdapter(FrameworkAdapter):
    def settings(self) -> TorchSettings:
        kinds = [kind for kind in _AUTOCAST_DEVICES if torch.amp.is_autocast_available(kind)]
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
        return TorchSettings(_values(), autocast)

    def threads(self) -> int:
        return torch.get_num_threads()

    def set_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def needs_spawn(self, parts: list[Any]) -> bool:
        """Look for tensors on a device, which a fork of a process that has used it cannot use."""
        return any(isinstance(part, torch.Tensor) and not part.is_cpu for part in parts)


def _values() -> dict[str, Any]:
    values = {}
    with interrupts.held(but_ctrl_c=True):
        for name in (*_SETTERS, *_FLAGS):
            with contextlib.suppress(
                RuntimeError
            ):  # torch refuses to tell once its two ways to set a precision are mixed
                values[name] = getattr(torch, name)() if name in _SETTERS else operator.attrgetter(name)(torch.backends)
    return values
