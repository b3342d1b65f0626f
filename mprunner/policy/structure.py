"""Takes a policy apart into its weights and its *structure*, a pickle of all the rest, and puts it together again.

Training changes the weights on every call, and the structure hardly ever. numpy's arrays and generators are handled
here, and other libraries' objects by a `PicklingAdapter`.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import io
import pickle
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, cast

import gymnasium
import numpy as np

from mprunner import interrupts, libraries
from mprunner.policy.calling import StandIn
from mprunner.policy.learner import BaseLearner
from mprunner.policy.weights import Overlaps, SharedWeights, Weights, copy_of
from mprunner.serialize import garbage, generators, pickling, script_code, settings, walk
from mprunner.serialize.adapter import adapter_of_array, bytes_of, set_eval_mode, switches_among
from mprunner.serialize.detector import ChangeDetector
from mprunner.serialize.tables import Cached, Table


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
    may_be_overlaid: bool


class SerializedPolicy(pickling.Pickler):
    """A policy taken apart into `structure` and `weights`.

    Args:
        obj: the policy.
        as_original: for a copy that acts in the original's place, on its devices, and not in a worker.
        is_inner: for a part that travels within another structure, so that it can outlast a load of that one.
        search: a new one, to bring the policy's settings along. For an inner part it is that of the whole.
    """

    def __init__(
        self, obj: Any, as_original: bool = False, is_inner: bool = False, search: settings.Search | None = None
    ) -> None:
        super().__init__()
        self.search = search
        self._staying: dict[int, tuple[Any, ...]] = {}  # how each part of the settings that stays is found there
        self.as_original = as_original
        self.is_inner = is_inner
        self.weights = Weights()
        self.generators: list[Any] = []
        self.left_out: list[Any] = []  # objects that do not travel, so that their changes do not matter
        self.parameter_bytes = 0  # how much of the weights is known to be a network's
        self.keeps_code = False  # whether its functions must keep their code objects and globals from load to load
        self._reducers = list(filter(None, (adapter.reducer(obj) for adapter in libraries.adapters(PicklingAdapter))))
        self.baggage = len(self.dumps(obj)) + self.weights.nbytes - self.parameter_bytes  # its bytes beside those
        self.own_spans = self.weights.mutable_spans()  # without those of the settings
        while search is not None and not is_inner and (entries := search.new_entries()):
            self._note_what_stays(search, entries)
            self.dumps([entry[:] for entry in entries])
        body = self.dumps(None)
        preparations = list(filter(None, (reducer.preparation() for reducer in self._reducers)))
        may_be_overlaid = self.weights.may_be_overlaid and not (as_original and self.weights.has_device_data)
        preface = _Preface(self.weights.overlaps(), preparations, self.keeps_code, may_be_overlaid)
        self.structure = pickle.dumps(preface) + body
        self.clear_memo()

    def _note_what_stays(self, search: settings.Search, entries: list[settings.Entry]) -> None:
        for entry in entries:
            for part, route in settings.staying_parts(entry, _can_travel):
                self._staying.setdefault(id(part), deferred(_load_own_part, entry.owner, route))
                self.left_out.append(part)
                search.add(part if callable(part) else type(part))

    def _may_copy(self, function: Any, cached: dict[str, Any]) -> bool:
        """Tell whether a cached result can travel whole. If not, each process works out its own."""
        staying = [part for part, _ in settings.staying_parts(settings.Entry(function, [], [], cached), _can_travel)]
        self.left_out += [cached["result"]] * bool(staying)
        return not staying

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._staying:
            return self._staying[id(obj)]
        if self.search is not None and (callable(obj) or type(obj) is types.ModuleType):
            self.search.add(obj)
            if Cached.suits(obj) and (known := Cached(obj).before) and self._may_copy(obj, known):
                return settings.Primed, (), known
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


def _can_travel(obj: Any) -> bool:
    with interrupts.held(but_ctrl_c=True), contextlib.suppress(Exception):
        SerializedPolicy(obj)
        return True
    return False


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


class Amended(NamedTuple):
    """A place in a loaded policy that has been given another number than the structure has."""

    table: Table
    key: Any
    original: Any


class LoadedPolicy(script_code.Unpickler):
    """A private copy of a policy, as `policy`. Its `arrays` lie in `weights`."""

    def __init__(
        self, structure: bytes, weights: SharedWeights, earlier: dict[int, Any], in_eval_mode: bool = False
    ) -> None:
        """`earlier` are the `objects` of `Leftovers`, which are used in the place of new ones."""
        file = io.BytesIO(structure)
        preface: _Preface = pickle.load(file)
        super().__init__(file, preface.keeps_code)
        for prepare in preface.preparations:
            prepare()
        self.weights = copy_of(weights, preface.overlaps, preface.may_be_overlaid)
        self.arrays: list[Any] = []
        self.spans: list[slice] = []  # where each lies in the weights
        self.numbers: dict[walk.Route, Amended] = {}  # the places that have ever been amended
        self.numbers_version = 0  # counts the amendments
        self.bound_keywords: list[tuple[Mapping[str, Any], dict[str, Any]]] = []  # a `Policy`'s, and a copy of some
        self.original: Weights | None = None  # the user's own, if they are in this process and are to get its writes
        self.is_accelerated = False  # whether only graphs act for it. Set this before reading `detector`
        self.reads_originals = False  # whether those graphs read some of the user's own tensors
        self.is_written = False  # whether a graph has written to its arrays
        self._pickled_numbers = b""
        self.left_out: list[Any] = []  # this process's own objects, among the settings
        self.generators: list[generators.Found] = []
        self.constants: dict[int, weakref.ref[Any]] = {}  # arrays of earlier loads that traces hold, by their places
        self._earlier = earlier
        self._lasting: dict[int, Any] = {}
        self.policy: Any = self.load()
        entries = [settings.Entry(*one) for some in iter(self.load, None) for one in some]
        self.settings = settings.LoadedSettings(entries, self.left_out)
        objects: Any = self.memo.copy().values()
        for adapter in libraries.adapters(PicklingAdapter):
            adapter.after_loading(objects)
        self.switches = switches_among(objects if in_eval_mode else ())  # to be called at the start of each turn
        modes = set_eval_mode(objects if in_eval_mode else (), self.switches)
        self._modes = {(id(mode.holder), mode.name) for mode in modes}
        self.stand_ins = [obj for obj in objects if issubclass(type(obj), StandIn)]
        for stand_in in self.stand_ins:
            stand_in.is_copy = True
        self.memo.clear()

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _placeholder.__name__):
            return lambda make, *args: make(self, *args)
        return super().find_class(module, name)

    def add_array(self, array: Any, start: int, size: int) -> Any:
        """Note and return an array that has been made from `size` bytes of the weights."""
        self.arrays.append(array)
        self.spans.append(slice(start, start + size))
        return array

    def array_at(self, address: int) -> Any:
        """Return the largest of `arrays` that has this address in its memory, or None."""
        if not self.weights.has_address(address):
            return None
        sizes = [
            (span.stop - span.start, at) for at, span in enumerate(self.spans) if self.weights.covers(span, address)
        ]
        return self.arrays[max(sizes)[1]] if sizes else None

    def can_keep_writes_to(self, address: int) -> bool:
        """Tell whether `keep_writes` works for the array at this address."""
        return self.weights.has_address(address) and not (self.original and self.original.has_device_data)

    def spans_at(self, addresses: Iterable[int]) -> list[slice]:
        """Return where the arrays lie in the weights that have these addresses in their memory."""
        return [span for address in addresses for span in self.spans if self.weights.covers(span, address)]

    def keep_writes(self, spans: list[slice]) -> None:
        """Note that a graph has written to these arrays, and give any `original` the same values."""
        self.is_written = True
        if self.original is not None:
            for span in spans:
                self.original.put(span, self.weights.bytes_at(span))

    def amend(self, pickled: bytes) -> bool:
        """Give it the `pickled_numbers` of a `Tracker`, in the place of any earlier ones. Tell whether those differ."""
        if pickled == self._pickled_numbers:
            return False
        numbers = pickle.loads(pickled) if pickled else {}
        for route in numbers.keys() - self.numbers.keys():
            way, key = route[-1]
            # What a worker has put into a module for itself is no part of this copy.
            with contextlib.suppress(LookupError):
                table = self.detector.table_of(self.detector.find(route[:-1]), way)
                if (id(table.store), key) not in self._modes:
                    self.detector.keep_reading(table)
                    self.numbers[route] = Amended(table, key, table.before[key])
        for route, (table, key, original) in self.numbers.items():
            table.before[key] = value = numbers.get(route, original)
            if table.way is not walk.Way.SETTING:  # which gets its `before` when it is put in place
                table.put(table.store, key, value)
        self.pass_on_keywords()
        self._pickled_numbers = pickled
        self.numbers_version += 1
        return True

    def pass_on_keywords(self) -> None:
        """Give the functions that have been bound to a `Policy`'s keywords the present values of those."""
        for source, bound in self.bound_keywords:
            for name in bound:
                bound[name] = source[name]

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
    def detector(self) -> ChangeDetector:
        """A detector of changes since this was first read. Use it only while the settings are in place."""
        detector = ChangeDetector(self.policy, self.arrays, True, self.left_out, self.settings.tables)
        # In the user's own process, a script's classes use the script's globals, and the copies of those lie unused.
        used, originals = [one for one in self.arrays if id(one) in detector.origins], detector.opaque
        are_arrays = len(used) + len(originals) == len(self.arrays) and all(map(adapter_of_array, originals))
        if originals and are_arrays and self.is_accelerated:
            self.reads_originals = True
            return ChangeDetector(self.policy, used + originals, True, self.left_out, self.settings.tables)
        return detector

    def takes_new_weights(self) -> bool:
        """Tell whether nothing in it can go stale when its arrays are given new values."""
        return self.detector.is_complete and not self.detector.derives

    def has_other_originals(self) -> bool:
        """Tell whether the user has assigned to something of theirs that it reads, so that it must be loaded anew."""
        if not self.reads_originals:
            return False
        with self.settings.in_place():
            return not self.detector.unchanged()


