"""Takes a policy apart into its weights and its *structure*, a pickle of all the rest, and puts it together again.

Training changes the weights on every call, and the structure hardly ever. numpy's arrays and generators are handled
here, and other libraries' objects by a `PicklingAdapter`.
"""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, cast

import gymnasium
import numpy as np

from mprunner import libraries
from mprunner.policy.calling import StandIn
from mprunner.policy.learner import BaseLearner
from mprunner.policy.weights import Overlaps, Weights, WeightsCopy
from mprunner.serialize import garbage, generators, pickling, script_code, walk
from mprunner.serialize.adapter import bytes_of
from mprunner.serialize.detector import ChangeDetector, detector_for


class Reducer:
    """One library's part in taking one policy apart."""

    def reduce(self, obj: Any, policy: SerializedPolicy) -> Any:
        """Return how to pickle `obj`, as `__reduce__` would, or None to leave it to others."""
        return None

    def preparation(self) -> Callable[[], Any] | None:
        """Return what must run before this policy is loaded, if anything. It is pickled as a part of the structure."""
        return None


class PicklingAdapter(libraries.Adapter):
    """Carries a library's arrays as weights, and those of its objects that pickle would refuse or carry wrongly."""

    def reducer(self, root: Any) -> Reducer | None:
        """Return a new reducer for the policy `root`, or None if it needs none."""
        return None

    def after_loading(self, objects: Collection[Any]) -> None:
        """Put the last touches to the objects of a policy that has just been loaded."""


class _Preface(NamedTuple):
    """What must be known before a structure is loaded. Its pickle comes first."""

    overlaps: Overlaps
    preparations: list[Callable[[], Any]]
    keeps_code: bool


class SerializedPolicy(pickling.Pickler):
    """A policy taken apart into `structure` and `weights`.

    Args:
        obj: the policy.
        as_original: for a copy that acts in the original's place, on its devices, and not in a worker.
        is_inner: for a part that travels within another structure, so that it can outlast a load of that one.
    """

    def __init__(self, obj: Any, as_original: bool = False, is_inner: bool = False) -> None:
        super().__init__()
        self.as_original = as_original
        self.is_inner = is_inner
        self.weights = Weights()
        self.generators: list[Any] = []
        self.left_out: list[Any] = []  # objects that do not travel, so that their changes do not matter
        self.parameter_bytes = 0  # how much of the weights is known to be a network's
        self.keeps_code = False  # whether its functions must keep their code objects and globals from load to load
        self._reducers = list(filter(None, (adapter.reducer(obj) for adapter in libraries.adapters(PicklingAdapter))))
        body = self.dumps(obj)
        preparations = list(filter(None, (reducer.preparation() for reducer in self._reducers)))
        self.structure = pickle.dumps(_Preface(self.weights.overlaps(), preparations, self.keeps_code)) + body
        self.clear_memo()

    def reducer_override(self, obj: Any) -> Any:
        reduced = self._reduce_known(obj)
        for reducer in self._reducers:
            if reduced is None:
                reduced = reducer.reduce(obj, self)
        return self.reduce_as_usual(obj) if reduced is None else reduced

    def reduce_as_usual(self, obj: Any) -> Any:
        """Return how `obj` is pickled when it is no part of a policy."""
        return super().reducer_override(obj)

    def _reduce_known(self, obj: Any) -> Any:
        if type(obj) is np.ndarray and obj.size and not obj.dtype.hasobject:
            return self._reduce_array(obj)
        if isinstance(obj, _Unseeded):
            return deferred(_load_generator, generators.NUMPY_DEFAULT, None)
        if (kind := generators.kind_of(obj)) is not None:
            self.generators.append(obj)
            attributes = {name: value for name, value in walk.fields_of(obj).items() if name != "gauss_next"}
            return with_attributes(deferred(_load_generator, kind, generators.subclass_of(obj, kind)), attributes)
        if isinstance(obj, pickling.ParentOnly):
            return _LeftOut, ()
        if isinstance(obj, gymnasium.Space) and vars(obj).get("_np_random", 0) is None and not self.as_original:
            return copyreg.__newobj__, (type(obj),), vars(obj) | {"_np_random": _Unseeded()}  # type: ignore[attr-defined]
        if isinstance(obj, BaseLearner) and vars(obj).get("is_cuda") and not self.as_original:
            function, args, state, *rest = cast(tuple[Any, ...], obj.__reduce_ex__(5))
            return (function, args, state | {"is_cuda": False} if isinstance(state, dict) else state, *rest)
        if isinstance(obj, functools.partial):
            walk.fields_of(obj)  # its pickle differs once it has a dict, which a `ChangeDetector` will give it
        return None

    def _reduce_array(self, array: np.ndarray) -> Any:
        order: Any = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        whole = array if array.flags.forc else np.ascontiguousarray(array)
        flat = whole.reshape(-1, order=order).view(np.uint8)
        start = self.weights.add(whole, whole.nbytes, flat, ("cpu", whole.__array_interface__["data"][0]))
        return deferred(_load_array, start, array.shape, array.dtype, order)


