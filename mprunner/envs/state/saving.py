"""Pickles an env's whole object graph, by what is known to be safe."""

from __future__ import annotations

import array
import collections
import enum
import operator
import pickle
import sys
import threading
import types
import weakref
from typing import Any, NamedTuple

import numpy as np

from mprunner import handlers
from mprunner.envs import wrappers
from mprunner.envs.state import atari, kinds, loading, memory, mujoco, names, objects, paths, scenery
from mprunner.envs.state.kinds import Reduced
from mprunner.envs.state.loading import FUNCTIONS
from mprunner.envs.state.memory import SharedMemory
from mprunner.envs.state.objects import Unsaveable, attributes_of
from mprunner.envs.state.scenery import OpenFile, Scenery
from mprunner.libraries import loaded_types
from mprunner.serialize import pickling

_ENVS = (("gymnasium", "Env"), ("gymnasium.vector", "VectorEnv"), ("gym", "Env"))
_EZPICKLES = (("gymnasium.utils.ezpickle", "EzPickle"), ("gym.utils.ezpickle", "EzPickle"))
_EZPICKLE_ARGUMENTS = ["_ezpickle_args", "_ezpickle_kwargs"]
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
        self.layers = layers
        self.paths = paths.Paths(layers)
        self.scenery = Scenery()
        self.layer_ids = set(map(id, layers))
        self.functions = {id(value): name for name, value in (FUNCTIONS | loading.global_generators()).items()}
        self.known = {id(value): name for name, value in names.known_to(layers).items()}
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
        self.fixed: dict[paths.Path, OpenFile | None] = {}  # the scenery that is not copied
        self.drawn_on: list[paths.Path] = []  # the scenery that is

    def persistent_id(self, obj: Any) -> str | None:
        return obj.name if type(obj) is _OfLoader else self.graph.functions.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is _Result:
            return _OfLoader(obj.name), obj.arguments
        if issubclass(type(obj), type | types.FunctionType | types.ModuleType):
            return self._reduce_code(obj) or super().reducer_override(obj)
        self.last, graph = obj, self.graph
        if reduced := kinds.reduce_reference(obj):
            is_weak = type(obj) in (weakref.ref, *weakref.ProxyTypes)
            if is_weak and reduced[1][0] is not None and graph.paths.of(reduced[1][0]) is None:
                raise TypeError("the env does not hold what it refers to")
            return reduced
        if isinstance(obj, (np.ndarray, np.void, *graph.tensor)):
            return self.reduce_array(obj) or self._reduce_object(obj)
        if isinstance(obj, graph.mujoco + graph.emulator):
            return self.reduce_simulator(obj)
        return self._reduce_known(obj) or self._reduce_constant(obj) or self._reduce_object(obj)

    def reduce_array(self, values: Any) -> Reduced | None:
        return None

    def reduce_simulator(self, simulator: Any) -> Reduced:
        return tuple, ()

    def _reduce_code(self, code: Any) -> Reduced | None:
        if isinstance(code, types.ModuleType) or pickling.by_reference(code) or "<lambda>" in code.__qualname__:
            return None
        name = names.name_of(code)
        if self.graph.known.get(id(code)) != name and names.in_modules(name) is not code:
            return None
        return FUNCTIONS["code"], (_Result("find global", (name,)), name, self.copy_of(code))

    def copy_of(self, code: Any) -> bytes | None:
        """For a process in which the env does not know this class or function."""
        return None

    def _reduce_known(self, obj: Any) -> Reduced | None:
        graph = self.graph
        if isinstance(obj, graph.renderer):
            present = _Result("find", (graph.paths.of(obj),))
            return mujoco.load_renderer, (present, type(obj), mujoco.renderer_attributes(obj))
        if isinstance(obj, graph.scenery.specs) and (path := graph.paths.of(obj)):
            data = kinds.dumps_if_possible(obj)  # its arguments may be a whole dataset, or a connection
            return (_FIND, (path,)) if data is None or len(data) > _LARGEST_CONSTANT else None
        if graph.scenery.is_fixed(obj):
            path = graph.paths.of(obj)
            if isinstance(obj, graph.scenery.figures) and not (path and all(type(step) is str for step in path[1:])):
                graph.scenery.figures = ()  # another env's lists need not have the same artists
            elif path:
                self.fixed[path] = scenery.open_file(obj)
                return _FIND, (path,)
        if reduced := graph.scenery.reduce(obj):
            self.drawn_on += filter(None, [graph.paths.of(obj)])
            return *reduced, attributes_of(obj), None, None, objects.set_attributes
        if type(obj) is _RLOCK or (type(obj) is _LOCK and not obj.locked()):
            return FUNCTIONS["lock"], (type(obj) is _RLOCK,)
        if isinstance(obj, graph.old_generator):  # whose own pickle does not load under numpy 2
            return type(obj), (obj.bit_generator,)
        return None

    def _reduce_constant(self, obj: Any) -> Reduced | None:
        """For an object such as a sentinel, which the env's code names and could compare by identity."""
        kind: Any = type(obj)
        name = self.graph.known.get(id(obj))
        if (
            name is None
            or isinstance(obj, enum.Enum)
            or not objects.is_pure_python(kind)
            or objects.has_doubtful_hooks(kind)
        ):
            return None
        if isinstance(obj, self.graph.envs) or not all(map(kinds.is_plain_data, attributes_of(obj).values())):
            return None
        return FUNCTIONS["constant"], (_Result("find global", (name,)), kind, attributes_of(obj))

    def _reduce_object(self, obj: Any) -> Any:
        graph = self.graph
        kind: Any = type(obj)
        is_layer = id(obj) in graph.layer_ids
        is_env = is_layer or isinstance(obj, graph.envs)
        # A copy of an object with a destructor would close what the original still uses.
        stays = is_env or kinds.has_own_destructor(kind)
        if not objects.is_pure_python(kind):
            if is_env:
                raise Unsaveable(f"{graph.describe(obj)} keeps its state in compiled code")
            return kinds.with_attributes(obj)
        if not stays and not objects.has_doubtful_hooks(kind):
            return NotImplemented
        if not stays and kind.__reduce__ is not object.__reduce__ and kinds.is_singleton(obj):
            return NotImplemented
        attributes = attributes_of(obj)
        is_ezpickle = isinstance(obj, graph.ezpickles)
        if graph.may_hold_handles and not is_ezpickle and self._needs_own_pickle(obj, attributes):
            if not is_layer:
                return NotImplemented
            if not hasattr(kind, "__setstate__"):
                raise Unsaveable(f"{kind.__name__} has no __setstate__")
            return _CLAIM, (graph.paths.of(obj), None), obj.__getstate__(), None, None, _OfLoader("set own state")
        if not stays:
            return object.__new__, (kind,), attributes, None, None, objects.set_attributes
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
        except Exception as error:
            handlers.pass_on(error)
            return False
        return True