def _load_array(loaded: LoadedPolicy, start: int, shape: tuple[int, ...], dtype: Any, order: Any) -> Any:
    array = np.ndarray(shape, dtype, *loaded.weights.place_of(start), order=order)
    return loaded.add_array(array, start, array.nbytes)


def _load_own_part(loaded: LoadedPolicy, owner: Any, route: walk.Route) -> Any:
    loaded.left_out.append(settings.own_part(owner, route))
    return loaded.left_out[-1]


def _load_generator(loaded: LoadedPolicy, kind: generators.GeneratorKind, subclass: type | None) -> Any:
    generator = generators.make(kind, 0, subclass)
    loaded.generators.append((kind, generator))
    return generator


def load(
    structure: bytes, weights: SharedWeights, earlier: Leftovers | None, in_eval_mode: bool = False
) -> LoadedPolicy:
    """Load a policy. It takes over `earlier`, unless a trace has made a constant of an array that now differs."""
    if earlier is not None:
        loaded = LoadedPolicy(structure, weights, earlier.objects, in_eval_mode)
        if _keeps_old_values(earlier, loaded):
            garbage.collect()
        if not _keeps_old_values(earlier, loaded):
            loaded.constants = {place: old for place, old in enumerate(earlier.arrays) if old() is not None}
            return loaded
    return LoadedPolicy(structure, weights, {}, in_eval_mode)


def _keeps_old_values(earlier: Leftovers, loaded: LoadedPolicy) -> bool:
    pairs = zip((old() for old in earlier.arrays), loaded.arrays, strict=True)
    return any(old is not None and bytes_of(old) != bytes_of(new) for old, new in pairs)
