"""A policy in two parts: its *data*, the bytes of its arrays and tensors end to end, and its
*skeleton*, a pickle of all the rest. Training changes the data on every call and the skeleton
hardly ever."""

from __future__ import annotations

import copyreg
import ctypes
import io
import sys
import warnings
from collections.abc import Iterable
from typing import Any, cast

import gymnasium
import numpy as np

from mprunner import pickling
from mprunner.policy import generators
from mprunner.policy.calling import Policy, is_sb3_policy
from mprunner.policy.learner import BaseLearner
from mprunner.shm.layout import ALIGNMENT, aligned

_PARAMETRIZE = "torch.nn.utils.parametrize"
_PADDING = memoryview(bytes(ALIGNMENT))
_PIECE_BYTES = 1 << 16  # so that the copy which `matches` makes of one stays in the cache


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


def _placeholder(*_: Any) -> Any:
    raise TypeError("a policy's skeleton can only be loaded by skeleton.Loaded")


class Dumped(pickling.Pickler):
    """A policy taken apart. Its `arrays` are the policy's own, so `write` copies their present values."""

    def __init__(self, obj: Any) -> None:
        super().__init__()
        self.arrays: list[Any] = []
        self.generators: list[Any] = []
        self.nbytes = self.weight_bytes = 0
        self._pieces: list[tuple[slice, memoryview]] = []  # where each goes in the data
        self._on_device: list[tuple[int, Any]] = []
        self._storages: list[Any] = []
        self._drops_optimisers = isinstance(obj, Policy) and is_sb3_policy(obj.obj)
        self.skeleton = self.dumps(obj)
        self.has_device_data = bool(self._on_device)
        self.clear_memo()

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
        if (kind := generators.NUMPY_DEFAULT if isinstance(obj, _Unseeded) else generators.kind_of(obj)) is not None:
            self.generators += [] if isinstance(obj, _Unseeded) else [obj]
            return _placeholder, ("generator", kind)
        if isinstance(obj, ParentOnly):
            return _LeftOut, ()
        if isinstance(obj, gymnasium.Space) and vars(obj).get("_np_random", 0) is None:
            return copyreg.__newobj__, (type(obj),), vars(obj) | {"_np_random": _Unseeded()}  # type: ignore[attr-defined]
        if isinstance(obj, BaseLearner) and vars(obj).get("is_cuda"):
            function, args, state, *rest = cast(tuple[Any, ...], obj.__reduce_ex__(5))
            return (function, args, state | {"is_cuda": False} if isinstance(state, dict) else state, *rest)
        torch = sys.modules.get("torch")
        reduced = None if torch is None else self._reduce_torch(torch, obj)
        return reduced or super().reducer_override(obj)

    def _reduce_array(self, array: np.ndarray) -> Any:
        order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        whole = array if array.flags.forc else np.ascontiguousarray(array)
        start = self._add(whole, whole.nbytes, whole.reshape(-1, order=order).view(np.uint8))  # type: ignore[call-overload]
        return _placeholder, ("array", start, array.shape, array.dtype, order)

    def _reduce_torch(self, torch: Any, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            return self._reduce_tensor(torch, obj)
        if isinstance(obj, torch.device):
            return torch.device, ("cpu",)
        if isinstance(obj, torch.optim.Optimizer) and self._drops_optimisers:
            return type(None), ()
        if isinstance(obj, torch.fx.GraphModule):
            return _reduce_graph(torch, obj)
        if (
            isinstance(obj, torch.nn.Module)
            and type(obj).__module__ == _PARAMETRIZE
            and "parametrizations" in obj._modules
        ):
            return _load_parametrized, (type(obj).__base__, list(obj.parametrizations)), dict(vars(obj))
        if isinstance(obj, torch.jit.ScriptModule):
            return _load_script, (obj.save_to_buffer(),)
        return None

    def _reduce_tensor(self, torch: Any, tensor: Any) -> Any:
        parameter = type(tensor) is torch.nn.Parameter
        dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        if not (dense and (parameter or type(tensor) is torch.Tensor)):
            return None if tensor.is_cpu else tensor.detach().cpu().__reduce_ex__(5)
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
        self.weight_bytes += size * parameter
        grad = tensor.requires_grad and tensor.is_leaf
        spec = ("tensor", start, size, tuple(tensor.shape), tensor.stride(), tensor.dtype, parameter, grad)
        return _placeholder, spec, (vars(tensor) or None), None, None, _set_attributes

    def _add(self, array: Any, size: int, host_bytes: np.ndarray | None) -> int:
        """`host_bytes` is None for a tensor on a device."""
        start = self.nbytes
        self.nbytes += aligned(size)
        self.arrays.append(array)
        if host_bytes is not None:
            for at in range(0, size, _PIECE_BYTES):
                piece = host_bytes.data[at : at + _PIECE_BYTES]
                self._pieces.append((slice(start + at, start + at + len(piece)), piece))
        if size % ALIGNMENT:
            self._pieces.append((slice(start + size, self.nbytes), _PADDING[size % ALIGNMENT :]))
        return start


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _reduce_graph(torch: Any, module: Any) -> Any:
    """An exported program's module, without the input checks that it keeps, which cannot be pickled."""
    _, (body, imports) = module.__reduce__()
    if "_guards_fn" not in body["_modules"] and not hasattr(module, "_in_spec"):
        return None
    plain = {name: body[name] for name in ("_code", "_in_spec", "_out_spec", *vars(torch.nn.Module())) if name in body}
    plain |= {name: value for name, value in body.items() if isinstance(value, torch.Tensor)}
    plain["_modules"] = {
        name: _Unchecked() if name == "_guards_fn" else part for name, part in body["_modules"].items()
    }
    return _load_graph, (plain | {name: {} for name in plain if "hooks" in name}, imports)


class _Unchecked:
    def __call__(self, *_: Any) -> None:
        pass


def _load_graph(body: dict[str, Any], imports: str) -> Any:
    import torch

    namespace: dict[str, Any] = {}
    exec(imports + body["_code"], namespace)  # the code that torch generated, as torch's own pickles run it
    module = type("Exported", (torch.nn.Module,), {"forward": namespace["forward"]})()
    vars(module).update(body)
    return module


def _load_parametrized(base: Any, names: list[str]) -> Any:
    """An empty module of the class that torch makes for one with parametrizations, and that refuses to be pickled."""
    from torch.nn.utils import parametrize

    module = base.__new__(base)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module


def _load_script(data: bytes) -> Any:
    import torch

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return torch.jit.load(io.BytesIO(data), map_location="cpu")


def _intern_names(objects: Iterable[Any]) -> None:
    """Unpickled modules keep their parts under names that are not interned, which slows a small network."""
    torch = sys.modules.get("torch")
    for module in [obj for obj in objects if isinstance(obj, torch.nn.Module)] if torch is not None else ():
        attributes = vars(module)
        for names in (attributes, *map(attributes.get, ("_parameters", "_buffers", "_modules"))):
            if isinstance(names, dict) and all(type(name) is str for name in names):
                interned = {sys.intern(name): value for name, value in names.items()}
                names.clear()
                names.update(interned)


class Loaded(pickling.Unpickler):
    """A policy put together again. Its arrays lie in `data`, a private copy that one memcpy renews."""

    def __init__(self, skeleton: bytes, data: np.ndarray) -> None:
        super().__init__(io.BytesIO(skeleton))
        room = np.empty(len(data) + ALIGNMENT, np.uint8)
        self.data = room[-room.ctypes.data % ALIGNMENT :][: len(data)]
        self.data[:] = data
        self.arrays: list[Any] = []
        self.generators: list[tuple[generators.GeneratorKind, Any]] = []
        self.policy: Policy = self.load()
        _intern_names(self.memo.copy().values())
        self.memo.clear()

    def find_class(self, module: str, name: str) -> Any:
        return (
            self._restore if (module, name) == (__name__, _placeholder.__name__) else super().find_class(module, name)
        )

    def _restore(self, what: str, *spec: Any) -> Any:
        if what == "generator":
            self.generators.append((spec[0], generators.make(spec[0], 0)))
            return self.generators[-1][1]
        self.arrays.append(self._array(*spec) if what == "array" else self._tensor(*spec))
        return self.arrays[-1]

    def _array(self, start: int, shape: tuple[int, ...], dtype: Any, order: Any) -> np.ndarray:
        return np.ndarray(shape, dtype, self.data, start, order=order)

    def _tensor(self, start: int, size: int, shape: Any, stride: Any, dtype: Any, parameter: bool, grad: bool) -> Any:
        import torch

        if size:
            flat = torch.frombuffer(self.data, dtype=dtype, count=size // dtype.itemsize, offset=start)
            tensor = flat.as_strided(shape, stride).detach()
        else:
            tensor = torch.empty(shape, dtype=dtype)
        return torch.nn.Parameter(tensor, grad) if parameter else tensor.requires_grad_(grad)
