"""`Program`: a graph in ONNX Runtime, bound to fixed arrays and to the weights of one copy of a policy."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from mprunner import notices, tree
from mprunner.acceleration import cache, sessions
from mprunner.acceleration.graph import Graph
from mprunner.acceleration.tape import Tape, replay, written_by

_READ_IN_PLACE_BYTES = 1 << 19  # a smaller input is copied in less time than it takes to bind it anew
_MOST_MODELS = 32
_MANY_STEPS_IN_TORCH = 100

REFUSED_VALUES = (RuntimeError, IndexError, ValueError)
"""What `Runnable.run` raises for inputs that torch refuses."""

_models: collections.OrderedDict[str, tuple[bytes, Any]] = collections.OrderedDict()
"""By a graph's key, with a session if that holds no weights."""


class Runnable(Protocol):
    """A graph that is ready to run on arrays of fixed shapes."""

    noise: list[np.ndarray]  # to be filled before each run
    answer: Any  # nested arrays, which each run overwrites

    def refresh(self, version: int) -> None:
        """Take up the policy's changing numbers, and its weights unless it has those of this version."""

    def run(self, inputs: Sequence[np.ndarray]) -> None:
        """Overwrite `answer` with the graph's outputs for `inputs`, which stay unchanged."""


def leaves_of(answer: Any) -> list[np.ndarray]:
    found: list[np.ndarray] = []
    tree.apply_with_lists(found.append, answer)
    return found


def _model_and_session(graph: Graph) -> tuple[bytes, Any]:
    found = _models.pop(graph.key, None)
    if found is None:
        model = cache.model_of(graph)
        found = model, None if graph.baked else sessions.session_of(model, {})
    _models[graph.key] = found
    if len(_models) > _MOST_MODELS:
        _models.popitem(last=False)
    return found