class _Survey(_Saver):
    """A first pass, which finds what cannot be seen from one object alone."""

    def __init__(self, graph: _Graph) -> None:
        super().__init__(graph)
        self.met: dict[int, Any] = {}
        self.arrays: list[np.ndarray] = []
        self.simulators: list[Any] = []
        self._dicts: dict[int, list[Any]] = {}  # each as often as it was met
        self._storages: set[int] = set()  # of the tensors that numpy cannot view

    def persistent_id(self, obj: Any) -> str | None:
        if type(obj) is dict:
            self._dicts.setdefault(id(obj), []).append(obj)
        if type(obj) in (bytearray, array.array):
            self.met[id(obj)] = obj
        return super().persistent_id(obj)

    def reducer_override(self, obj: Any) -> Any:
        self.met[id(obj)] = obj
        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented and not issubclass(type(obj), type):  # or pickle is about to meet its dict
            self.persistent_id(objects.dict_of(obj))
        return reduced

    def with_shared_dicts(self) -> set[int]:
        """The objects whose `vars` the env also holds."""
        ordinary = [obj for obj in self.met.values() if not issubclass(type(obj), type | types.FunctionType)]
        ordinary = [
            obj for obj in ordinary if type(obj) is types.SimpleNamespace or objects.is_pure_python(obj.__class__)
        ]
        return {id(obj) for obj in ordinary if len(self._dicts.get(id(objects.dict_of(obj)), ())) > 1}

    def reduce_array(self, values: Any) -> Reduced | None:
        if (viewed := memory.as_array(values)) is not None:
            self.arrays.append(viewed)
            return None if viewed.dtype.hasobject or attributes_of(values) else (tuple, ())
        if isinstance(values, np.void):
            raise TypeError("it is a record with Python objects")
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
            if isinstance(obj, graph.ezpickles) and not kinds.is_all_in_python(type(obj)):
                raise Unsaveable(f"{type(obj).__name__} pickles only its constructor's arguments")
        closures = [obj for obj in met if type(obj) is types.FunctionType and obj.__closure__]
        users = collections.Counter(id(cell) for function in closures for cell in function.__closure__ or ())
        for function in closures:
            assigned = kinds.assigned_in(function.__code__)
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
        self._with_shared_dicts = survey.with_shared_dicts()
        self._atari_envs = {id(obj.ale): obj for obj in survey.met.values() if isinstance(obj, graph.atari)}

    def reduce_array(self, values: Any) -> Reduced | None:
        viewed = memory.as_array(values)
        reduced = None if viewed is None else self._memory.reduce(viewed)
        if isinstance(values, np.ndarray | np.void):
            return reduced if reduced is None or viewed is values else (operator.getitem, (viewed, 0))
        grad = values.grad if values.is_leaf else None
        if reduced is None and grad is None:  # which torch's own pickle drops
            return None
        data, is_parameter = (
            values.detach() if reduced is None else viewed,
            isinstance(values, sys.modules["torch"].nn.Parameter),
        )
        arguments = data, is_parameter, values.requires_grad and values.is_leaf, grad
        return memory.tensor, arguments, attributes_of(values), None, None, objects.set_attributes

    def _reduce_object(self, obj: Any) -> Any:
        if id(obj) not in self._with_shared_dicts:
            return super()._reduce_object(obj)
        if super()._reduce_object(obj) is not NotImplemented or type(obj) is types.SimpleNamespace:
            raise Unsaveable(f"the env holds the vars() of {self.graph.describe(obj)}")
        return object.__new__, (type(obj),), vars(obj), None, None, objects.share_dict

    def copy_of(self, code: Any) -> bytes | None:
        return kinds.dumps_if_possible(code)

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


