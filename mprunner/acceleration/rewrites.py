"""Operations that are recorded as others, which a graph can hold. Each gives `NotImplemented` to be left as it is."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def _filled_like(value: Any) -> Callable[..., Any]:
    """Rewrite `zeros_like` and its kin as constants, since they read only a shape. Uninitialised memory is zero."""

    def rewrite(like: torch.Tensor, *given: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
        return torch.full(like.shape, given[0] if given else value, dtype=dtype or like.dtype)

    return rewrite


def _new_filled(value: Any) -> Callable[..., Any]:
    def rewrite(like: torch.Tensor, size: Any, *given: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
        return torch.full(size, given[0] if given else value, dtype=dtype or like.dtype)

    return rewrite


def _empty(size: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
    return torch.zeros(size, dtype=dtype)


def _put_by_mask(target: torch.Tensor, indices: list[Any], values: torch.Tensor, accumulate: bool = False) -> Any:
    """Rewrite `x[mask] = value` without the list of places, whose length would vary."""
    *before, mask = indices
    if accumulate or mask is None or mask.dtype != torch.bool or any(index is not None for index in before):
        return NotImplemented
    after = target.ndim - len(before) - mask.ndim
    if any(size != 1 for size in values.shape[: max(0, values.ndim - after)]):
        return NotImplemented
    values = values.reshape(values.shape[max(0, values.ndim - after) :])
    return target.copy_(torch.where(mask.reshape(*mask.shape, *[1] * after), values, target))


def _index_by_mask(values: torch.Tensor, indices: list[Any]) -> Any:
    """Rewrite `x[mask]` with a list of places, which is a constant if the mask is."""
    if not any(index is not None and index.dtype == torch.bool for index in indices):
        return NotImplemented
    places: list[Any] = []
    for index in indices:
        places += index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index]
    return aten.index.Tensor(values, places)


def _batch_norm(values: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, _: float, eps: float) -> Any:
    """Rewrite batch normalisation in training mode without the update of statistics, which its result ignores."""
    if not training:
        return NotImplemented
    axes, shape = [0, *range(2, values.ndim)], (-1, *[1] * (values.ndim - 2))
    centre = values.mean(axes, keepdim=True)
    scale = ((values - centre).square().mean(axes, keepdim=True) + eps).rsqrt()
    result = (values - centre) * scale
    result = result if weight is None else result * weight.reshape(shape)
    return result if bias is None else result + bias.reshape(shape), centre.flatten(), scale.flatten()


def _solve_triangular(matrix: torch.Tensor, other: torch.Tensor, *, left: bool = True, **how: Any) -> Any:
    """Solve by the inverse, as for a `MultivariateNormal`. That of weights is worked out outside the graph."""
    size = matrix.shape[-1]
    identity = torch.eye(size, dtype=matrix.dtype).expand(matrix.shape)
    with warnings.catch_warnings(action="ignore"):  # its successor is the very operation that this replaces
        inverse = torch.triangular_solve(identity, matrix, **how).solution
    return inverse @ other if left else other @ inverse


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.zeros_like.default: _filled_like(0),
    aten.ones_like.default: _filled_like(1),
    aten.empty_like.default: _filled_like(0),
    aten.full_like.default: _filled_like(None),
    aten.new_zeros.default: _new_filled(0),
    aten.new_ones.default: _new_filled(1),
    aten.new_empty.default: _new_filled(0),
    aten.new_full.default: _new_filled(None),
    aten.empty.memory_format: _empty,
    aten.index_put_.default: _put_by_mask,
    aten.index.Tensor: _index_by_mask,
    aten.native_batch_norm.default: _batch_norm,
    aten.linalg_solve_triangular.default: _solve_triangular,
}


def one_hot(tensor: torch.Tensor, num_classes: int = -1) -> Any:
    """Do what torch's `one_hot` does, without reading the values in order to check them."""
    return NotImplemented if num_classes < 0 else (tensor.unsqueeze(-1) == torch.arange(num_classes)).long()