class Program:
    """A `Runnable` that is one session of the runtime.

    The model's last outputs are checks. On a step where one fails, or the runtime raises, torch runs the same steps
    on the same noise. It gives its own numbers, or its own error.
    """

    def __init__(self, graph: Graph, version: int) -> None:
        tape = graph.tape
        self.graph, self._version, self._steps_in_torch = graph, version, 0
        self._model, self._session = _model_and_session(graph)
        self.noise = [one.array.copy() for one in tape.noise]
        self.answer = tree.apply_with_lists(np.zeros_like, tape.answer)
        self._arrays = {at: array.copy() for at, array in zip(tape.inputs, tape.arrays, strict=True)}
        self._arrays |= {one.value: array for one, array in zip(tape.noise, self.noise, strict=True)}
        self._arrays |= {at: tape.tensors[at].numpy() for at in graph.updates}
        self._updates = [(self._arrays[at], self._arrays[at].copy()) for at in graph.updates]
        self._outputs = leaves_of(self.answer) + [new for _, new in self._updates]
        self._copied = self._add_fixed(tape)
        self._names = {at: sessions.input_name(number) for number, at in enumerate(graph.inputs)}
        self._numbers = [(self._arrays[at], number.formula) for at, number in graph.numbers.items()]
        self._sets_up_numbers = any(operation.results in tape.formulas for operation in graph.setup)
        self._bind()

    def _add_fixed(self, tape: Tape) -> list[int]:
        """Add the weights, to be read in place. Return the inputs that must be worked out or copied for new ones."""
        in_place = {tape.storages[at] for at in tape.held} - written_by(self.graph.setup)
        changing, copied = self._changing_storages(tape), []
        for at, tensor in self.graph.fixed_values().items():
            self._arrays[at] = tensor.numpy()
            if not (tape.storages[at] in in_place and self._arrays[at].flags.c_contiguous):
                self._arrays[at] = self._arrays[at].copy()
                copied += [at] * (tape.storages[at] in changing)
        return copied

    def _changing_storages(self, tape: Tape) -> set[int]:
        """Return the storages that follow from the policy's weights or numbers, and so are no constants."""
        changing = set(tape.lasting)
        for operation in self.graph.setup:
            if operation.results in tape.formulas or changing.intersection(tape.storages[at] for at in operation.reads):
                changing.update(operation.writes, (tape.storages[at] for at in operation.results))
        return changing

    def _bind(self) -> None:
        graph, arrays = self.graph, {name: self._arrays[at] for at, name in self._names.items()}
        if graph.baked:
            self._session = None
            self._binding: Any = None
            self._run: Any = None  # first, since they hold a copy of the weights
            self._session = sessions.session_of(self._model, {self._names[at]: self._arrays[at] for at in graph.baked})
        self._binding = self._session.io_binding()
        self._run = sessions.runner_of(self._session, self._binding)
        wanted = {node.name for node in self._session.get_inputs()}
        for name in wanted:
            sessions.bind(self._binding.bind_input, name, arrays[name])
        nodes, count = self._session.get_outputs(), len(self._outputs)
        sizes = [math.prod(node.shape) for node in nodes[count:]]
        self._passed = bytearray(1 + sum(sizes))  # the first is for the checks of the weights
        checks = np.split(np.frombuffer(self._passed, bool), np.cumsum([1, *sizes]))[1:-1]
        for node, array in zip(nodes, [*self._outputs, *checks], strict=True):
            sessions.bind(self._binding.bind_output, node.name, array.reshape(node.shape))
        self._check_weights()
        used = [(number, at) for number, at in enumerate(graph.tape.inputs) if at in self._names]
        self._small = [(n, self._arrays[at]) for n, at in used if self._arrays[at].nbytes < _READ_IN_PLACE_BYTES]
        self._large = [(n, at) for n, at in used if self._arrays[at].nbytes >= _READ_IN_PLACE_BYTES]

    def _check_weights(self) -> None:
        self._passed[0] = all(self._arrays[at] for at in self.graph.checks_of_weights)

    def refresh(self, version: int) -> None:
        for array, formula in self._numbers:
            array[...] = formula()
        if version == self._version and not self._sets_up_numbers:
            return
        if self._copied:
            values = self.graph.fixed_values()
            for at in self._copied:
                self._arrays[at][...] = values[at].numpy()
            self._check_weights()
        if self.graph.baked:
            self._bind()
        self._version = version

    def run(self, inputs: Sequence[np.ndarray]) -> None:
        for number, array in self._small:
            array[...] = inputs[number]
        for number, at in self._large:
            sessions.bind(self._binding.bind_input, self._names[at], self._large_input(at, inputs[number], True))
        try:
            self._run()
            if 0 not in self._passed:
                return
        except RuntimeError:  # as for an index out of range
            pass
        self._run_in_torch(inputs)

    def _run_in_torch(self, inputs: Sequence[np.ndarray]) -> None:
        graph = self.graph
        self._steps_in_torch += 1
        if self._steps_in_torch == _MANY_STEPS_IN_TORCH:
            notices.warn_once(
                "accelerate: many steps have run in torch, which is slow, since only torch can tell its own answer for "
                "a NaN, an infinity, or a tie in topk or argsort. For ties, use sort(stable=True)"
            )
        arrays = self._arrays | {at: self._large_input(at, inputs[number]) for number, at in self._large}
        with torch.inference_mode(False), torch.no_grad():
            given = {at: torch.empty_like(graph.tape.tensors[at]) for at in graph.inputs}
            for at, tensor in given.items():
                tensor.numpy()[...] = arrays[at]
            values = replay(graph.steps, given, graph.tape.storages)
        for at in graph.tape.checks:
            if not (values[at] if at in values else arrays[at]):
                line = next(operation.line for operation in graph.tape.operations if at in operation.results)
                where = "" if line is None else ", at {}:{}".format(*line)
                raise ValueError(f"the policy has made a value that torch refuses, such as a NaN probability{where}")
        for at, output in zip(graph.outputs, self._outputs, strict=True):
            output[...] = values[at].numpy()

    def update(self) -> None:
        """Write to the tensors that the policy changes in place, as the last run would have."""
        for array, new in self._updates:
            array[...] = new

    def _large_input(self, at: int, given: np.ndarray, may_copy: bool = False) -> np.ndarray:
        """Return the array in which the runtime reads a large input: the given one if it can, and else a copy."""
        own = self._arrays[at]
        is_readable = given.dtype == own.dtype and given.flags.c_contiguous and given.flags.aligned
        if is_readable and not any(np.may_share_memory(given, output) for output in self._outputs):  # as a state does
            return given
        if may_copy:
            own[...] = given
        return own


class Padded:
    """A `Runnable` for the first rows of a program's batch. That is right only if no row depends on another."""

    def __init__(self, whole: Program, tape: Tape) -> None:
        """`tape` is of a call with these rows alone."""
        self._whole = whole
        self.inputs = [array.copy() for array in whole.graph.tape.arrays]  # the other rows keep valid values
        self.noise = [one.array.copy() for one in tape.noise]
        self.answer = tree.apply_with_lists(_corner, whole.answer, tape.answer)
        self._inputs = [_corner(*pair) for pair in zip(self.inputs, tape.arrays, strict=True)]
        self._noise = [(_corner(own, part), part) for own, part in zip(whole.noise, self.noise, strict=True)]

    def refresh(self, version: int) -> None:
        self._whole.refresh(version)

    def run(self, inputs: Sequence[np.ndarray]) -> None:
        for corner, given in (*zip(self._inputs, inputs, strict=True), *self._noise):
            corner[...] = given
        self._whole.run(self.inputs)


def _corner(array: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Return the view of `array` that has the shape of `like`. Raises `ValueError` if that does not fit in."""
    index: Any = (*map(slice, like.shape), ...)
    corner: np.ndarray | None = array[index] if array.ndim == like.ndim else None
    if corner is None or corner.shape != like.shape or corner.dtype != like.dtype:
        raise ValueError
    return corner
