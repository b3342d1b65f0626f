"""How torch's modules are called: with tensors of their own dtype and device, and without gradients."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from mprunner import devices
from mprunner.adapters.torch import settings
from mprunner.libraries import loaded_types
from mprunner.policy import hints
from mprunner.policy.adapter import Call, Convert, Converters, FrameworkAdapter, Function, PolicyAdapter, target_of
from mprunner.policy.binding import Setting
from mprunner.policy.calling import Policy

_NO_FORWARD = (
    "this module has no forward, so name the method that acts and its outputs, as in "
    'Policy(agent, "get_action_and_value", outputs=("action", "logprob", None, "value"))'
)
# What torch says when a batch is used as one number, or as one observation.
_NOT_ONE_NUMBER = ("is ambiguous", "can be converted to Python scalars", "cannot be converted to Scalar")
_NOT_ONE_OBSERVATION = "out of bounds for dimension 0"


def uncompiled(obj: Any) -> Any:
    """Return the module inside what `torch.compile` returned, or else `obj`."""
    return obj._orig_mod if isinstance(obj, loaded_types(("torch._dynamo.eval_frame", "OptimizedModule"))) else obj


class Tensors(Converters):
    """Gives tensors on the device of a policy's weights, with floats in the dtype of those."""

    gives_tensors = True

    def __init__(self, owner: Any, all_float32: bool = False) -> None:
        """`owner` is a module, or has modules as attributes. `all_float32` also casts observations of integers."""
        parts = [owner] if isinstance(owner, torch.nn.Module) else getattr(owner, "__dict__", {}).values()
        modules = [part for part in parts if isinstance(part, torch.nn.Module)]
        tensors = (tensor for module in modules for group in (module.parameters, module.buffers) for tensor in group())
        sample = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0, device="cpu"))
        self._device = sample.device
        self._dtype = torch.float32 if all_float32 else sample.dtype
        self._casts_integers = all_float32
        self._is_on_cpu = sample.is_cpu

    def obs(self, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array  # text, and scalars of a variable-size item
        return self._tensor(array, self._dtype if self._casts_integers or array.dtype.kind == "f" else None)

    def input(self, array: np.ndarray) -> Any:
        return self._tensor(array, self._dtype if array.dtype.kind == "f" else None)

    def state(self, array: np.ndarray) -> Any:
        return self._tensor(array, None)

    def _tensor(self, array: np.ndarray, dtype: torch.dtype | None) -> Any:
        tensor = torch.from_numpy(array)
        if not self._is_on_cpu:
            return devices.to_device(tensor, self._device, dtype)
        return tensor if dtype is None else tensor.to(dtype)

    def for_obs(self, dtype: np.dtype[Any]) -> Convert:
        return self._copying(self.obs, dtype)

    def for_input(self, dtype: np.dtype[Any]) -> Convert:
        return self._copying(self.input, dtype)

    def _copying(self, convert: Convert, dtype: np.dtype[Any]) -> Convert:
        if not self._is_on_cpu:
            return convert  # the way to the device is a copy
        probe, from_numpy = np.empty(0, dtype), torch.from_numpy
        wanted = convert(probe).dtype
        if wanted == from_numpy(probe).dtype:
            return lambda array: from_numpy(array.copy())
        return lambda array: from_numpy(array.copy()).to(wanted)

    def for_state(self, like: Any) -> Convert:
        if isinstance(like, torch.Tensor) and like.dtype is torch.bfloat16:
            return lambda array: self.state(array).bfloat16()
        return torch.from_numpy if self._is_on_cpu else self.state


class ModuleAdapter(PolicyAdapter):
    """A `torch.nn.Module`, or a method of one."""

    priority = 10

    def matches(self, policy: Policy) -> bool:
        return isinstance(target_of(policy)[1], torch.nn.Module)

    def bind(self, policy: Policy, setting: Setting) -> Call:
        call = super().bind(policy, setting)
        call.converters = Tensors(call.owner)
        return call

    def require_tensors(self, policy: Policy) -> None:
        pass


class Torch(FrameworkAdapter):
    def without_gradients(self, function: Function) -> Function:
        """Switch gradients off around `function`. `torch.no_grad()` would cost several times as much on each call."""
        has_gradients, set_gradients = torch.is_grad_enabled, torch._C._set_grad_enabled

        def call(*args: Any, **kwargs: Any) -> Any:
            before = has_gradients()
            try:  # first, or a Ctrl-C could leave the caller without gradients
                set_gradients(False)
                return function(*args, **kwargs)
            finally:
                set_gradients(before)

        return call

    def forward_of(self, obj: Any) -> Function | None:
        return uncompiled(obj).forward if isinstance(obj, torch.nn.Module) else None

    def is_method(self, obj: Any) -> bool:
        return isinstance(obj, torch._C.ScriptMethod)

    def on_host(self) -> AbstractContextManager[Any] | None:
        return torch.device("cpu") if torch._C._len_torch_function_stack() else None

    def converters_for_act(self, owner: Any) -> Converters:
        return Tensors(owner, all_float32=True)

    def hint(self, error: Exception) -> str | None:
        if type(error) is NotImplementedError:
            raised_in = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)][-1:]
            return _NO_FORWARD if raised_in == [torch.nn.Module.forward.__code__] else None
        if type(error) is IndexError:
            return hints.BATCHES if _NOT_ONE_OBSERVATION in str(error) else None
        if type(error) in (TypeError, ValueError, RuntimeError) and any(text in str(error) for text in _NOT_ONE_NUMBER):
            return hints.BATCHES
        return None

    def settings(self) -> Callable[[], AbstractContextManager[None]]:
        return settings.captured()

    def threads(self) -> int:
        return torch.get_num_threads()

    def set_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def needs_spawn(self, parts: list[Any]) -> bool:
        """Look for tensors on a device, which a fork of a process that has used it cannot use."""
        return any(isinstance(part, torch.Tensor) and not part.is_cpu for part in parts)