def make_of(env: Any) -> list[str]:
    return [type(layer).__name__ for layer in wrappers.layers(env)]


def save(env: Any) -> bytes:
    """Raises `Unsaveable` rather than save part of the state."""
    graph = _Graph(wrappers.layers(env))
    try:
        data = _save(graph)
        loading.prepare(env, data)
    except Unsaveable:
        raise
    except Exception as error:
        handlers.pass_on(error)
        raise Unsaveable(f"{type(graph.layers[-1]).__name__} could not be saved and loaded ({error!r})") from None
    return data


def _save(graph: _Graph) -> bytes:
    try:
        survey = _surveyed(graph)
    except Unsaveable:
        graph.may_hold_handles = True
        survey = _surveyed(graph)
    survey.check()
    writer = _Writer(survey)
    return pickle.dumps((_dumped(writer), writer.fixed, writer.drawn_on))


def _surveyed(graph: _Graph) -> _Survey:
    survey, figures = _Survey(graph), graph.scenery.figures
    _dumped(survey)
    return survey if graph.scenery.figures == figures else _surveyed(graph)


def _dumped(saver: _Saver) -> bytes:
    try:
        return saver.dumps(saver.graph.layers)
    except Unsaveable:
        raise
    except Exception as error:
        handlers.pass_on(error)
        raise Unsaveable(f"{saver.graph.describe(saver.last)} cannot be pickled ({error})") from None
