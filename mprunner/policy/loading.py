"""`LoadedPolicy`: a policy put together again from what `skeleton.SerializedPolicy` made of it."""

from __future__ import annotations

import functools
import gc
import io
import pickle
import weakref
from typing import Any, NamedTuple

import numpy as np

from mprunner.policy import generators, jax_arrays, jax_parts, skeleton, torch_parts
from mprunner.policy.calling import StandIn
from mprunner.serialize import pickling, script_code, walk
from mprunner.serialize.detector import ChangeDetector, watch
from mprunner.shm.layout import ALIGNMENT, aligned
from mprunner.spaces.casting import as_array

_LARGEST_CACHED = 1 << 20  # bytes of an inner part that is kept for other skeletons too


class Traced(NamedTuple):
    """What a load leaves to the next one of the same skeleton, so that JAX need not trace again."""

    objects: dict[int, Any]
    arrays: list[weakref.ref[Any]]  # none of which should outlast its load


class LoadedPolicy(pickling.Unpickler):
    """Its arrays lie in a private copy of the data, which one memcpy renews."""

    make_class = staticmethod(script_code.make_class)

    def __init__(self, pickled: bytes, data: np.ndarray, earlier: dict[int, Any]) -> None:
        """`earlier` are the `objects` of a `Traced`, which are used in the place of new ones."""
        file = io.BytesIO(pickled)
        self._preface: skeleton.Preface = pickle.load(file)
        super().__init__(file)
        if self._preface.jax_settings is not None:
            jax_parts.prepare(self._preface.jax_settings)
        self.memory = np.empty(aligned(len(data)) + self._preface.overlaps.nbytes + ALIGNMENT, np.uint8)
        room = self.memory[-self.memory.ctypes.data % ALIGNMENT :]
        self.data, self._shared = room[: len(data)], room[aligned(len(data)) :]
        self.version = 0  # counts the renewals
        self._on_devices: list[tuple[Any, Any]] = []  # each flat tensor there, and its values here
        self.renew(data)
        self.arrays: list[Any] = []
        self.generators: list[generators.Found] = []
        self.constants: dict[int, weakref.ref[Any]] = {}  # arrays of earlier loads that traces hold, by their places
        self._earlier, self._traced = earlier, dict[int, Any]()
        self.policy: Any = self.load()
        objects: Any = self.memo.copy().values()
        torch_parts.intern_names(objects)
        self.stand_ins = [obj for obj in objects if issubclass(type(obj), StandIn)]
        for stand_in in self.stand_ins:
            stand_in.is_copy = True
        self.memo.clear()

    def renew(self, data: np.ndarray) -> None:
        self.data[:] = data
        self.version += 1
        for start, (target, size) in self._preface.overlaps.moves.items():
            self._shared[target : target + size] = data[start : start + size]
        for tensor, values in self._on_devices:
            tensor.copy_(values)

    def holds(self, data: np.ndarray) -> bool:
        """Whether `renew` would change nothing."""
        moves = self._preface.overlaps.moves.items()
        return skeleton.same_bytes(self.data, data) and all(
            skeleton.same_bytes(self._shared[target : target + size], data[start : start + size])
            for start, (target, size) in moves
        )

    @functools.cached_property
    def watch(self) -> ChangeDetector | None:
        """On the policy as it is when this is first read."""
        return watch(self.policy, self.arrays, loaded=True)

    def may_derive(self) -> bool:
        """Whether loading may have computed something from the arrays, which `renew` would leave stale."""
        return self.watch is None or self.watch.derives

    def traced(self) -> Traced | None:
        if not self._traced:
            return None
        lasting = {at: old for at, old in self.constants.items() if old() is not None}
        return Traced(self._traced, [lasting.get(at) or weakref.ref(array) for at, array in enumerate(self.arrays)])

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (skeleton.__name__, skeleton.placeholder.__name__):
            return self._restore
        found = super().find_class(module, name)
        if name == "_class_setstate" and module.startswith("cloudpickle"):
            return functools.partial(script_code.set_class_state, found)
        if name == "_make_function" and module.startswith("cloudpickle") and self._preface.is_compiled:
            return functools.partial(script_code.make_lasting_function, found)
        return found

    def _restore(self, what: str, *spec: Any) -> Any:
        if what == "generator":
            self.generators.append((spec[0], generators.make(spec[0], 0, spec[1])))
            return self.generators[-1][1]
        if what in ("inner", "function", "instance"):
            return self._tied_to_traces(what, *spec)
        makers: dict[str, Any] = {"array": self._array, "tensor": self._tensor, "jax": self._jax_array}
        self.arrays.append(makers[what](*spec))
        return self.arrays[-1]

    def _place(self, start: int) -> tuple[np.ndarray, int]:
        moved = self._preface.overlaps.moves.get(start)
        return (self.data, start) if moved is None else (self._shared, moved[0])

    def _array(self, start: int, shape: tuple[int, ...], dtype: Any, order: Any) -> np.ndarray:
        return np.ndarray(shape, dtype, *self._place(start), order=order)

    def _tensor(
        self, start: int, size: int, shape: Any, stride: Any, dtype: Any, parameter: bool, grad: bool, device: str = ""
    ) -> Any:
        import torch

        if size:
            memory, offset = self._place(start)
            flat = torch.frombuffer(memory, dtype=dtype, count=size // dtype.itemsize, offset=offset)
            if device:
                flat, values = flat.to(device), flat
                self._on_devices.append((flat, values))
            tensor = flat.as_strided(shape, stride).detach()
        else:
            tensor = torch.empty(shape, dtype=dtype, device=device or "cpu")
        return torch.nn.Parameter(tensor, grad) if parameter else tensor.requires_grad_(grad)

    def _jax_array(self, start: int, shape: tuple[int, ...], dtype: Any, *more: Any) -> Any:
        return jax_parts.load_array(np.ndarray(shape, dtype, self.data, self._preface.jax_start + start), *more)

    def _tied_to_traces(self, what: str, number: int, one: Any, other: Any) -> Any:
        if number in self._traced:
            return self._traced[number]
        if number in self._earlier:
            obj = self._earlier[number]
            if what == "instance":
                walk.fields_of(obj).clear()  # its state follows
        elif what == "inner":
            obj = (_load_inner_once if len(one) + len(other) <= _LARGEST_CACHED else _load_inner)(one, other)
        else:
            obj = one(*other)
        self._traced[number] = obj
        return obj


def _load_inner(pickled: bytes, data: bytes) -> Any:
    return LoadedPolicy(pickled, np.frombuffer(data, np.uint8), {}).policy


_load_inner_once = functools.lru_cache(maxsize=64)(_load_inner)


def load(pickled: bytes, data: np.ndarray, earlier: Traced | None) -> LoadedPolicy:
    """With what is left of the last load, unless a trace has made a constant of an array that is now different."""
    if earlier is not None:
        loaded = LoadedPolicy(pickled, data, earlier.objects)
        if _keeps_old_values(earlier, loaded):
            gc.collect()
        if not _keeps_old_values(earlier, loaded):
            loaded.constants = {at: old for at, old in enumerate(earlier.arrays) if old() is not None}
            return loaded
    return LoadedPolicy(pickled, data, {})


def _keeps_old_values(earlier: Traced, loaded: LoadedPolicy) -> bool:
    pairs = zip((old() for old in earlier.arrays), loaded.arrays, strict=True)
    return any(old is not None and _values(old) != _values(new) for old, new in pairs)


def _values(array: Any) -> bytes:
    return (jax_parts.host_array(array)[0] if jax_arrays.is_array(array) else as_array(array)).tobytes()
