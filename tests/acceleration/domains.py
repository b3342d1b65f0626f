"""Uses of each operation that `accelerate` allows, and the values to try them on.

A case takes two tensors `[8, 12]` of one dtype. They are grouped by the dtypes that they are tried in.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F

SHAPE = 8, 12
ORDINARY = {
    torch.float32: [np.linspace(-3, 3, 961)],
    torch.int64: [np.r_[-50:0, 1:50]],
    torch.uint8: [np.arange(1, 100)],
    torch.bool: [np.arange(2)],
}
ORDINARY[torch.float64] = ORDINARY[torch.float32]

_POWERS = np.logspace(-37, 38, 76)
_TIES = np.array([0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 1.5, 2.5, -2.5])
_SATURATING = np.r_[np.linspace(5, 25, 81), np.linspace(80, 110, 13)]
MODERATE = [_TIES, np.r_[_SATURATING, -_SATURATING], np.r_[_TIES, math.inf, -math.inf], np.r_[_TIES, math.nan]]
"""For sums and products of many items, in which huge ones would make the order of the rounding matter."""

_EVERYTHING = [*MODERATE, np.r_[_POWERS, -_POWERS], np.r_[1e-30, -1e-30, 3e38, -3e38, 0, math.inf, -math.inf, math.nan]]
_LARGE = np.array([1, -1, 3, 2**31, -(2**31) - 1, 2**32 + 5, 2**53 + 1, -(2**62) - 1, 2**63 - 1, -(2**63) + 1])
EXTREME = {
    torch.float32: _EVERYTHING,
    torch.float64: _EVERYTHING,
    torch.int64: [np.arange(-2, 3), np.arange(4), _LARGE],
    torch.uint8: [np.arange(3), np.array([1, 2, 127, 128, 254, 255])],
    torch.bool: [np.zeros(1), np.ones(1)],
}


def of_first(*functions):
    return {function.__name__: lambda x, y, function=function: function(x) for function in functions}


def of_both(*functions):
    return {function.__name__: function for function in functions}


def torchs(names):
    return [getattr(torch, name) for name in names.split()]


def places(y, count):
    """Indices below `count`, which depend on the values."""
    return ((y > 0).long().cumsum(1) * 5 + torch.arange(8)[:, None]) % count


def each_once(y):
    """A permutation in each row."""
    return (torch.arange(12) * 5 + (y > 0).sum(1, keepdim=True)) % 12


def image(x):
    return x.view(2, 2, 4, 6)


def volume(x):
    return x.view(1, 2, 2, 4, 6)


def written_in_place(x, y):
    z = torch.zeros(8, 12, dtype=x.dtype)
    row, corner = z[2], z[:4, :3]
    z[:, 1:7] = y[:, :6]
    z[1::2, ::5] = x[:4, :3]
    z.T[3].fill_(1)
    z.diagonal().copy_(x[:, 0])
    x[0].zero_()
    torch.maximum(x[1:3], y[1:3], out=z[5:7])
    return z, row, corner, x


def added_in_place(x, y):
    first, second = x.chunk(2, 1)
    first += second
    second.mul_(first).clamp_(min=1)
    x[:, :-1] = x[:, 1:].clone()
    return x, first


def solved(x, y, **how):
    matrix = x[:4, :4].nan_to_num(0, 0, 0).clamp(-1, 1) + 5 * torch.eye(4)
    return torch.linalg.solve_triangular(matrix, y[:4, :4].nan_to_num(0, 0, 0), **how)


def gradients(x, y):
    with torch.enable_grad():
        x = whole_numbers(x).requires_grad_()
        functions = F.relu, torch.tanh, torch.sigmoid, F.silu, F.gelu, F.elu, F.leaky_relu
        results = [function(x) for function in functions]
        results += [x.softmax(1), x.log_softmax(1), F.layer_norm(x, (12,)), x[0] * x[:1]]
        return [torch.autograd.grad((one * whole_numbers(y)).sum(), x)[0] for one in results]


def whole_numbers(x):
    return x.nan_to_num(0).clamp(-1e6, 1e6)


ANY_DTYPE = {
    **of_first(*torchs("clone logical_not isnan isinf isposinf isneginf isfinite amax amin max min all any")),
    **of_first(*torchs("count_nonzero tril triu diag_embed t_copy alias_copy squeeze_copy rot90 fliplr flipud")),
    **of_both(*torchs("add mul eq ne lt le gt ge maximum minimum logical_and logical_or logical_xor block_diag")),
    "casts": lambda x, y: (x.bool(), x.double(), x.float(), (x > y).to(torch.int8)),
    "views": lambda x, y: (x.T, x[1:5, 2], x[::3, 1::2], x.diagonal(1), x.unfold(1, 4, 3), x[0].expand(3, 12)),
    "views of views": lambda x, y: (image(x).permute(3, 0, 2, 1)[1:, 1].flatten(), *x.T.split([5, 7]), *y.unbind()),
    "copies of views": lambda x, y: (
        *(torch.narrow_copy(x, 0, 1, 2), torch.diagonal_copy(x), torch.unfold_copy(x, 0, 2, 2)),
        *(torch.expand_copy(x, (2, 8, 12)), torch.permute_copy(x, (1, 0)), torch.transpose_copy(x, 0, 1)),
        *(torch.unsqueeze_copy(x, 0), torch.view_copy(x, (96,)), torch.as_strided_copy(x, (3, 3), (2, 1))),
        *(torch.select_copy(x, 0, 1), torch.slice_copy(x, 0, 1, 3), *torch.split_copy(x, 4)),
        *(*torch.split_with_sizes_copy(x, [3, 5]), *torch.unbind_copy(x)),
    ),
    "writes": written_in_place,
    "where": lambda x, y: (torch.where(x > y, x, y), torch.where(x != y, x, 1), x.masked_fill(y > 0, 1)),
    "joins": lambda x, y: (torch.cat([x, y.float(), x[:0]]), torch.stack([x, y], -1), x.repeat(2, 1, 2), x.roll(2, 1)),
    "pads": lambda x, y: F.pad(x, (2, -1, 0, 1), value=1),
    "extremes": lambda x, y: (*x.max(1), *x.min(0, True), *x.aminmax(dim=1), x.all(1), x.any((0, 1)), *x.cummax(1)),
    "running minimum": lambda x, y: tuple(x.cummin(0)),
    "sorts": lambda x, y: (*x.sort(), *x.sort(0, True), *x.flatten().sort(stable=True)),
    "picks": lambda x, y: (x.gather(1, places(y, 12)[:5]), x.index_select(0, places(y, 8)[0]), x.take(places(y, 96))),
    "indices": lambda x, y: (
        *(
            x[places(y, 8) - 8],
            x[torch.arange(8), places(y, 12)[:, 0]],
            image(x)[:, places(y, 2)[0], :, 3 + places(y, 3)[1]],
        ),
        image(x)[:, :, places(y, 4)[:2], places(y, 6)[0]],
    ),
    "embedding": lambda x, y: F.embedding(places(y, 8), x),
    "scatters": lambda x, y: (x.scatter(1, each_once(y)[:, :5], y), x.scatter(1, places(y, 12), 1)),
    "puts": lambda x, y: (
        *(x.index_copy(1, each_once(y)[0, :4], y[:, :4]), x.index_fill(0, places(y, 8)[0], 1)),
        *(x.put(each_once(y)[0], y[0]), x.index_put((torch.arange(8), each_once(y)[:, 0]), y[:, 0])),
        *(x.masked_scatter(y > 0, y), x.index_put((y > 0,), y[0, 0])),
    ),
    "replaced views": lambda x, y: (
        *(x.select_scatter(y[0], 0, 3), x.slice_scatter(y[:, :4], 1, 1, 9, 2), x.diagonal_scatter(y[:, 0])),
    ),
    "shuffles": lambda x, y: (
        *(
            F.pixel_shuffle(x.view(1, 4, 4, 6), 2),
            F.pixel_unshuffle(image(x), 2),
            F.channel_shuffle(x.view(2, 4, 12), 2),
        ),
    ),
}

NUMBERS = {
    **of_first(*torchs("abs neg sign sgn signbit ceil floor round trunc relu square argmax argmin median nan_to_num")),
    **of_both(*torchs("sub rsub div fmax fmin heaviside isin floor_divide")),
    "with numbers": lambda x, y: (x + 3, 3 - x, x * 2.5, x / 4, 7 / x, x < 2.5, x // 3, x % 3, x % 1, x**2, x**3),
    "truncating": lambda x, y: x.div(y, rounding_mode="trunc"),
    "clamps": lambda x, y: (
        x.clamp(1, 2),
        x.clamp(min=1),
        x.clamp(max=y),
        x.clamp(3, 1),
        x.clamp_min(y),
        x.clamp_max(2),
    ),
    "thresholds": lambda x, y: (F.hardtanh(x, 0, 2), F.threshold(x, 1, 7)),
    "places": lambda x, y: (x.argmax(1), x.argmin(0, True), *x.median(1)),
    "ties": lambda x, y: (*x.topk(3), *x.topk(8, 0, False), x.flatten().argsort()),
    "searches": lambda x, y: (
        *(
            torch.bucketize(x, torch.tensor([0, 1, 2])),
            torch.searchsorted(y.nan_to_num(0).sort().values, x, right=True),
        ),
    ),
    "extreme scatters": lambda x, y: (
        *(
            x.scatter_reduce(1, places(y, 12), y, "amax"),
            x.scatter_reduce(1, places(y, 12), y, "amin", include_self=False),
        ),
    ),
}

INTEGERS = {
    **of_both(*torchs("bitwise_and bitwise_or bitwise_xor fmod remainder")),
    "scaled sums": lambda x, y: (torch.add(x, y, alpha=2), torch.sub(x, y, alpha=4)),
    "not": lambda x, y: ~x,
    "powers": lambda x, y: x ** (y % 4),
    "shifts": lambda x, y: (x << 2, x >> (y % 7), x.bitwise_left_shift(y % 7), x.bitwise_right_shift(1)),
    "sums": lambda x, y: (x.sum(1), x.sum(), x.cumsum(1), x.trace(), (x > y).sum(0), x[:3].prod(0), x.cumprod(1)),
    "products": lambda x, y: (x @ y.T, torch.addmm(x[:, :8], x, y.T), x.scatter_add(1, places(y, 12), y)),
    "narrowing": lambda x, y: (x.to(torch.uint8).bool(), x.to(torch.int8).float(), x.int() + y.short()),
    "in place": added_in_place,
}

FLOATS = {
    **of_first(*torchs("reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tanh sigmoid logit frac")),
    **of_first(*torchs("lgamma deg2rad rad2deg angle"), torch.special.entr),
    **of_first(F.silu, F.elu, F.selu, F.celu, F.leaky_relu, F.softplus, F.logsigmoid, F.mish, F.glu, F.softsign),
    **of_first(F.hardsigmoid, F.hardswish, F.hardshrink, F.softshrink, F.relu6),
    **of_both(*torchs("pow hypot logaddexp xlogy copysign isclose"), torch.special.xlog1py),
    "digamma, away from its roots": lambda x, y: F.hardshrink(x.digamma(), 0.1),
    "logaddexp2, where it does not cancel": lambda x, y: F.hardshrink(x.logaddexp2(y), 0.1),
    "roots": lambda x, y: (x**0.5, x**-0.5, x**1.5, 2**x),
    "prelu": lambda x, y: F.prelu(x, y[0]),
    "sharp softplus": lambda x, y: F.softplus(x, 3, 2),
    "log of a sigmoid": lambda x, y: x.clamp(min=-80).sigmoid().log(),
    "softmax": lambda x, y: (x.softmax(1), x.log_softmax(0) - 1, torch.ops.aten._safe_softmax(x, 1)),
    "logarithms of sums": lambda x, y: (
        x.abs().logsumexp(1),
        (x.abs() + 1).logcumsumexp(1),
        (-9 - x.abs()).logsumexp(0),
    ),
    "to integers": lambda x, y: (whole_numbers(x).long().bool(), whole_numbers(x).int().float(), x.bool().float()),
}

SINGLE_FLOATS = {  # the runtime lacks these for doubles
    **of_first(*torchs("tan asin acos atan asinh acosh atanh erf erfc")),
    "hyperbolic": lambda x, y: (
        x.where(x.abs() // 2 != 44, 0).sinh(),
        x.where(x.abs() // 2 != 44, 0).cosh(),
    ),  # torch overflows early
    "atan2": torch.atan2,
    "inverse of tanh": lambda x, y: x.where(x.abs() < 8, 20).tanh().atanh().isfinite(),
}

SUMS_OF_FLOATS = {
    **of_first(*torchs("sum mean prod nansum trace var std sinc digamma"), F.normalize),
    **of_both(
        *torchs("fmod remainder dist ldexp logaddexp2"), F.mse_loss, F.huber_loss, F.smooth_l1_loss, F.soft_margin_loss
    ),
    "rounding": lambda x, y: (x.round(decimals=1), x.round(decimals=-1)),
    "scaled sums": lambda x, y: (torch.add(x, y, alpha=2), torch.sub(x, y, alpha=4)),
    "three operands": lambda x, y: (x.lerp(y, 0.3), x.lerp(y, y), x.addcmul(x, y, value=2), x.addcdiv(x, y)),
    "along axes": lambda x, y: (x.sum(1), x.mean(0, True), x[:3].prod(0), x.cumsum(1), x[:4].cumprod(0), x.std(1)),
    "moments": lambda x, y: (*torch.var_mean(whole_numbers(x), 0, correction=0), *torch.std_mean(whole_numbers(x))),
    "norms": lambda x, y: (
        *(x.norm(order, 1) for order in (1, 2, 3, math.inf)),
        torch.ops.aten.norm(x, 2),
        x.renorm(2, 0, 1),
    ),
    "distances": lambda x, y: (
        torch.cdist(x, y, 1),
        torch.ops.aten._euclidean_dist(whole_numbers(x), whole_numbers(y) + 1),
    ),
    "products": lambda x, y: (x @ y.T, x @ y[0], x[0] @ y[0], x[0].vdot(y[0]), image(x) @ image(y).mT),
    "transposed times a vector": lambda x, y: (x.T @ y[:, 0], torch.addmv(x[0], y.T, x[:, 0])),
    "products and sums": lambda x, y: (
        *(F.linear(x, y, y[:, 0]), torch.addmm(x[:, :8], x, y.T, beta=0, alpha=2), torch.addmv(x[:, 0], x, y[0])),
        *(torch.addr(x, x[:, 0], y[0]), torch.linalg.cross(x[:, :3], y[:, :3])),
        *(torch.baddbmm(x[:4, :4], image(x)[0], image(y)[0].mT), torch.addbmm(x[:4, :4], image(x)[0], image(y)[0].mT)),
    ),
    "bilinear": lambda x, y: F.bilinear(
        whole_numbers(x[:, :4]), whole_numbers(x[:, 6:]), whole_numbers(y.view(4, 4, 6))
    ),
    "sums in place": added_in_place,
    "scattered sums": lambda x, y: (
        *(x.scatter_add(1, places(y, 12), y), x.scatter_reduce(1, places(y, 12), y, "mean", include_self=False)),
        *(x.index_add(1, places(y, 12)[0], y, alpha=2), x.index_put((places(y, 8)[:, 0],), y, accumulate=True)),
    ),
    "bags": lambda x, y: (
        *(F.embedding_bag(places(y, 8), x, mode=mode) for mode in ("sum", "mean")),
        torch.ops.aten._embedding_bag(x, places(y, 8)[0], torch.tensor([0, 0, 5]))[0],
    ),
    "histogram": lambda x, y: x.histc(4, -2, 2),
    "cross-entropies": lambda x, y: (
        *(
            F.cross_entropy(x, places(y, 12)[:, 0], reduction="none"),
            F.nll_loss(image(x), places(y, 2)[:4].view(2, 4, 6)),
        ),
        F.binary_cross_entropy_with_logits(x, (y > 0).to(x.dtype), reduction="none"),
    ),
    "cross-entropy of chances": lambda x, y: F.binary_cross_entropy(x.abs() / 3, (y > 0).to(x.dtype)),
    "layer norm": lambda x, y: (
        F.layer_norm(x + 1000, (12,)),
        F.layer_norm(x, (12,), y[0], y[1]),
        F.rms_norm(x, (12,)),
    ),
    "other norms": lambda x, y: (F.group_norm(x, 3, torch.arange(12.0).to(x.dtype)), F.instance_norm(image(x))),
    "max pools": lambda x, y: (
        *F.max_pool2d(image(x), 3, 2, 1, ceil_mode=True, return_indices=True),
        *(F.max_pool1d(x, 2), F.max_pool3d(volume(x), 2), *F.adaptive_max_pool2d(image(x), 3, return_indices=True)),
        F.adaptive_max_pool3d(volume(x), (1, 3, 4)),
    ),
    "unpools": lambda x, y: (
        F.max_unpool2d(*F.max_pool2d(image(x), 2, return_indices=True), 2),
        F.max_unpool3d(*F.max_pool3d(volume(x), 2, return_indices=True), 2),
    ),
    "average pools": lambda x, y: (
        *(F.avg_pool2d(image(x), 3, 2, 1), F.avg_pool2d(image(x), 3, 2, 1, True, False), F.avg_pool3d(volume(x), 2)),
        *(F.adaptive_avg_pool2d(image(x), 3), F.adaptive_avg_pool3d(volume(x), (1, 3, 4))),
    ),
    "resizing": lambda x, y: (
        *(
            F.interpolate(z, scale_factor=1.5, mode=mode)
            for z in (x[None], image(x), volume(x))
            for mode in ("nearest", "nearest-exact")
        ),
        *(F.interpolate(x[None], 7, mode="linear"), F.interpolate(volume(x), 3, mode="trilinear", align_corners=True)),
        *(
            F.interpolate(image(x), (3, 9), mode=mode, antialias=smooth)
            for mode in ("bilinear", "bicubic")
            for smooth in (False, True)
        ),
    ),
    "borders": lambda x, y: tuple(
        F.pad(z, (1, 0, 1, 1, 0, 1)[: 2 * z.ndim - 4], mode)
        for z in (x[None], image(x), volume(x))
        for mode in ("reflect", "replicate")
    ),
    "patches": lambda x, y: F.fold(F.unfold(image(x), 3, padding=1), (4, 6), 3, padding=1),
    "grids": lambda x, y: F.grid_sample(
        image(x), F.affine_grid(whole_numbers(y[0]).view(2, 2, 3) / 9, (2, 2, 3, 3), False), align_corners=False
    ),
    "solving": lambda x, y: (solved(x, y, upper=False), solved(x, y, upper=True, left=False, unitriangular=True)),
    "factoring": lambda x, y: torch.linalg.cholesky(x[:4, :4] + 13 * torch.eye(4)),
}

SUMS_OF_SINGLE_FLOATS = {
    "gelu": lambda x, y: (F.gelu(x.clamp(max=1e30)), F.gelu(x, approximate="tanh")),
    "convolutions": lambda x, y: (
        *(
            F.conv1d(x[None], whole_numbers(y).view(4, 8, 3), stride=2),
            F.conv3d(volume(x), whole_numbers(y).view(3, 2, 2, 2, 4)),
        ),
        F.conv2d(
            image(whole_numbers(x)), whole_numbers(y).view(16, 1, 2, 3), whole_numbers(y[:, :2].flatten()), 1, 1, 2, 2
        ),
        F.conv_transpose2d(image(whole_numbers(x)), whole_numbers(y).view(2, 8, 2, 3), None, 2, 1, 1),
    ),
    "gradients": lambda x, y: tuple(gradients(x, y)),
    "activations before a product": lambda x, y: tuple(
        f(x) @ torch.ones(12, 2) for f in (torch.tanh, F.elu, F.silu, torch.sigmoid)
    ),
}

_INTEGERS, _FLOATS = (torch.int64, torch.uint8), (torch.float32, torch.float64)
GROUPS = [
    (ANY_DTYPE, (*_FLOATS, *_INTEGERS, torch.bool), False),
    (NUMBERS, (*_FLOATS, *_INTEGERS), False),
    (INTEGERS, _INTEGERS, False),
    (FLOATS, _FLOATS, False),
    (SINGLE_FLOATS, (torch.float32,), False),
    (SUMS_OF_FLOATS, _FLOATS, True),
    (SUMS_OF_SINGLE_FLOATS, (torch.float32,), True),
]
"""Some cases, their dtypes, and whether they add many floats up."""