def deferred(make: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """Return the reduction of an object that is loaded as `make(loaded_policy, *args)`."""
    return _placeholder, (make, *args)


def with_attributes(reduced: tuple[Any, ...], attributes: dict[str, Any]) -> tuple[Any, ...]:
    """Extend a reduction of two items, so that the loaded object gets these attributes."""
    return *reduced, attributes or None, None, None, _set_attributes


def _placeholder(*_: Any) -> Any:
    raise TypeError("a policy's structure can only be loaded by LoadedPolicy")


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)


class _LeftOut:
    """Stands for a `ParentOnly` in a worker."""

    _problem = "a policy's ReplayBuffer stays in the parent; keep what acting needs in an attribute of its own"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name}: {self._problem}")

    def __len__(self) -> int:
        raise TypeError(f"len: {self._problem}")


class _Unseeded:
    """Stands for the generator that a space would otherwise seed from the clock on first use."""


class Leftovers(NamedTuple):
    """What a load leaves to the next one of the same structure, so that a library need not trace its code again."""

    objects: dict[int, Any]
    arrays: list[weakref.ref[Any]]  # none of which should outlast its load


class LoadedPolicy(script_code.Unpickler):
    """A private copy of a policy, as `policy`. Its `arrays` lie in `weights`."""

    def __init__(self, structure: bytes, weights: np.ndarray, earlier: dict[int, Any]) -> None:
        """`earlier` are the `objects` of `Leftovers`, which are used in the place of new ones."""
        file = io.BytesIO(structure)
        preface: _Preface = pickle.load(file)
        super().__init__(file, preface.keeps_code)
        for prepare in preface.preparations:
            prepare()
        self.weights = WeightsCopy(weights, preface.overlaps)
        self.arrays: list[Any] = []
        self.generators: list[generators.Found] = []
        self.constants: dict[int, weakref.ref[Any]] = {}  # arrays of earlier loads that traces hold, by their places
        self._earlier = earlier
        self._lasting: dict[int, Any] = {}
        self.policy: Any = self.load()
        objects: Any = self.memo.copy().values()
        for adapter in libraries.adapters(PicklingAdapter):
            adapter.after_loading(objects)
        self.stand_ins = [obj for obj in objects if issubclass(type(obj), StandIn)]
        for stand_in in self.stand_ins:
            stand_in.is_copy = True
        self.memo.clear()

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _placeholder.__name__):
            return lambda make, *args: make(self, *args)
        return super().find_class(module, name)

    def lasting(self, number: int, make: Callable[[], Any], reuse: Callable[[Any], Any] = id) -> Any:
        """Return the object with this number, which outlasts this load. `reuse` is shown one from an earlier load."""
        if number not in self._lasting:
            if number in self._earlier:
                reuse(self._earlier[number])
            self._lasting[number] = self._earlier[number] if number in self._earlier else make()
        return self._lasting[number]

    def leftovers(self) -> Leftovers | None:
        """Return what the next load of this structure should take over, if anything."""
        if not self._lasting:
            return None
        held = {place: old for place, old in self.constants.items() if old() is not None}
        arrays = [held.get(place) or weakref.ref(array) for place, array in enumerate(self.arrays)]
        return Leftovers(self._lasting, arrays)

    @functools.cached_property
    def detector(self) -> ChangeDetector | None:
        """A detector of changes since this was first read, or None if the policy cannot have one."""
        return detector_for(self.policy, self.arrays, loaded=True)

    def may_derive(self) -> bool:
        """Tell whether loading may have computed something from the arrays, which new weights would leave stale."""
        return self.detector is None or self.detector.derives


def _load_array(loaded: LoadedPolicy, start: int, shape: tuple[int, ...], dtype: Any, order: Any) -> np.ndarray:
    array = np.ndarray(shape, dtype, *loaded.weights.place_of(start), order=order)
    loaded.arrays.append(array)
    return array


def _load_generator(loaded: LoadedPolicy, kind: generators.GeneratorKind, subclass: type | None) -> Any:
    generator = generators.make(kind, 0, subclass)
    loaded.generators.append((kind, generator))
    return generator


def load(structure: bytes, weights: np.ndarray, earlier: Leftovers | None) -> LoadedPolicy:
    """Load a policy. It takes over `earlier`, unless a trace has made a constant of an array that now differs."""
    if earlier is not None:
        loaded = LoadedPolicy(structure, weights, earlier.objects)
        if _keeps_old_values(earlier, loaded):
            garbage.collect()
        if not _keeps_old_values(earlier, loaded):
            loaded.constants = {place: old for place, old in enumerate(earlier.arrays) if old() is not None}
            return loaded
    return LoadedPolicy(structure, weights, {})


def _keeps_old_values(earlier: Leftovers, loaded: LoadedPolicy) -> bool:
    pairs = zip((old() for old in earlier.arrays), loaded.arrays, strict=True)
    return any(old is not None and bytes_of(old) != bytes_of(new) for old, new in pairs)
