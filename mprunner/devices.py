"""Moving tensors to a device such as a GPU and back, with few copies and few waits."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any


def is_on_device(value: Any) -> bool:
    """Whether it is a tensor that is not on the CPU."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and not value.is_cpu


def to_device(tensor: Any, device: Any, dtype: Any = None) -> Any:
    """It travels as the bytes that it is, and is cast there. For a device without float64, that becomes float32."""
    try:
        moved = tensor.to(device)
    except TypeError:  # how Apple's GPUs refuse it
        if tensor.dtype is not sys.modules["torch"].float64:
            raise
        moved = (tensor.float() if dtype is None else tensor.to(dtype)).to(device)
    return moved if dtype is None else moved.to(dtype)


def fetched(value: Any) -> Any:
    """`value` with all of its tensors on the CPU, after one copy from each device. Mappings become dicts."""
    found: dict[Any, list[Any]] = {}
    _replace(value, lambda tensor: found.setdefault(tensor.device, []).append(tensor))
    copies = {key: copy for tensors in found.values() for key, copy in _fetch_together(tensors).items()}
    return _replace(value, lambda tensor: copies[id(tensor)]) if copies else value


def holds_any(value: Any) -> bool:
    """Whether `fetched` has anything to do."""
    found: list[Any] = []
    _replace(value, found.append)
    return bool(found)


def _replace(value: Any, function: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _replace(part, function) for key, part in value.items()}
    if isinstance(value, tuple | list):
        items = [_replace(part, function) for part in value]
        return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
    return function(value) if is_on_device(value) and value.layout == sys.modules["torch"].strided else value


def _fetch_together(tensors: list[Any]) -> dict[int, Any]:
    """Each tensor's copy, by its `id`."""
    torch = sys.modules["torch"]
    if len(tensors) == 1:
        return {id(tensors[0]): tensors[0].detach().cpu()}
    ordered = sorted(tensors, key=lambda tensor: -tensor.element_size())  # so that each begins aligned
    flat = [tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in ordered]
    pieces = torch.cat(flat).cpu().split([len(one) for one in flat])
    return {id(one): piece.view(one.dtype).view(one.shape) for one, piece in zip(ordered, pieces, strict=True)}
