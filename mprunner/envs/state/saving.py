"""Pickles an env's whole object graph, by what is known to be safe."""

from __future__ import annotations

import array
import collections
import dis
import pickle
import sys
import threading
import types
import weakref
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mprunner import pickling
from mprunner.envs import adapters
from mprunner.envs.known import loaded_types
from mprunner.envs.state import atari, loading, mujoco, objects, paths
from mprunner.envs.state.loading import FUNCTIONS
from mprunner.envs.state.memory import SharedMemory
from mprunner.envs.state.objects import Unsaveable, attributes_of
from mprunner.envs.state.scenery import Scenery

Reduced: TypeAlias = tuple[Any, ...]

_ENVS = (("gymnasium", "Env"), ("gymnasium.vector", "VectorEnv"), ("gym", "Env"))
_EZPICKLES = (("gymnasium.utils.ezpickle", "EzPickle"), ("gym.utils.ezpickle", "EzPickle"))
_EZPICKLE_ARGUMENTS = ["_ezpickle_args", "_ezpickle_kwargs"]
# These derive from `EzPickle`, and yet have all their state in their attributes. Chess has some in a global.
_BOARD_GAMES = ("connect_four", "go", "rlcard_envs", "rps", "tictactoe")
_ALL_IN_PYTHON = ("mpe2.", *(f"pettingzoo.classic.{game}." for game in _BOARD_GAMES))
_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())
_LARGEST_CONSTANT = 1 << 16  # bytes


class _OfLoader(NamedTuple):
    """Stands for one of `Loader`'s own functions."""

    name: str

    def __call__(self) -> None:
        """Pickle demands something callable."""


class _Result(NamedTuple):
    """Arrives as what one of `Loader`'s own functions returns."""

    name: str
    arguments: tuple[Any, ...]


_CLAIM, _FIND, _LATER, _OVERWRITE = map(_OfLoader, ("claim", "find", "later", "overwrite"))


