"""A policy in two parts: its *data*, the bytes of its arrays and tensors end to end, and its
*skeleton*, a pickle of all the rest. Training changes the data on every call and the skeleton
hardly ever."""

from __future__ import annotations

import copyreg
import ctypes
import functools
import pickle
import sys
from typing import Any, NamedTuple, cast

import gymnasium
import numpy as np

from mprunner.libraries import loaded_types
from mprunner.policy import generators, jax_arrays, jax_nodes, jax_parts, torch_parts
from mprunner.policy.calling import Policy, eager
from mprunner.policy.learner import BaseLearner
from mprunner.serialize import overlaps, pickling, walk
from mprunner.shm.layout import ALIGNMENT, aligned

_PADDING = memoryview(bytes(ALIGNMENT))
_PIECE_BYTES = 1 << 16  # so that the copy which `matches` makes of one stays in the cache

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class ParentOnly:
    """The base of what a learner may hold but a worker cannot have. It is left out of the skeleton."""


class _LeftOut:
    """Stands for a `ParentOnly` in a worker."""

    _problem = "a policy's ReplayBuffer stays in the parent; keep what acting needs in an attribute of its own"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name}: {self._problem}")

    def __len__(self) -> int:
        raise TypeError(f"len: {self._problem}")


class _Unseeded:
    """Stands for the generator that a space would otherwise seed from the clock on first use."""


def placeholder(*_: Any) -> Any:
    raise TypeError("a policy's skeleton can only be loaded by loading.LoadedPolicy")


class Extent(NamedTuple):
    """Where one array lies."""

    device: str
    address: int
    size: int
    start: int  # in the data


class Overlaps(NamedTuple):
    """Where a copy puts the arrays that share memory, so that they overlap as they did."""

    moves: dict[int, tuple[int, int]]  # by an array's start in the data: its start in the shared part, and its size
    nbytes: int  # of the shared part


def _find_overlaps(extents: list[Extent]) -> Overlaps:
    groups = []
    for device in {extent.device for extent in extents}:
        groups += overlaps.groups((one.address, one.address + one.size, one) for one in extents if one.device == device)
    moves, nbytes = dict[int, tuple[int, int]](), 0
    # In the order of the data, since that of the addresses may differ from one call to the next.
    for group in sorted((group for group in groups if len(group.items) > 1), key=lambda group: group.items[0].start):
        shift = nbytes + group.start % overlaps.ITEM_ALIGNMENT - group.start
        moves |= {extent.start: (extent.address + shift, extent.size) for extent in group.items}
        nbytes = aligned(group.stop + shift)
    return Overlaps(moves, nbytes)


class Preface(NamedTuple):
    """What must be known before a skeleton is loaded. Its pickle comes first."""

    overlaps: Overlaps
    jax_start: int  # of JAX's arrays in the data, which follow all others
    jax_settings: dict[str, Any] | None  # None unless it has a part of JAX's
    jax_constants: list[int]  # digests, so that other constants make another skeleton, which is traced anew
    is_compiled: bool  # whether it has a part that `torch.compile` made


