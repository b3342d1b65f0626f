"""A recurrent policy's state in torch's tensors, which stays on their device from step to step."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from mprunner.policy.state_leaf import StateAdapter, StateLeaf


class TorchState(StateAdapter):
    def leaf_class(self, value: Any) -> type[StateLeaf] | None:
        if not isinstance(value, torch.Tensor):
            return None
        return _TensorLeaf if value.is_cpu else _DeviceLeaf


class _TensorLeaf(StateLeaf):
    """A leaf that is a tensor on the CPU."""

    def can_pass_on(self, new: Any) -> bool:
        return bool(new.is_contiguous() and not new.requires_grad and new.device == self.value.device)

    def write_in_place(self, rows: Any, new: Any) -> bool:
        if self.value.dtype is torch.bfloat16:
            with torch.inference_mode():  # which the policy may have used
                self.value.movedim(self.axis, 0)[rows] = self.convert(np.ascontiguousarray(new))
        else:
            self.turned(self.value.numpy())[rows] = new  # several times quicker than torch's indexing
        return True

    def copied(self) -> Any:
        return self.value.clone()

    def address(self, value: Any) -> int:
        return int(value.data_ptr())


class _DeviceLeaf(_TensorLeaf):
    """A leaf on a device such as a GPU, whose values never pass through the host during a call."""

    def rows_of(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return value.movedim(self.axis, 0)
        return super().rows_of(value)

    def made_alike(self, new: Any) -> Any:
        given = self.value
        is_tensor = isinstance(new, torch.Tensor) and new.shape == given.shape
        if is_tensor and (new.dtype == given.dtype or (new.is_floating_point() and given.is_floating_point())):
            return given.new_empty(given.shape).copy_(new.detach())
        return super().made_alike(new)

    def write(self, rows: Any, new: Any, is_alone: bool = True) -> None:
        value = self.value.clone()
        value.movedim(self.axis, 0)[rows] = (new if isinstance(new, torch.Tensor) else self.convert(new.copy())).to(
            value
        )
        self.own(value)
