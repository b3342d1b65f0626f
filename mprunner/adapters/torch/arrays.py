"""torch's tensors as numpy arrays, and their way back from a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mprunner.spaces.casting import ArrayAdapter


class TorchArrays(ArrayAdapter):
    is_tensor = True

    def matches(self, cls: type) -> bool:
        return issubclass(cls, torch.Tensor)

    def to_numpy(self, value: Any) -> np.ndarray:
        try:
            return value.numpy()  # type: ignore[no-any-return]
        except (RuntimeError, TypeError):
            if value.is_cpu and not value.requires_grad and value.dtype is not torch.bfloat16:
                raise
            value = value.detach().cpu()
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy()  # type: ignore[no-any-return]

    def quickest_converter(self, cls: Any) -> Callable[[Any], np.ndarray]:
        return cls.numpy  # type: ignore[no-any-return]

    def from_numpy(self, array: np.ndarray, like: Any) -> torch.Tensor:
        return torch.from_numpy(array).to(like.device)

    def is_on_device(self, value: Any) -> bool:
        return not value.is_cpu

    def fetch(self, values: list[Any]) -> dict[int, Any]:
        copies: dict[int, Any] = {}
        dense = [tensor for tensor in values if tensor.layout == torch.strided]
        for device in {tensor.device for tensor in dense}:
            copies |= _fetch_together([tensor for tensor in dense if tensor.device == device])
        return copies


def _fetch_together(tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    if len(tensors) == 1:
        return {id(tensors[0]): tensors[0].detach().cpu()}
    ordered = sorted(tensors, key=lambda tensor: -tensor.element_size())  # so that each begins aligned
    flat = [tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in ordered]
    pieces = torch.split(torch.cat(flat).cpu(), [len(one) for one in flat])
    return {id(one): piece.view(one.dtype).view(one.shape) for one, piece in zip(ordered, pieces, strict=True)}
