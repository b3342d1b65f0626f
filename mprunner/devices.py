"""How the `.torch()` methods and torch policies get their tensors onto a device such as a GPU."""

from __future__ import annotations

from typing import Any


def to_device(tensor: Any, device: Any, dtype: Any = None) -> Any:
    """Move a tensor as the bytes that it is, and cast it there. On a device without float64, that becomes float32."""
    try:
        moved = tensor.to(device)
    except TypeError:  # how Apple's GPUs refuse it
        if not (tensor.is_floating_point() and tensor.element_size() == 8):
            raise
        moved = (tensor.float() if dtype is None else tensor.to(dtype)).to(device)
    return moved if dtype is None else moved.to(dtype)
