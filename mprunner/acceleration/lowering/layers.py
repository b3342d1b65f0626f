"""Rules for matrix products, convolutions, pooling, resizing, normalisation, and the algebra of Gaussians."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from mprunner.acceleration.lowering.nodes import Node, constant, op, operand, part
from mprunner.acceleration.lowering.reductions import without_nan
from mprunner.acceleration.lowering.rules import DECOMPOSED, check, primitive, substitute

aten = torch.ops.aten

_MOST_UNROLLED = 128  # rows of a matrix that is factored or solved, each of which takes some nodes

DECOMPOSED.update(("addmv", "addr", "baddbmm", "affine_grid_generator"))
# For a policy that takes a gradient while it acts, as one that is guided by a critic does.
DECOMPOSED.update(f"{name}_backward" for name in ("threshold", "tanh", "sigmoid", "silu", "gelu", "elu", "leaky_relu"))
DECOMPOSED.update(("select_backward", "slice_backward", "_softmax_backward_data", "_log_softmax_backward_data"))
DECOMPOSED.update(("native_layer_norm_backward",))
DECOMPOSED.update(("nll_loss_forward", "nll_loss2d_forward", "_euclidean_dist"))


def _factor(x: Node, out: Tensor) -> Node:
    return operand(x.rough or x, out.dtype)


@primitive("mm", "bmm", "dot", "vdot")
def _product(out: Tensor, x: Node, y: Node) -> Node:
    return op("MatMul", _factor(x, out), _factor(y, out), shape=out.shape)


@primitive("mv")
def _product_with_vector(out: Tensor, x: Node, y: Node) -> Node:
    """Make the vector a column, since the runtime gives wrong numbers for a transposed matrix times a vector."""
    column = _factor(y, out).reshape([y.size, 1])
    return op("MatMul", _factor(x, out), column, shape=(len(out), 1)).reshape(out.shape)


@primitive("addmm")
def _addmm(out: Tensor, bias: Node, x: Node, y: Node, beta: float = 1, alpha: float = 1) -> Any:
    if not out.is_floating_point():
        return NotImplemented
    x, y, is_turned = _factor(x, out), _factor(y, out), y.kind == "Transpose" and y.dtype == out.dtype != torch.float16
    operands = [x, y.inputs[0] if is_turned else y, *[operand(bias, out.dtype)] * (beta != 0)]
    return op("Gemm", *operands, shape=out.shape, alpha=1.0, transB=int(is_turned))


@substitute("addmm")
def _scaled_addmm(bias: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    if x.is_floating_point() and alpha == beta == 1:
        return NotImplemented
    return alpha * (x @ y) + beta * bias if beta else alpha * (x @ y)


substitute("addbmm")(lambda bias, x, y, **how: torch.addmm(bias, x.transpose(0, 1).flatten(1), y.flatten(0, 1), **how))


@substitute("grid_sampler_2d")
def _grid_sample(x: Tensor, grid: Tensor, *how: Any) -> Tensor:
    """Use torch's decomposition, which differs from its kernel where a number is huge or NaN."""
    check(x.sum() * 0 == 0)
    check(grid.abs() < 1e4)
    return decomposition_table[aten.grid_sampler_2d.default](x, grid, *how)  # type: ignore[no-any-return]


@substitute("_trilinear")
def _trilinear(x: Tensor, y: Tensor, z: Tensor, *axes: Any) -> Tensor:
    """Compute what `nn.Bilinear` is made of. `axes` are those that each factor lacks, and then those to sum."""
    factors = [functools.reduce(torch.unsqueeze, sorted(new), one) for one, new in zip((x, y, z), axes, strict=False)]
    return (factors[0] * factors[1] * factors[2]).sum(axes[3])


def _each(values: Sequence[int] | int, rank: int) -> list[int]:
    """Return a size for each axis, of which torch may have been given one for all."""
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