class _Graph:
    """What is known about one env's objects."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers, self.paths, self.scenery = layers, paths.Paths(layers), Scenery()
        self.layer_ids = set(map(id, layers))
        self.names = {id(value): name for name, value in (FUNCTIONS | loading.global_generators()).items()}
        self.globals = {
            id(value): (at, name)
            for at, layer in enumerate(layers)
            for name, value in loading.globals_of(layer).items()
        }
        self.envs, self.ezpickles = loaded_types(*_ENVS), loaded_types(*_EZPICKLES)
        self.mujoco, self.renderer = loaded_types(*mujoco.SIMULATORS), loaded_types(mujoco.RENDERER)
        self.atari, self.emulator = loaded_types(atari.ENV), loaded_types(atari.EMULATOR)
        self.tensor = loaded_types(("torch", "Tensor"))
        self.old_generator: Any = loaded_types(("gym.utils.seeding", "RandomNumberGenerator"))
        self.may_hold_handles = False  # whether attributes alone have turned out not to do

    def describe(self, obj: Any) -> str:
        path, name = self.paths.of(obj), type(obj).__name__
        if path is None:
            return f"a {name} in {type(self.layers[-1]).__name__}"
        return name if len(path) == 1 else f"the {name} at {paths.describe(self.layers, path)}"


class _Saver(pickling.Pickler):
    """Decides how each object is saved. Subclasses say what becomes of arrays and simulators."""

    def __init__(self, graph: _Graph) -> None:
        super().__init__()
        self.graph = graph
        self.last: Any = None  # the object that was looked at last, which is the culprit after a failure
        self.fixed: list[paths.Path] = []  # of the scenery that is not copied
        self.drawn_on: list[paths.Path] = []  # of the scenery that is

    def persistent_id(self, obj: Any) -> str | None:
        return obj.name if type(obj) is _OfLoader else self.graph.names.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is _Result:
            return _OfLoader(obj.name), obj.arguments
        if issubclass(type(obj), type | types.FunctionType | types.ModuleType):
            return super().reducer_override(obj)
        self.last, graph = obj, self.graph
        if isinstance(obj, (np.ndarray, *graph.tensor)):
            return self.reduce_array(obj) or self._reduce_object(obj)
        if isinstance(obj, graph.mujoco + graph.emulator):
            return self.reduce_simulator(obj)
        return self._reduce_known(obj) or self._reduce_constant(obj) or self._reduce_object(obj)

    def reduce_array(self, values: Any) -> Reduced | None:
        return None

    def reduce_simulator(self, simulator: Any) -> Reduced:
        return tuple, ()

    def _reduce_known(self, obj: Any) -> Reduced | None:
        graph = self.graph
        if isinstance(obj, graph.renderer):
            present = _Result("find", (graph.paths.of(obj),))
            return mujoco.load_renderer, (present, type(obj), mujoco.renderer_attributes(obj))
        if isinstance(obj, graph.scenery.specs) and (path := graph.paths.of(obj)):
            return _FIND, (path,)
        if graph.scenery.is_fixed(obj) and (path := graph.paths.of(obj)):
            self.fixed.append(path)
            return _FIND, (path,)
        if reduced := graph.scenery.reduce(obj):
            self.drawn_on += filter(None, [graph.paths.of(obj)])
            return *reduced, attributes_of(obj), None, None, objects.set_attributes
        if type(obj) is _RLOCK or (type(obj) is _LOCK and not obj.locked()):
            return FUNCTIONS["lock"], (type(obj) is _RLOCK,)
        if isinstance(obj, graph.old_generator):  # whose own pickle does not load under numpy 2
            return type(obj), (obj.bit_generator,)
        if type(obj) is weakref.ref:
            return FUNCTIONS["reference"], (obj(),)
        return None

    def _reduce_constant(self, obj: Any) -> Reduced | None:
        """For an object such as a sentinel, which the env's code names and could compare by identity."""
        kind: Any = type(obj)
        place = self.graph.globals.get(id(obj))
        if place is None or not objects.is_pure_python(kind) or objects.has_doubtful_hooks(kind):
            return None
        if isinstance(obj, self.graph.envs) or not all(map(_is_immutable, attributes_of(obj).values())):
            return None
        data = pickling.dumps(obj)
        return (FUNCTIONS["constant"], (_Result("find global", place), data)) if len(data) < _LARGEST_CONSTANT else None

    def _reduce_object(self, obj: Any) -> Any:
        graph = self.graph
        kind: Any = type(obj)
        # A copy of an object with a destructor would close what the original still uses.
        stays = id(obj) in graph.layer_ids or isinstance(obj, graph.envs) or _has_own_destructor(kind)
        if not objects.is_pure_python(kind):
            if id(obj) in graph.layer_ids or isinstance(obj, graph.envs):
                raise Unsaveable(f"{graph.describe(obj)} keeps its state in compiled code")
            return _with_attributes(obj)
        if not stays and not objects.has_doubtful_hooks(kind):
            return NotImplemented
        if not stays and kind.__reduce__ is not object.__reduce__ and _is_singleton(obj):
            return NotImplemented
        attributes = attributes_of(obj)
        is_ezpickle = isinstance(obj, graph.ezpickles)
        if graph.may_hold_handles and not is_ezpickle and self._needs_own_pickle(obj, attributes):
            if id(obj) not in graph.layer_ids:
                return NotImplemented
            if not hasattr(kind, "__setstate__"):
                raise Unsaveable(f"{kind.__name__} has no __setstate__")
            return _CLAIM, (graph.paths.of(obj), None), obj.__getstate__(), None, None, _OfLoader("set own state")
        if not stays:
            return object.__new__, (kind,), attributes, None, None, objects.set_attributes
        is_layer = id(obj) in graph.layer_ids
        kept = _EZPICKLE_ARGUMENTS if is_ezpickle and is_layer and not isinstance(obj, graph.atari) else []
        saved = {name: value for name, value in attributes.items() if name not in kept}, kept
        return _CLAIM, (graph.paths.of(obj), None if is_layer else kind), saved, None, None, _OVERWRITE

    def _needs_own_pickle(self, obj: Any, attributes: dict[str, Any]) -> bool:
        kind = type(obj)
        if all(
            getattr(kind, hook) is getattr(object, hook) for hook in ("__getstate__", "__reduce__", "__reduce_ex__")
        ):
            return False
        handles = [name for name, value in attributes.items() if not _Shallow(self.graph).can_save(value)]
        if handles:
            self.last = obj
            objects.require_own_pickle_to_be_whole(obj, handles, lambda value: _Shallow(self.graph).dumps(value))
        return bool(handles)


class _Shallow(_Saver):
    """Stops at the objects that will be judged by themselves."""

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if id(obj) in self.graph.layer_ids or (objects.is_pure_python(kind) and objects.has_doubtful_hooks(kind)):
            return str, (kind.__name__,)
        return super().reducer_override(obj)

    def can_save(self, value: Any) -> bool:
        try:
            self.dumps(value)
        except Exception:
            return False
        return True


