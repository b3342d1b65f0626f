"""Gives torch a device called "pretend", which lies in the CPU's memory, has no float64, and logs its traffic.

torch cannot forget a device, so only a process of its own may import this.
"""

import torch
from torch.utils import _pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
DEVICE, CPU = torch.device("pretend", 0), torch.device("cpu")
traffic = []  # each copy's direction, dtype and number of elements
_kept = []  # a relabelled tensor does not own its memory
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_library, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
aten = torch.ops.aten


def _point(target, tensor):
    """Have `target` use the memory of `tensor`, which is on the other side."""
    _kept.append(memory := tensor.untyped_storage())
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), target.device, memory.nbytes())
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_ON_CPU, target, storage, *layout)


def _on_device(tensor):
    if tensor.dtype is torch.float64:
        raise TypeError("Cannot convert a pretend Tensor to float64 dtype")
    return _point(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def _on_cpu(value):
    if isinstance(value, torch.device):
        return CPU
    if not isinstance(value, torch.Tensor) or value.is_cpu:
        return value
    empty = torch.empty(value.shape if not value.numel() else 0, dtype=value.dtype)
    return _point(empty, value) if value.numel() else empty  # which an operation may resize


def _compute(op, *args, **kwargs):
    if op is aten._local_scalar_dense.default:
        traffic.append(("down", args[0].dtype, 1))
    given = _pytree.tree_leaves((args, kwargs))
    args, kwargs = _pytree.tree_map(_on_cpu, (args, kwargs))
    originals = dict(zip(map(id, _pytree.tree_leaves((args, kwargs))), given, strict=True))

    def back(tensor):
        return _point(originals[id(tensor)], tensor) if id(tensor) in originals else _on_device(tensor)

    return _pytree.tree_map_only(torch.Tensor, back, op(*args, **kwargs))


def _copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu:
        way, dtype = ("up", target.dtype) if source.is_cpu else ("down", source.dtype)
        traffic.append((way, dtype, source.numel()))
    _on_cpu(target).copy_(_on_cpu(source))
    return target


_fallbacks.fallback(_compute, "PrivateUse1")
_library.impl("_copy_from", _copy, "PrivateUse1")
for _view in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default):
    _library.impl(_view, lambda *args, op=_view: op.redispatch(_ON_CPU, *args), "PrivateUse1")