class SerializedPolicy(pickling.Pickler):
    """A policy taken apart. Its `arrays` are the policy's own, so `write` copies their present values."""

    def __init__(self, obj: Any, is_inner: bool = False, as_original: bool = False) -> None:
        """An inner one is a part that travels within another's skeleton, so that it can outlast that.

        `as_original` is for a copy that acts in the original's place, on its devices, and not in a worker.
        """
        super().__init__()
        self._as_original = as_original
        self.arrays: list[Any] = []
        self.generators: list[Any] = []
        self.mutable_spans: list[slice] = []  # where each numpy array and tensor lies in the data
        self.left_out: list[Any] = []
        self.nbytes = self.weight_bytes = 0
        self.holds_itself = False  # known only of a jitted function
        self._root = obj
        self._is_inner = is_inner
        self._root_was_met = False
        self._pieces: list[tuple[slice, memoryview]] = []  # where each goes in the data
        self._on_device: list[tuple[int, Any]] = []
        self._extents: list[Extent] = []
        self._storages: list[Any] = []
        self._jax_arrays: list[np.ndarray] = []
        self._static: dict[int, Any] = {}  # the callables of pytrees, by their `id`
        self._traced: dict[int, int] = {}  # the number of each object that traces are tied to, by its `id`
        self._jax_constants: list[int] = []
        self._jax_bytes = 0
        self._uses_jax = False
        self._is_compiled = False
        self._drops_optimisers = isinstance(obj, Policy) and isinstance(
            getattr(eager(obj).obj, "_orig_mod", eager(obj).obj),
            loaded_types(("stable_baselines3.common.policies", "BasePolicy")),
        )
        body = self.dumps(obj)
        self.jax_start = self.nbytes
        for array in self._jax_arrays:
            self._add(array, array.nbytes, array.reshape(-1).view(np.uint8))
        jax_settings = jax_parts.settings() if self._uses_jax else None
        shared = _find_overlaps(self._extents)
        preface = Preface(shared, self.jax_start, jax_settings, self._jax_constants, self._is_compiled)
        self.skeleton = pickle.dumps(preface) + body
        self.has_device_data = bool(self._on_device)
        self.clear_memo()

    def data(self) -> np.ndarray:
        """In new memory."""
        data = np.empty(self.nbytes, np.uint8)
        self.write(data)
        return data

    def write(self, data: np.ndarray) -> None:
        room = data.data
        for place, piece in self._pieces:
            room[place] = piece
        for start, flat in self._on_device:
            sys.modules["torch"].from_numpy(data[start : start + len(flat)]).copy_(flat)

    def matches(self, data: np.ndarray) -> bool:
        """Whether `write` would leave `data` as it is. Only without `has_device_data`."""
        room = data.data
        for place, piece in self._pieces:  # noqa: SIM110
            if bytearray(piece) != room[place]:  # a bytearray compares with memcmp, and a memoryview byte by byte
                return False
        return True

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray and obj.size and not obj.dtype.hasobject:
            return self._reduce_array(obj)
        if isinstance(obj, _Unseeded):
            return placeholder, ("generator", generators.NUMPY_DEFAULT, None)
        if (kind := generators.kind_of(obj)) is not None:
            self.generators.append(obj)
            subclass = generators.subclass_of(obj, kind)
            attributes = {name: value for name, value in walk.fields_of(obj).items() if name != "gauss_next"}
            return placeholder, ("generator", kind, subclass), attributes or None, None, None, _set_attributes
        if isinstance(obj, ParentOnly):
            return _LeftOut, ()
        if isinstance(obj, gymnasium.Space) and vars(obj).get("_np_random", 0) is None and not self._as_original:
            return copyreg.__newobj__, (type(obj),), vars(obj) | {"_np_random": _Unseeded()}  # type: ignore[attr-defined]
        if isinstance(obj, BaseLearner) and vars(obj).get("is_cuda") and not self._as_original:
            function, args, state, *rest = cast(tuple[Any, ...], obj.__reduce_ex__(5))
            return (function, args, state | {"is_cuda": False} if isinstance(state, dict) else state, *rest)
        if isinstance(obj, functools.partial):
            walk.fields_of(obj)  # its pickle differs once it has a dict, which a `ChangeDetector` will give it
        reduced = self._reduce_torch(sys.modules["torch"], obj) if "torch" in sys.modules else None
        if reduced is None and "jax" in sys.modules:
            reduced = self._reduce_jax(obj)
        return super().reducer_override(obj) if reduced is None else reduced

    def _reduce_array(self, array: np.ndarray) -> Any:
        order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        whole = array if array.flags.forc else np.ascontiguousarray(array)
        start = self._add(whole, whole.nbytes, whole.reshape(-1, order=order).view(np.uint8))  # type: ignore[call-overload]
        self._extents.append(Extent("cpu", whole.__array_interface__["data"][0], whole.nbytes, start))
        return placeholder, ("array", start, array.shape, array.dtype, order)

    def _reduce_torch(self, torch: Any, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            return self._reduce_tensor(torch, obj)
        if isinstance(obj, torch.device):
            return None if self._as_original else (torch.device, ("cpu",))
        if isinstance(obj, torch.optim.Optimizer) and self._drops_optimisers:
            self.left_out.append(obj)
            return type(None), ()
        compiled = torch_parts.reduce_compiled(obj)
        self._is_compiled |= compiled is not None
        return compiled or torch_parts.reduce(torch, obj)

    def _reduce_tensor(self, torch: Any, tensor: Any) -> Any:
        parameter = type(tensor) is torch.nn.Parameter
        dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        if not (dense and (parameter or type(tensor) is torch.Tensor)):
            return None if tensor.is_cpu or self._as_original else tensor.detach().cpu().__reduce_ex__(5)
        # Strides are kept, since they choose the kernel and with it the last bit of a result.
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        count = reach + 1 if tensor.numel() else 0
        size, detached = count * tensor.element_size(), tensor.detach()
        self._storages.append(detached)  # keeps the address below from being reused
        if tensor.is_cpu and size:  # `.numpy()` would mark the user's tensor as not resizable
            memory = (ctypes.c_char * size).from_address(tensor.data_ptr())
            start = self._add(tensor, size, np.frombuffer(memory, np.uint8))
        else:
            start = self._add(tensor, size, None)
            if size:
                self._on_device.append((start, detached.as_strided((count,), (1,)).view(torch.uint8)))
        if size:
            self._extents.append(Extent(str(tensor.device), tensor.data_ptr(), size, start))
        self.weight_bytes += size * parameter
        grad = tensor.requires_grad and tensor.is_leaf
        spec = ("tensor", start, size, tuple(tensor.shape), tensor.stride(), tensor.dtype, parameter, grad)
        device = (str(tensor.device),) if self._as_original and not tensor.is_cpu else ()
        return placeholder, spec + device, (vars(tensor) or None), None, None, _set_attributes

    def _reduce_jax(self, obj: Any) -> Any:
        self._uses_jax = self._uses_jax or jax_parts.belongs_to_jax(obj)
        if jax_arrays.is_array(obj):
            values, *more = jax_parts.host_array(obj)
            start, self._jax_bytes = self._jax_bytes, self._jax_bytes + aligned(values.nbytes)
            self._jax_arrays.append(values)
            self.weight_bytes += values.nbytes
            return placeholder, ("jax", start, values.shape, values.dtype, *more)
        if isinstance(obj, type):
            return jax_nodes.reduce_class(obj, super().reducer_override(obj))
        if jax_arrays.is_jitted(obj):
            return obj.__qualname__ if pickling.by_reference(obj) else self._reduce_jitted(obj)
        if self._is_inner:
            return None
        if id(obj) in self._static and not pickling.by_reference(obj):
            return self._reduce_inner(obj)
        self._static |= {id(function): function for function in jax_nodes.static_callables(obj)}
        if not pickling.is_native(type(obj)) and jax_parts.has_jitted_methods(obj):
            function, args, *rest = obj.__reduce_ex__(5)
            if function is copyreg.__newobj__:  # type: ignore[attr-defined]
                self._jax_constants.append(jax_parts.digest_of_constants(obj))
                return *self._as_traced(obj, "instance", function, args), *rest
        return None

    def _reduce_jitted(self, jitted: Any) -> Any:
        if not self._is_inner:
            return self._reduce_inner(jitted) or self._as_traced(jitted, "function", *jax_parts.reduce_jitted(jitted))
        self.holds_itself |= jitted is self._root and self._root_was_met
        self._root_was_met |= jitted is self._root
        return jax_parts.reduce_jitted(jitted)

    def _reduce_inner(self, function: Any) -> Any:
        """Arrays that a jitted function holds are constants of its trace. So they belong to the skeleton."""
        inner = SerializedPolicy(function, is_inner=True)
        if inner.holds_itself or inner.generators:
            return None
        self._uses_jax = True
        self.weight_bytes += inner.weight_bytes
        return placeholder, ("inner", self._number(function), inner.skeleton, inner.data().tobytes())

    def _as_traced(self, obj: Any, what: str, function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return placeholder, (what, self._number(obj), function, args)

    def _number(self, obj: Any) -> int:
        return self._traced.setdefault(id(obj), len(self._traced))

    def _add(self, array: Any, size: int, host_bytes: np.ndarray | None) -> int:
        """`host_bytes` is None for a tensor on a device."""
        start = self.nbytes
        self.nbytes += aligned(size)
        self.arrays.append(array)
        if not any(array is one for one in self._jax_arrays):
            self.mutable_spans.append(slice(start, start + size))
        if host_bytes is not None:
            for at in range(0, size, _PIECE_BYTES):
                piece = host_bytes.data[at : at + _PIECE_BYTES]
                self._pieces.append((slice(start + at, start + at + len(piece)), piece))
        if size % ALIGNMENT:
            self._pieces.append((slice(start + size, self.nbytes), _PADDING[size % ALIGNMENT :]))
        return start


def same_bytes(one: np.ndarray, other: np.ndarray) -> bool:
    """For two contiguous arrays of as many bytes."""
    return not _memcmp(one.ctypes.data, other.ctypes.data, len(one))


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)