class _Survey(_Saver):
    """A first pass, which finds what cannot be seen from one object alone."""

    def __init__(self, graph: _Graph) -> None:
        super().__init__(graph)
        self.met: dict[int, Any] = {}
        self.arrays: list[np.ndarray] = []
        self.simulators: list[Any] = []
        self._storages: set[int] = set()  # of the tensors that numpy cannot view

    def persistent_id(self, obj: Any) -> str | None:
        if type(obj) in (bytearray, array.array):
            self.met[id(obj)] = obj
        return super().persistent_id(obj)

    def reducer_override(self, obj: Any) -> Any:
        self.met[id(obj)] = obj
        return super().reducer_override(obj)

    def reduce_array(self, values: Any) -> Reduced | None:
        if (viewed := _as_array(values)) is not None:
            self.arrays.append(viewed)
            return None if viewed.dtype.hasobject or attributes_of(values) else (tuple, ())
        if values.layout is sys.modules["torch"].strided and (address := values.untyped_storage().data_ptr()):
            if address in self._storages:
                raise Unsaveable(f"{self.graph.describe(values)} shares memory with another tensor")
            self._storages.add(address)
        return tuple, ()

    def reduce_simulator(self, simulator: Any) -> Reduced:
        self.simulators.append(simulator)
        return tuple, ()

    def check(self) -> None:
        graph, met = self.graph, list(self.met.values())
        for obj in met if not self.simulators else ():
            if isinstance(obj, graph.ezpickles) and not _is_all_in_python(type(obj)):
                raise Unsaveable(f"{type(obj).__name__} pickles only its constructor's arguments")
        closures = [obj for obj in met if type(obj) is types.FunctionType and obj.__closure__]
        users = collections.Counter(id(cell) for function in closures for cell in function.__closure__ or ())
        for function in closures:
            assigned = {op.argval for op in dis.get_instructions(function) if op.opname == "STORE_DEREF"}
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if name in assigned and users[id(cell)] > 1:
                    raise Unsaveable(f"{function.__name__} shares its variable {name!r} with another function")


class _Writer(_Saver):
    def __init__(self, survey: _Survey) -> None:
        graph = survey.graph
        super().__init__(graph)
        models = [one for one in survey.simulators if isinstance(one, graph.mujoco)]
        owners = {key: obj for key, obj in survey.met.items() if not isinstance(obj, graph.tensor)}
        self._memory = SharedMemory(survey.arrays, owners, lambda: mujoco.regions(models))
        self._atari_envs = {id(obj.ale): obj for obj in survey.met.values() if isinstance(obj, graph.atari)}  # type: ignore[attr-defined]

    def reduce_array(self, values: Any) -> Reduced | None:
        viewed = _as_array(values)
        reduced = None if viewed is None else self._memory.reduce(viewed)
        if reduced is None or viewed is values:
            return reduced
        return sys.modules["torch"].from_numpy, (viewed,)

    def reduce_simulator(self, simulator: Any) -> Reduced:
        find = self.graph.paths.of
        if isinstance(simulator, self.graph.mujoco):
            return mujoco.load_simulator, (
                _LATER,
                _Result("find unclaimed", (find(simulator),)),
                pickle.dumps(simulator),
            )
        if (env := self._atari_envs.get(id(simulator))) is None:
            raise Unsaveable(f"{self.graph.describe(simulator)} belongs to no AtariEnv")
        return atari.load_emulator, (_LATER, _Result("find", (find(env),)), atari.recipe_of(env), *atari.capture(env))


def _as_array(values: Any) -> np.ndarray | None:
    """An array, or numpy's view of a plain tensor."""
    if isinstance(values, np.ndarray):
        return values
    try:
        return values.numpy() if type(values) is sys.modules["torch"].Tensor else None
    except (RuntimeError, TypeError):
        return None


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    return isinstance(value, bool | int | float | str | bytes | None)


def _is_singleton(obj: Any) -> bool:
    """Whether it pickles as the name of a global."""
    try:
        return isinstance(obj.__reduce__(), str)
    except Exception:
        return False


def _is_all_in_python(kind: type) -> bool:
    return kind.__module__.startswith(_ALL_IN_PYTHON)


def _has_own_destructor(kind: type) -> bool:
    return any("__del__" in vars(base) for base in kind.__mro__ if not objects.is_trusted(base))


def _with_attributes(obj: Any) -> Any:
    """A compiled type pickles itself, or fails to. A subclass of it may have attributes besides."""
    attributes = {} if objects.is_trusted(type(obj)) else attributes_of(obj)
    reduced = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL) if attributes else ""
    if isinstance(reduced, str):
        return NotImplemented
    function, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    return function, arguments, (state, attributes), items, pairs, objects.set_state_and_attributes


def make_of(env: Any) -> list[str]:
    return [type(layer).__name__ for layer in adapters.layers(env)]


def save(env: Any) -> bytes:
    """Raises `Unsaveable` rather than save part of the state."""
    graph = _Graph(adapters.layers(env))
    try:
        survey = _surveyed(graph)
    except Unsaveable:
        graph.may_hold_handles = True
        survey = _surveyed(graph)
    survey.check()
    writer = _Writer(survey)
    data = pickle.dumps((_dumped(writer), writer.fixed, writer.drawn_on))
    try:
        loading.prepare(env, data)
    except Exception as error:
        raise Unsaveable(f"{type(graph.layers[-1]).__name__} could not be loaded again ({error!r})") from None
    return data


def _surveyed(graph: _Graph) -> _Survey:
    survey = _Survey(graph)
    _dumped(survey)
    return survey


def _dumped(saver: _Saver) -> bytes:
    try:
        return saver.dumps(saver.graph.layers)
    except Unsaveable:
        raise
    except Exception as error:
        raise Unsaveable(f"{saver.graph.describe(saver.last)} cannot be pickled ({error})") from None
