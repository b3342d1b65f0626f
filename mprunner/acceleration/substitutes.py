"""What the exporter is given in the place of operations that it lacks, or would translate badly."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten

_SHIFT = 6  # from here on, three terms of Stirling's series are exact to 1e-8


def _lgamma(tensor: torch.Tensor) -> torch.Tensor:
    """Compute `lgamma`, which the densities of Beta and Gamma need. Negative numbers go by Euler's reflection."""
    given = tensor.double()
    x = torch.where(given < 0, 1 - given, given)
    z = x + _SHIFT
    series = (1 / 12 - (1 / 360 - 1 / 1260 / (z * z)) / (z * z)) / z
    below = (x.unsqueeze(-1) + torch.arange(_SHIFT, dtype=torch.float64)).log().sum(-1)
    result = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series - below
    reflected = math.log(math.pi) - _sin_pi(given - given.floor()).log() - result
    return torch.where(given < 0, reflected, result).to(tensor.dtype)


def _digamma(tensor: torch.Tensor) -> torch.Tensor:
    given = tensor.double()
    x = torch.where(given < 0, 1 - given, given)
    z = x + _SHIFT
    series = (1 / 12 - (1 / 120 - 1 / 252 / (z * z)) / (z * z)) / (z * z)
    below = (1 / (x.unsqueeze(-1) + torch.arange(_SHIFT, dtype=torch.float64))).sum(-1)
    result, fraction = z.log() - 0.5 / z - series - below, given - given.floor()
    reflected = result - math.pi * _sin_pi(0.5 - fraction) / _sin_pi(fraction) * (fraction / fraction)  # NaN at poles
    return torch.where(given < 0, reflected, result).to(tensor.dtype)


def _sin_pi(x: torch.Tensor) -> torch.Tensor:
    return (math.pi * x).sin()


def _xlogy(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.where(x == 0, torch.zeros_like(y), x * y.log())


def _bce_with_logits(logits: torch.Tensor, target: torch.Tensor, weight: Any, positive: Any, reduction: int = 1) -> Any:
    """Compute the cross-entropy behind a `Bernoulli`'s log-probability."""
    if weight is not None or positive is not None or reduction:
        return aten.binary_cross_entropy_with_logits(logits, target, weight, positive, reduction)
    return logits.clamp(min=0) - logits * target + (1 + (-logits.abs()).exp()).log()


def _split_apart(tensor: torch.Tensor, size: int, dim: int = 0) -> list[torch.Tensor]:
    """Split an LSTM's gates into copies. It writes to each, which for views would take a scatter."""
    return [part.clone() for part in tensor.split(size, dim)]


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    aten.view.default: aten.reshape.default,  # since the exporter's tensors may have other strides
    aten._unsafe_view.default: aten.reshape.default,
    aten.unsafe_split.Tensor: _split_apart,
    aten.lgamma.default: _lgamma,
    aten.digamma.default: _digamma,
    aten.xlogy.Tensor: _xlogy,
    aten.binary_cross_entropy_with_logits.default: _bce_with_logits,
}
