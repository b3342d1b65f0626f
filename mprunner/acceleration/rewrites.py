"""Operations that are recorded as others, which a graph can hold. Each gives `NotImplemented` to be left as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from mprunner.acceleration.lowering.rules import check

aten = torch.ops.aten


def _new_full(like: torch.Tensor, size: Any, value: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
    """Rewrite `new_full` and its kin as constants, since they read only a dtype. Uninitialised memory is zero."""
    return torch.full(size, value, dtype=dtype or like.dtype)


def _full_like(like: torch.Tensor, value: Any, **how: Any) -> torch.Tensor:
    return _new_full(like, like.shape, value, **how)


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


def _batch_norm(
    values: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, rate: float, eps: float
) -> Any:
    """Rewrite batch normalisation, whose kernel changes its statistics without saying so.

    Outside training it is a product and a sum, whose other operands are worked out once for each set of weights.
    """
    axes, shape = [0, *range(2, values.ndim)], (-1, *[1] * (values.ndim - 2))
    if training:
        spread, centre = torch.var_mean(values, axes, correction=0)
        if mean is not None:
            count = values.numel() // len(centre)
            mean.copy_(rate * centre + (1 - rate) * mean)
            var.copy_(rate * count / (count - 1) * spread + (1 - rate) * var)
        mean, var = centre, spread
    inverse = (var + eps).rsqrt()
    scale = inverse if weight is None else inverse * weight
    if training:
        values, shift = values - mean.reshape(shape), torch.zeros_like(scale) if bias is None else bias
    else:
        shift = -mean * scale if bias is None else bias - mean * scale
    saved = (mean, inverse) if training else (torch.zeros(0), torch.zeros(0))
    return (values * scale.reshape(shape) + shift.reshape(shape)).to(values.dtype), *saved


def solve_by_inverse(matrix: torch.Tensor, other: torch.Tensor, *, left: bool = True, **how: Any) -> Any:
    """Solve a triangular system of weights, whose inverse is then worked out outside the graph."""
    inverse = torch.linalg.solve_triangular(matrix, torch.eye(matrix.shape[-1], dtype=matrix.dtype), **how)
    return inverse @ other if left else other @ inverse


def _attention(query: Any, key: Any, value: Any, dropout_p: float = 0.0, is_causal: bool = False, **how: Any) -> Any:
    """Rewrite the fused kernel of attention as torch's plain one."""
    how |= {"dropout_p": dropout_p, "is_causal": is_causal, "enable_gqa": query.shape[1] != key.shape[1]}
    return aten._scaled_dot_product_attention_math(query, key, value, **how)


def _lstm_layer(steps: torch.Tensor, *given: Any) -> Any:
    """Rewrite the fused kernel for one layer of an LSTM, in one direction."""
    *weights, hidden, cell, is_reversed, _, _, _, _, has_biases, _, _, _ = given
    biases, outputs = weights[2:] if has_biases else (None, None), []
    inputs = F.linear(steps, weights[0], biases[0]).unbind()
    for one in reversed(inputs) if is_reversed else inputs:
        enter, keep, new, show = (F.linear(hidden, weights[1], biases[1]) + one).chunk(4, -1)
        cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
        hidden = show.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return torch.stack(outputs[::-1] if is_reversed else outputs), hidden, cell, torch.zeros(0)


def _assertion(condition: torch.Tensor, *_: Any, **__: Any) -> None:
    check(condition.bool())


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.zeros_like.default: functools.partial(_full_like, value=0),
    aten.ones_like.default: functools.partial(_full_like, value=1),
    aten.empty_like.default: functools.partial(_full_like, value=0),
    aten.full_like.default: _full_like,
    aten.new_zeros.default: functools.partial(_new_full, value=0),
    aten.new_ones.default: functools.partial(_new_full, value=1),
    aten.new_empty.default: functools.partial(_new_full, value=0),
    aten.new_full.default: _new_full,
    aten.empty.memory_format: _empty,
    aten.index_put_.default: _put_by_mask,
    aten.index_put.default: lambda target, *args: _put_by_mask(target.clone(), *args),
    aten.index.Tensor: _index_by_mask,
    aten.native_batch_norm.default: _batch_norm,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten.mkldnn_rnn_layer.default: _lstm_layer,
    aten._assert_async.default: _assertion,
    aten._assert_async.msg: _assertion,
    aten._linalg_check_errors.default: lambda info, *_, **__: check(info == 0),
    aten._nested_tensor_from_mask_left_aligned.default: lambda *_: False,  # see `encoders`
}


def one_hot(tensor: torch.Tensor, num_classes: int = -1) -> Any:
    """Do what torch's `one_hot` does, without reading the values in Python."""
    if num_classes < 0 or tensor.dtype != torch.int64:
        return NotImplemented
    check((tensor >= 0) & (tensor < num_classes))
    return (tensor.unsqueeze(-1) == torch.arange(num_classes)).long()