@primitive("convolution")
def _convolution(out: Tensor, x: Node, weight: Node, bias: Node | None, *how: Any) -> Any:
    if not out.is_floating_point():
        return NotImplemented
    stride, padding, dilation, is_transposed, output_padding, groups = how
    operands, rank = [_factor(one, out) for one in (x, weight, bias) if one is not None], out.ndim - 2
    layout = {"strides": _each(stride, rank), "pads": _each(padding, rank) * 2, "dilations": _each(dilation, rank)}
    if is_transposed:
        layout["output_padding"] = _each(output_padding, rank)
    return op("ConvTranspose" if is_transposed else "Conv", *operands, shape=out.shape, group=groups, **layout)


def _max_pool(
    rank: int, out: Any, x: Node, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, *_: Any
) -> Any:
    """Pad as far at the end as torch's result reaches, which takes the place of `ceil_mode`."""
    sizes, strides, pads, dilations = (_each(one, rank) for one in (size, stride or size, padding, dilation))
    x = operand(x if len(x.shape) == rank + 2 else x.reshape([1, *x.shape]), torch.result_type(out[0], 1.0))
    shape = (*x.shape[:2], *out[0].shape[-rank:])
    for at, (old, new) in enumerate(zip(x.shape[2:], shape[2:], strict=True)):
        pads.append(max(0, (new - 1) * strides[at] + (sizes[at] - 1) * dilations[at] + 1 - old - pads[at]))
    if any(pad >= size for pad, size in zip(pads, sizes * 2, strict=True)) or not out[0].is_floating_point():
        return NotImplemented
    layout = {"kernel_shape": sizes, "strides": strides, "pads": pads, "dilations": dilations}
    values = op("MaxPool", x, shape=shape, **layout)
    is_above_least = op("Less", torch.finfo(x.dtype).min, values)  # the runtime starts from the least float
    places = part(op("MaxPool", x, shape=(), results=2, **layout), 1, shape, torch.int64)
    places = op("Mod", places, math.prod(x.shape[2:]))
    return without_nan(values, x).given(is_above_least), without_nan(places, x).given(is_above_least)


primitive("max_pool2d_with_indices")(functools.partial(_max_pool, 2))
primitive("max_pool3d_with_indices")(functools.partial(_max_pool, 3))


