"""What the walks over a policy need to know about torch's tensors and modules."""

from __future__ import annotations

import ctypes
import operator
from typing import Any

import torch

from mprunner.libraries import loaded_types
from mprunner.serialize.adapter import ObjectAdapter

_LIBRARIES = ("torch.", "tensordict.", "torchrl.")  # whose modules keep their own books in private attributes


class TorchObjects(ObjectAdapter):
    constants = (torch.dtype, torch.device, torch.Size)
    faithful_modules = ("torch.nn.modules.", "torch.optim.")
    private_modules = ("torch._dynamo", "torch.fx", "torch.jit")
    unspoken_names = ("_modules", "_buffers", "_parameters")
    layout_probes = (torch.Tensor.data_ptr, torch.Tensor.stride, operator.attrgetter("shape", "dtype", "requires_grad"))

    def is_array(self, obj: Any) -> bool:
        return issubclass(type(obj), torch.Tensor)

    def bytes_of(self, array: Any) -> bytes | None:
        try:
            plain = array.detach().cpu().contiguous()
            return bytes((ctypes.c_char * plain.nbytes).from_address(plain.data_ptr())) if plain.nbytes else b""
        except (RuntimeError, ValueError):  # sparse, or not yet initialised
            return None

    def view_of(self, array: Any) -> Any:
        return array.detach()

    def scratch_types(self) -> tuple[type, ...]:
        return torch.distributions.Distribution, *loaded_types(("torch.nn.utils.parametrizations", "_SpectralNorm"))

    def is_derived(self, holder: Any, name: str) -> bool:
        if not issubclass(type(holder), torch.nn.Module):
            return False
        hooks = vars(holder).get("_forward_pre_hooks", {}).values()
        by_torch = [hook for hook in hooks if type(hook).__module__.startswith("torch.nn.utils")]
        weights = [getattr(hook, "name", None) or getattr(hook, "_tensor_name", "") for hook in by_torch]
        if name == "training" or (name.startswith("_") and str(type(holder).__module__).startswith(_LIBRARIES)):
            return name not in ("_modules", "_parameters") and (name != "_buffers" or bool(weights))
        return name in weights
