"""`RunningNorm`: observations normalised inside the policy."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from mprunner import arguments, devices
from mprunner.learning.moments import EPSILON, Moments
from mprunner.results import Episode, History, Rollout
from mprunner.spaces.casting import as_array


class RunningNorm(torch.nn.Module):
    """Computes `(x - mean) / std` within `±clip`, by the statistics of everything given to `update`.

    Calling it never changes them, in training mode or not. They are buffers, so they reach the
    workers with the policy's weights and are saved with them. Update after a batch's last gradient
    step, so that its stored log-probabilities are those of the policy being trained.

    Args:
        shape: of one item, such as `observation_space.shape`. Inputs have any axes before it.
        clip: `math.inf` clips nothing.

    Attributes:
        count, mean, var: the statistics, to read. Before any update they are 0, 0 and 1.
    """

    shift: torch.Tensor
    scale: torch.Tensor
    count: torch.Tensor
    mean: torch.Tensor
    var: torch.Tensor

    def __init__(self, shape: int | Sequence[int], clip: float = 10.0) -> None:
        super().__init__()
        if isinstance(shape, Space):
            raise TypeError(f"shape: expected an integer or a tuple, found the space {shape}. Pass its .shape")
        self.shape = tuple(arguments.integer("shape", n) for n in (shape if isinstance(shape, Sequence) else [shape]))
        self.clip = arguments.positive("clip", clip)
        # Acting uses these two, in the network's dtype. The statistics need float64 to go on moving.
        self.register_buffer("shift", torch.zeros(self.shape))
        self.register_buffer("scale", torch.ones(self.shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        for name, value in (("mean", 0), ("var", 1)):
            precise = torch.full(self.shape, value, dtype=torch.float64, device="cpu")
            self.register_buffer(name, _moved_if_possible(precise, self.shift.device))

    def forward(self, x: Any) -> Any:
        """Normalise `x` `[..., *shape]`, in the module's dtype. An array gives an array, of at least float32."""
        shift = self.shift
        if isinstance(x, np.ndarray):
            normed = self.forward(devices.to_device(torch.from_numpy(x.copy()), shift.device))
            return as_array(normed.to(torch.promote_types(normed.dtype, torch.float32)))
        if not torch.jit.is_tracing():  # type: ignore[attr-defined]  # which warns of branches on sizes
            self._leading("x", x.shape)
        x = x if x.dtype is shift.dtype else x.to(shift.dtype)
        return ((x - shift) * self.scale).clamp(-self.clip, self.clip)

    def update(self, data: Any, valid: Any = None) -> None:
        """Add `data` to the statistics: the `obs` of a result, or an array or tensor `[..., *shape]`.

        `valid` marks the rows that count, on the first axes. A `Rollout` brings its own.
        """
        if isinstance(data, Rollout | History | Episode):
            data, valid = data.obs, getattr(data, "valid", None) if valid is None else valid
        if isinstance(data, Mapping | tuple):
            raise TypeError(
                "data: expected one array, found several; call update(batch.obs[key], batch.valid), "
                "or with several agents update(batch.agent(name))"
            )
        rows = as_array(data)
        if rows.dtype.kind not in "biuf":
            raise TypeError(f"data: expected a result, or numbers [..., *{self.shape}], found {data!r:.80}")
        leading = self._leading("data", rows.shape)
        if valid is not None:
            mask = as_array(valid)
            if mask.dtype != bool or mask.shape != leading[: mask.ndim]:
                raise ValueError(f"valid: expected bools of shape {leading}, found {mask.dtype} of shape {mask.shape}")
            rows = rows if mask.all() else rows[mask]
        before = Moments(int(self.count), as_array(self.mean), as_array(self.var))
        count, mean, var = before.including("data", rows.reshape(rows.size // math.prod(self.shape), *self.shape))
        if count > before.n:
            values = {"count": count, "mean": mean, "var": var, "shift": mean, "scale": (var + EPSILON) ** -0.5}
            for name, value in values.items():
                buffer = self.get_buffer(name)
                buffer.copy_(torch.as_tensor(value, dtype=buffer.dtype, device="cpu"))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Cast or move the buffers, but keep the statistics in float64 and on a device that has that type."""
        statistics = self.count, self.mean, self.var

        def keeping_precision(tensor: torch.Tensor) -> torch.Tensor:
            if not any(tensor is one for one in statistics):
                return fn(tensor)  # type: ignore[no-any-return]
            try:
                after: torch.Tensor = fn(tensor)
            except TypeError:  # as in `_moved_if_possible`
                return tensor.cpu()
            return after if after.dtype == tensor.dtype else _moved_if_possible(tensor, after.device)

        return super()._apply(keeping_precision, recurse)

    def _leading(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the axes of `shape` that come before an item's own. Raises if those are not at its end."""
        split = len(shape) - len(self.shape)
        if split < 0 or shape[split:] != self.shape:
            raise ValueError(f"{name}: expected a shape that ends in {self.shape}, found {tuple(shape)}")
        return tuple(shape[:split])

    def extra_repr(self) -> str:
        return f"{self.shape}, clip={self.clip:g}"


def _moved_if_possible(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    try:
        return tensor.to(device)
    except TypeError:  # how Apple's GPUs refuse float64
        return tensor.cpu()
