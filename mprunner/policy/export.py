"""Exports a policy to ONNX with its weights and noise as inputs, and runs it on fixed buffers."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch.jit._trace import TracerWarning

from mprunner import tree
from mprunner.policy import generators
from mprunner.policy.caller import named_outputs
from mprunner.policy.calling import Policy, convention
from mprunner.policy.noise import HandedNoise
from mprunner.policy.skeleton import Dumped

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or the runtime reports to its maker

import onnxruntime

_MOST_GRAPHS = 8
_graphs: dict[Any, _Graph] = {}


@dataclass(frozen=True)
class _Graph:
    session: Any
    noise: list[tuple[str, tuple[int, ...]]]
    outputs: Any  # the policy's answer, with an array like each of the graph's outputs


class _Exportable(torch.nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.owner = policy, convention(policy).owner

    def answer(self, obs: torch.Tensor, draw: Any) -> Any:
        _, function, _, outputs = convention(self.policy)
        with HandedNoise(draw), torch.no_grad():
            answer = function(obs, **self.policy.kwargs)
        return answer if outputs is None else named_outputs(answer, outputs)

    def forward(self, obs: torch.Tensor, *noise: torch.Tensor) -> Any:
        remaining = iter(noise)
        return tuple(tree.leaves(self.answer(obs, lambda *_: next(remaining))))


class Program:
    """A graph, bound to the memory of one copy of the policy."""

    def __init__(self, policy: Policy, obs: Any) -> None:
        if not isinstance(obs, np.ndarray):
            raise _refusal("its observations are not a single array")
        module, dumped = _Exportable(policy), Dumped(policy)
        weights = module.state_dict()
        floats = (tensor.numpy().dtype for tensor in weights.values() if tensor.is_floating_point())
        self.shape, self._obs = obs.shape, obs.astype(next(floats, np.float32) if obs.dtype.kind == "f" else obs.dtype)
        key = (dumped.skeleton, obs.shape, obs.dtype)
        if key not in _graphs:
            _remember(key, _export(module, torch.from_numpy(self._obs.copy()), dumped))
        graph = _graphs[key]
        self._noise = [(kind, np.zeros(shape, np.float32)) for kind, shape in graph.noise]
        self._answer = tree.apply(np.zeros_like, graph.outputs)
        inputs = {name: tensor.numpy() for name, tensor in weights.items()} | {"obs": self._obs}
        self._bind(graph.session, inputs | {f"noise{at}": array for at, (_, array) in enumerate(self._noise)})
        self._verify(module, obs)

    def _bind(self, session: Any, inputs: dict[str, np.ndarray]) -> None:
        self._session, self._binding, self._inputs = session, session.io_binding(), inputs
        for name in (node.name for node in session.get_inputs()):
            if not inputs[name].flags.c_contiguous:
                raise _refusal(f"{name} is not contiguous")
            self._binding.bind_input(name, "cpu", 0, inputs[name].dtype, inputs[name].shape, inputs[name].ctypes.data)
        for node, array in zip(session.get_outputs(), tree.leaves(self._answer), strict=True):
            self._binding.bind_output(node.name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def _verify(self, module: _Exportable, obs: np.ndarray) -> None:
        found = tree.leaves(self.run(obs, np.random.default_rng(0)))
        expected = module(torch.from_numpy(self._obs.copy()), *(torch.from_numpy(array) for _, array in self._noise))
        for one, other in zip(found, expected, strict=True):
            # Rounding may tip an argmax between two near-equal scores, so one row may differ.
            wrong = ~np.isclose(one, other.numpy(), rtol=1e-3, atol=1e-4, equal_nan=True)
            if wrong.reshape(len(obs), -1).any(1).sum() > (len(obs) > 1):
                raise _refusal("the exported graph gives other results than the module")

    def run(self, obs: np.ndarray, rng: np.random.Generator) -> Any:
        """The answer, in arrays that the next run overwrites."""
        self._obs[...] = obs
        for kind, array in self._noise:
            getattr(rng, kind)(None, np.float32, array)
        self._session.run_with_iobinding(self._binding)
        return self._answer


def _remember(key: Any, graph: _Graph) -> None:
    if len(_graphs) >= _MOST_GRAPHS:
        del _graphs[next(iter(_graphs))]
        message = "accelerate: the policy is exported again whenever a plain attribute changes; make that a buffer"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    _graphs[key] = graph


def _export(module: _Exportable, obs: torch.Tensor, dumped: Dumped) -> _Graph:
    noise: list[tuple[str, tuple[int, ...]]] = []

    def draw(kind: str, shape: Any) -> torch.Tensor:
        noise.append((kind, tuple(map(int, shape))))
        return torch.full(noise[-1][1], 0.5)

    weights = {tensor.data_ptr() for tensor in module.state_dict().values()}
    if any(
        not isinstance(array, torch.Tensor) or array.data_ptr() not in weights
        for array in dumped.arrays
        if not _is_bound(array, module)
    ):
        raise _refusal("it holds an array or tensor that is neither a parameter nor a buffer, and would go stale")
    before = _state(module.policy)
    answer = module.answer(obs.clone(), draw)
    if _state(module.policy) != before:
        raise _refusal("it changes itself or draws random numbers in a way that cannot be exported")
    if not all(isinstance(leaf, torch.Tensor) for leaf in tree.leaves(answer)):
        raise _refusal("it returns something other than tensors")
    file, names = io.BytesIO(), ["obs", *(f"noise{at}" for at in range(len(noise)))]
    with _tracing():
        example = (obs, *(torch.full(shape, 0.5) for _, shape in noise))
        torch.onnx.export(
            module, example, file, input_names=names, export_params=False, do_constant_folding=False, dynamo=False,  # type: ignore[arg-type]
            training=torch.onnx.TrainingMode.PRESERVE,
        )  # fmt: skip
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    return _Graph(session, noise, tree.apply(lambda leaf: np.zeros(leaf.shape, leaf.numpy().dtype), answer))


def _is_bound(array: Any, module: _Exportable) -> bool:
    """Whether `array` is a bound of a space that the module keeps, which does not change."""
    spaces = [value for part in module.modules() for value in vars(part).values() if isinstance(value, Space)]
    return any(array is value for space in spaces for value in vars(space).values())


def _state(policy: Policy) -> tuple[Any, ...]:
    """Everything that acting could change: the policy, and every stream of random numbers."""
    dumped = Dumped(policy)
    data = np.empty(dumped.nbytes, np.uint8)
    dumped.write(data)
    states = [generators.get_state(generator) for generator in (*dumped.generators, torch.default_generator)]
    streams = [state.numpy() if isinstance(state, torch.Tensor) else state for state in states]
    return dumped.skeleton, data.tobytes(), pickle.dumps((streams, np.random.get_state(), random.getstate()))


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """A trace would freeze one outcome of any branch on a tensor, so that is an error."""
    distribution = torch.distributions.Distribution
    validated, distribution._validate_args = distribution._validate_args, False
    try:
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            yield
    except Exception as error:
        raise _refusal(f"the exporter says: {str(error).partition(chr(10))[0]}") from error
    finally:
        distribution._validate_args = validated
    for warning in seen:
        if warning.category is TracerWarning and str(warning.message).startswith("Converting a tensor"):
            raise _refusal(f"it reads a tensor's value in Python, at {warning.filename}:{warning.lineno}")


def _refusal(reason: str) -> TypeError:
    return TypeError(f"accelerate: this policy cannot be accelerated, since {reason}. Pass it as it is")
