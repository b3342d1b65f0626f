"""Saves the tensors that an env holds, with their gradients and the memory that they share."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from mprunner.envs.adapter import Reduced, StateTypes
from mprunner.envs.state.memory import TensorAdapter
from mprunner.envs.state.objects import set_attributes
from mprunner.libraries import loaded_types
from mprunner.serialize.walk import attributes_of


def _load_tensor(data: Any, is_parameter: bool, requires_grad: bool, grad: Any) -> Any:
    """Rebuild a tensor from `data`, which is an array to share memory with, or a tensor."""
    made = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
    made = torch.nn.Parameter(made, requires_grad) if is_parameter else made.requires_grad_(requires_grad)
    made.grad = grad
    return made


class TorchInEnvs(TensorAdapter):
    tensors = (torch.Tensor,)
    # An env may hold the global generator, whose state the runner saves.
    stored_names: ClassVar[Mapping[str, Any]] = {"tensor": _load_tensor, "torch": torch.default_generator}

    def state_types(self) -> StateTypes:
        logs = loaded_types(("torch.utils.tensorboard.writer", "SummaryWriter"))
        return StateTypes(render_resources=logs, whole_pickles=("torch",))

    def memory_of(self, tensor: torch.Tensor) -> np.ndarray | int | None:
        if type(tensor) in (torch.Tensor, torch.nn.Parameter):
            with contextlib.suppress(RuntimeError, TypeError):  # on another device, or of a dtype that numpy lacks
                return tensor.detach().numpy()
        if tensor.layout is not torch.strided:
            return None
        return tensor.untyped_storage().data_ptr() or None

    def reduce_tensor(self, tensor: torch.Tensor, shared: np.ndarray | None) -> Reduced | None:
        grad = tensor.grad if tensor.is_leaf else None  # which torch's own pickle drops
        if shared is None and grad is None:
            return None
        data = tensor.detach() if shared is None else shared
        arguments = data, isinstance(tensor, torch.nn.Parameter), tensor.requires_grad and tensor.is_leaf, grad
        return _load_tensor, arguments, attributes_of(tensor), None, None, set_attributes