@substitute("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(x: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    """Gather each window's items, with its last one again and again where the window is a short one."""
    first, places = x.ndim - len(sizes), torch.tensor(0)
    for old, new in zip(x.shape[first:], sizes, strict=True):
        starts, ends = torch.arange(new) * old // new, -(-(torch.arange(new) + 1) * old // new)
        windows = torch.minimum(starts[:, None] + torch.arange(int((ends - starts).max())), ends[:, None] - 1)
        places = places[..., None, None] * old + windows
    places = places.permute(*range(0, places.ndim, 2), *range(1, places.ndim, 2)).reshape(math.prod(sizes), -1)
    values, which = x.flatten(first)[..., places].max(-1)
    return values, places[torch.arange(len(places)), which]


def _axis_by_axis(function: Callable[..., Tensor], rank: int, x: Tensor, *args: Any) -> Tensor:
    """Do an operation that is linear, and that works on each of the last `rank` axes by itself, as pooling does.

    The operation itself shows each axis's matrix. Where that only picks items, they are picked.
    """
    sizes = x.shape[-rank:]
    gain = function(torch.ones(1, 1, *sizes, dtype=torch.float64), *args).flatten()[0]  # below 1 beside padding
    result, has_sums = x, False
    for at, size in enumerate(sizes):
        rows = torch.eye(size, dtype=torch.float64).reshape(size, 1, *[1] * at, size, *[1] * (rank - 1 - at))
        matrix = function(rows.expand(size, 1, *sizes), *args)[:, 0].movedim(1 + at, 1)
        matrix = matrix.reshape(*matrix.shape[:2], -1)[..., 0]
        matrix = matrix / gain if at else matrix
        if ((matrix != 0).sum(0) == 1).all() and (matrix.sum(0) == 1).all():
            result = result.index_select(at - rank, matrix.argmax(0))
        elif x.is_floating_point():
            result = (result.movedim(at - rank, -1) @ matrix.to(x.dtype)).movedim(-1, at - rank)
            has_sums = True
        else:
            return NotImplemented  # type: ignore[no-any-return]
    if has_sums:
        check(result.sum() * 0 == 0)  # a matrix's zeros would spread an infinity
    return result


for _rank in (1, 2, 3):
    for _name in ("reflection_pad", "replication_pad", "upsample_nearest", "_upsample_nearest_exact"):
        substitute(f"{_name}{_rank}d")(functools.partial(_axis_by_axis, getattr(aten, f"{_name}{_rank}d"), _rank))
for _name in ("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "upsample_linear1d"):
    substitute(_name)(functools.partial(_axis_by_axis, getattr(aten, _name), int(_name[-2])))
for _name in ("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"):
    substitute(_name)(functools.partial(_axis_by_axis, getattr(aten, _name), int(_name[-2])))
for _name in ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    substitute(_name)(functools.partial(_axis_by_axis, getattr(aten, _name), 2))


@primitive("native_layer_norm")
def _layer_norm(out: Any, x: Node, shape: list[int], weight: Node | None, bias: Node | None, eps: float) -> Any:
    weight = constant(1.0).expand(shape) if weight is None else weight
    operands = [operand(one, x.dtype) for one in (x, weight, bias) if one is not None]
    whole = op("LayerNormalization", *operands, shape=(), axis=-len(shape), epsilon=eps, results=3)
    mean, inverse = (part(whole, number, out[1].shape, torch.float32) for number in (1, 2))
    return part(whole, 0, x.shape).given(op("Less", 0, inverse)), mean, inverse  # 0 if the variance has overflowed


@substitute("native_group_norm")
def _group_norm(x: Tensor, weight: Any, bias: Any, rows: int, _: int, __: int, groups: int, eps: float) -> Any:
    grouped, shape = x.reshape(rows, groups, -1), (-1, *[1] * (x.ndim - 2))
    result, mean, inverse = torch.native_layer_norm(grouped, grouped.shape[-1:], None, None, eps)
    result = result.reshape(x.shape) if weight is None else result.reshape(x.shape) * weight.reshape(shape)
    return result if bias is None else result + bias.reshape(shape), mean, inverse


@substitute("linalg_solve_triangular")
def _solve_triangular(
    matrix: Tensor, other: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    """Solve row by row, as a `MultivariateNormal` needs it for a scale that depends on the state."""
    size = matrix.shape[-1]
    if size > _MOST_UNROLLED:
        return NotImplemented
    if not left:
        return _solve_triangular(matrix.mT, other.mT, not upper, True, unitriangular).mT
    if upper:
        return _solve_triangular(matrix.flip(-1, -2), other.flip(-2), False, True, unitriangular).flip(-2)
    rows, rest = [], other.expand(*torch.broadcast_shapes(matrix.shape[:-2], other.shape[:-2]), -1, -1)
    for at in range(size):
        rows.append(rest[..., :1, :] if unitriangular else rest[..., :1, :] / matrix[..., at : at + 1, at : at + 1])
        rest = rest[..., 1:, :] - matrix[..., at + 1 :, at : at + 1] * rows[-1]
    return torch.cat(rows, -2)


@substitute("linalg_cholesky_ex")
def _cholesky(matrix: Tensor, upper: bool = False, check_errors: bool = False) -> Any:
    """Factor column by column. A matrix that is not positive definite is left to torch."""
    size = matrix.shape[-1]
    if size > _MOST_UNROLLED:
        return NotImplemented
    columns, rest = [], matrix.mT if upper else matrix
    for at in range(size):
        column = rest[..., :1] / rest[..., :1, :1].sqrt()
        columns.append(torch.nn.functional.pad(column, (0, 0, at, 0)))
        rest = rest[..., 1:, 1:] - column[..., 1:, :] * column[..., 1:, :].mT
    factor = torch.cat(columns, -1)
    check(factor == factor)
    return factor.mT if upper else factor, torch.zeros(matrix.shape[:-2], dtype=torch.int32)
