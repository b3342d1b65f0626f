"""Turns a `Graph` into an ONNX model, by `torch.export`. Importing the exporter alone takes seconds."""

from __future__ import annotations

import contextlib
import logging
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import torch

from mprunner.acceleration import sessions
from mprunner.acceleration.graph import Graph
from mprunner.acceleration.refusal import refusal
from mprunner.acceleration.substitutes import SUBSTITUTES
from mprunner.acceleration.tape import Operation, replay


class _Replaying(torch.nn.Module):
    """The module that the exporter sees. It replays a graph's operations."""

    def __init__(self, graph: Graph, steps: Sequence[Operation], outputs: Sequence[int]) -> None:
        super().__init__()
        self.run = lambda given: replay(steps, given, graph.tape.storages, _substituted)
        self.inputs, self.outputs = graph.inputs, outputs

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values = self.run(dict(zip(self.inputs, inputs, strict=True)))
        return tuple(values[at].clone() for at in self.outputs)


def _substituted(function: Any, args: Any, kwargs: Any) -> Any:
    return SUBSTITUTES.get(function, function)(*args, **kwargs)


def export(graph: Graph) -> bytes:
    """Return a model that the runtime can load. It holds no weights: the baked ones are external initialisers."""
    with _leaving_no_trace():
        try:
            model = _model(graph, graph.steps, graph.outputs)
        except Exception as error:
            culprit = _first_failing(graph)
            name = culprit.function.overloadpacket.__name__
            dtypes = " and ".join(sorted({str(graph.tape.tensors[at].dtype) for at in culprit.reads}))
            raise refusal(f"ONNX Runtime has nothing for its {name} of {dtypes}", culprit.line) from error
    baked = {sessions.input_name(number) for number, at in enumerate(graph.inputs) if at in graph.baked}
    for given in [one for one in model.graph.input if one.name in baked]:
        model.graph.input.remove(given)
        kind = given.type.tensor_type
        tensor = model.graph.initializer.add(name=given.name, data_type=kind.elem_type)
        tensor.dims.extend(axis.dim_value for axis in kind.shape.dim)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=given.name)
    return bytes(model.SerializeToString())


def _model(graph: Graph, steps: Sequence[Operation], outputs: Sequence[int]) -> Any:
    example = tuple(
        torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in map(graph.tape.tensors.__getitem__, graph.inputs)
    )
    exported = torch.export.export(_Replaying(graph, steps, outputs).eval(), example, strict=False)
    program = torch.onnx.export(
        exported,
        input_names=[sessions.input_name(at) for at in range(len(example))],
        output_names=[f"y{at}" for at in range(len(outputs))],
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.value_info):
        part.ClearField("metadata_props")  # stack traces, with the paths of this machine
    sessions.session_of(model.SerializeToString(), {})
    return model


def _first_failing(graph: Graph) -> Operation:
    """Find the first operation that cannot be exported, by bisection."""
    works, fails = 0, len(graph.steps)  # numbers of steps
    while fails - works > 1:
        steps = graph.steps[: (works + fails) // 2]
        read = {at for operation in steps for at in operation.reads}
        made = [at for operation in steps for at in operation.results]
        try:
            _model(graph, steps, [at for at in made if at not in read and graph.tape.tensors[at].numel()])
            works = len(steps)
        except Exception:
            fails = len(steps)
    return graph.steps[fails - 1]


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Silence the exporter and keep the random streams, since data must not depend on whether there was an export."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        for context in (warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad()):
            stack.enter_context(context)
        yield
