"""Runs a policy once on real tensors, and writes down each operation that torch carries out for it.

The policy's own code is thus never traced or interpreted, and whatever it does in Python costs nothing later.
That is right only as long as Python sees no value that changes from step to step, so such a read is refused.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mprunner import tree
from mprunner.acceleration import rewrites
from mprunner.acceleration.numbers import Followed
from mprunner.acceleration.refusal import Line, Obstacle, present_line
from mprunner.acceleration.samplers import Samplers
from mprunner.acceleration.tape import Noise, Operation, Tape, Value, mapped, tensors_in, written_by
from mprunner.spaces.casting import describe

aten = torch.ops.aten

_READS = "it reads a tensor's value in Python"
_READERS = (torch.Tensor.tolist, torch.Tensor.__array__, torch.Tensor.__dlpack__)
_MAKERS = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
_PASSING_ON = {"lt", "le", "gt", "ge", "add", "sub", "mul", "div", "truediv", "clamp", "clip", "clamp_min", "clamp_max"}
_PASSING_ON |= {"radd", "rsub", "rmul", "rdiv", "rtruediv", "iadd", "isub", "imul", "itruediv"}
"""The functions that hand a number to one operation as it is, whatever its value."""

_DTYPES = {torch.float32, torch.float64, torch.float16, torch.bool, torch.uint8}
_DTYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}


class Sealed:
    """Stands for what changes from step to step outside a tensor. The policy may pass it on, but not look at it."""

    def __init__(self, reason: str, tensor: torch.Tensor | None = None, line: Line = None) -> None:
        self.reason = reason
        self.sealed_tensor = tensor
        self.line = line

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Obstacle(self.reason, self.line)

    __getattr__ = __array__ = __bool__ = __eq__ = __ne__ = __hash__ = __iter__ = __len__ = __getitem__ = _refuse
    __str__ = __format__ = _refuse


def record(
    function: Callable[[list[torch.Tensor]], Any], inputs: list[torch.Tensor], seed: int, generators: Sequence[Any]
) -> Tape:
    """Return the tape of `function(inputs)`, with noise from `seed`. `generators` are those that the policy holds.

    Tensors that were there before are afterwards as they were. Raises `Obstacle`.
    """
    recorder = _Recorder(inputs, np.random.default_rng(seed), generators)
    try:
        with _plain_operations(), _Reads(recorder), recorder:
            answer = _with_tensors(function(inputs))
            nan_flag = recorder.nan_flag_for(answer)
        return recorder.finish(answer, nan_flag)
    finally:
        recorder.undo_writes()


@contextlib.contextmanager
def _plain_operations() -> Iterator[None]:
    """Switch off fused kernels, which ONNX lacks, and compiled code and the checks of distributions."""
    distribution = torch.distributions.Distribution
    with contextlib.ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.no_grad(), sdpa_kernel(SDPBackend.MATH)):
            stack.enter_context(context)
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        stack.callback(distribution.set_default_validate_args, distribution._validate_args)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        distribution.set_default_validate_args(False)
        yield


def _with_tensors(answer: Any) -> Any:
    """Return a policy's answer as tensors in plain containers."""

    def as_tensor(leaf: Any) -> Any:
        if isinstance(leaf, Sealed) and leaf.sealed_tensor is not None:
            return leaf.sealed_tensor
        if not isinstance(leaf, torch.Tensor | np.ndarray | np.generic | int | float):
            raise Obstacle(f"it returns something other than tensors: {describe(leaf)}", None)
        return torch.as_tensor(leaf)

    return tree.apply_with_lists(as_tensor, dict(answer.items()) if isinstance(answer, Mapping) else answer)


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return where a tensor lies. That identifies it, since `.data` and others make a new one without any operation."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


@functools.cache
def _written_arguments(function: Any) -> list[tuple[int, str]]:
    arguments = enumerate(function._schema.arguments)
    return [(at, one.name) for at, one in arguments if one.alias_info is not None and one.alias_info.is_write]


class _Recorder(TorchDispatchMode):
    """Writes each operation on a tape, and follows which values depend on the inputs or on noise."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports the compiler, which takes a second

    def __init__(self, inputs: list[torch.Tensor], rng: np.random.Generator, generators: Sequence[Any]) -> None:
        super().__init__()
        self.tape = Tape()
        self._rng = rng
        self._frame = sys._getframe(1)
        self._own_generators = {getattr(one, "_cdata", None) for one in (*generators, torch.default_generator)}
        self._samplers = Samplers(self._draw, self._is_softmax)
        self._values: dict[tuple[Any, ...], int] = {}  # the latest at each place
        self._origins: dict[int, int] = {}  # by storage: a bit for each value without an operation that it depends on
        self._varying = 0  # the bits of inputs and noise
        self._unwritten: dict[int, list[int]] = {}  # the held values, by storage
        self._has_read = False  # whether Python has seen a tensor's values, which a number may have gone into
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] = []
        for tensor in inputs:
            self.tape.arrays.append(tensor.numpy().copy() if tensor.dtype in _DTYPES else self._refuse_dtype(tensor))
            self.tape.inputs.append(self._add_origin(tensor, varies=True))

    def line(self) -> Line:
        """Return the line that the policy is at."""
        return present_line(self._frame)

    def _refuse_dtype(self, tensor: torch.Tensor) -> NoReturn:
        raise Obstacle(f"it computes in {tensor.dtype}, which ONNX Runtime does not on a CPU", self.line())

    def _add(self, tensor: torch.Tensor, origins: int) -> int:
        if tensor.layout != torch.strided or not tensor.is_cpu or tensor.is_nested or tensor.is_quantized:
            raise Obstacle("it uses a tensor that is not a dense one on the CPU", self.line())
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            number = self._values[_place(tensor)] = self.tape.add(tensor.detach())
        storage = self.tape.storages[number]
        self._origins[storage] = self._origins.get(storage, 0) | origins
        return number

    def _add_origin(self, tensor: torch.Tensor, varies: bool) -> int:
        bit = 1 << len(self.tape.tensors)
        self._varying |= bit * varies
        return self._add(tensor, bit)

    def _value(self, tensor: torch.Tensor, is_new: bool = False) -> Value:
        number = self._values.get(_place(tensor)) if tensor.layout == torch.strided else None
        if number is None:
            number = self._add_origin(tensor, varies=False)
            storage = self.tape.storages[number]
            if self._origins[storage] & self._varying:
                raise Obstacle("it makes a tensor from the memory of another", self.line())
            self.tape.held.append(number)
            self._unwritten.setdefault(storage, []).append(number)
            if not (is_new and tensor.untyped_storage().resizable()):  # that of `from_numpy` is not
                self.tape.lasting.add(storage)
        return Value(number)

    def _origins_of(self, numbers: Sequence[int]) -> int:
        return functools.reduce(int.__or__, (self._origins[self.tape.storages[at]] for at in numbers), 0)

    def varies(self, tensor: torch.Tensor) -> bool:
        """Tell whether a tensor depends on the inputs or on noise."""
        return bool(self._origins_of([self._value(tensor).number]) & self._varying)

    def note_read(self, tensors: Sequence[torch.Tensor], reason: str = _READS) -> None:
        """Note that Python is about to learn something of these tensors, and refuse that if they vary."""
        origins = self._origins_of([self._value(tensor).number for tensor in tensors])
        if origins & self._varying:
            raise Obstacle(reason, self.line())
        self._has_read |= bool(tensors)
        self.tape.read_in_python |= {at for at in self.tape.held if origins >> at & 1}

    def _draw(self, kind: str, shape: Sequence[int], dtype: Any) -> torch.Tensor:
        array = getattr(self._rng, kind)(tuple(shape), dtype)
        with torch._C._DisableTorchDispatch():
            tensor = torch.from_numpy(array.copy())
        self.tape.noise.append(Noise(self._add_origin(tensor, varies=True), kind, array))
        return tensor

    def _is_softmax(self, tensor: torch.Tensor) -> bool:
        tape = self.tape
        storage = tape.storages[self._value(tensor).number]
        maker = next((one for one in tape.operations if storage in (tape.storages[at] for at in one.results)), None)
        if maker is None or maker.function is not aten._softmax.default or storage in written_by(tape.operations):
            return False
        whole = tape.tensors[maker.results[0]]
        is_all_of_it = whole.is_contiguous() and tensor.is_contiguous() and whole.numel() == tensor.numel()
        return is_all_of_it and maker.args[1] in (-1, whole.ndim - 1) and whole.shape[-1:] == tensor.shape[-1:]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default:
            self._value(args[0], is_new=True)
            return args[0]
        if func is aten._is_all_true.default:  # one of torch's own checks
            return func(*args)
        rewrite = rewrites.REWRITES.get(func) or self._sampler(func, args, kwargs)
        if rewrite is not None:
            with self:
                result = rewrite(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return self._record(func, args, kwargs)

    def _sampler(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return None
        for generator in (one for one in (*args, *kwargs.values()) if isinstance(one, torch.Generator)):
            if generator._cdata not in self._own_generators:  # type: ignore[attr-defined]
                raise Obstacle("it draws random numbers from a generator that it does not hold", self.line())
        replacement = self._samplers.replacement(func)
        if replacement is None:
            raise Obstacle(f"it draws random numbers by {func.overloadpacket.__name__}", self.line())
        return lambda *args, **kwargs: replacement(*(a for a in args if not isinstance(a, torch.Generator)), **kwargs)

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tape, tensors = self.tape, tensors_in((args, kwargs))
        reads = tuple(self._value(tensor).number for tensor in tensors)
        given, named = mapped((args, kwargs), torch.Tensor, self._value)
        if torch.Tag.dynamic_output_shape in func.tags and func is not aten.index.Tensor:
            self.note_read(tensors, "the shape of one of its tensors depends on the values in another")
        function, writes = func, list[int]()
        if torch.Tag.inplace_view in func.tags:
            function = self._as_view(func)
        else:
            for at, name in _written_arguments(func):
                writes += map(self._before_write, tensors_in(args[at] if at < len(args) else kwargs.get(name)))
        result = func(*args, **kwargs)
        made, origins = tensors_in(result), self._origins_of(reads)
        if not made and result is not None:
            self.note_read(tensors)
        for storage in writes:
            self._origins[storage] |= origins
        for tensor in made:
            if origins & self._varying and tensor.dtype not in _DTYPES:
                self._refuse_dtype(tensor)
        results = tuple(self._add(tensor, origins) for tensor in made)
        tape.operations.append(Operation(function, given, named, reads, results, tuple(writes), self.line()))
        return result

    def _as_view(self, func: Any) -> Any:
        """Return the operation that makes a new view, for one such as `unsqueeze_` that changes a tensor's layout."""
        name, _, overload = func.__name__.partition(".")
        if name in ("resize_", "resize_as_", "set_"):
            raise Obstacle(f"it gives a tensor other memory by {name}", self.line())
        return getattr(getattr(aten, name.removesuffix("_")), "int" if name == "transpose_" else overload)

    def _before_write(self, tensor: torch.Tensor) -> int:
        storage = self.tape.storages[self._value(tensor).number]
        self._saved += [
            (self.tape.tensors[at], self.tape.tensors[at].clone()) for at in self._unwritten.pop(storage, ())
        ]
        return storage

    def call_with_numbers(self, func: Any, args: Any, kwargs: Any, numbers: list[Followed], name: str) -> Any:
        """Call a function with the values of the `numbers` among its arguments, and note where each has gone."""
        tape, first = self.tape, len(self.tape.operations)
        others = [one for one in (*args, *kwargs.values()) if type(one) in (int, float)]
        args, kwargs = mapped((args, kwargs), Followed, lambda number: number.formula())
        result = func(*args, **kwargs)
        values = others + [number.formula() for number in numbers]
        for number in numbers:
            value = number.formula()
            plain = ((op, at, one) for op in tape.operations[first:] for at, one in enumerate(op.args))
            uses = [(op, at) for op, at, one in plain if type(one) in (int, float) and one == value]
            if name.strip("_") in _PASSING_ON and len(uses) == values.count(value) == 1:
                tape.formulas.setdefault(uses[0][0].results, {})[uses[0][1]] = number
            else:
                number.fixed()
        return result

    def undo_writes(self) -> None:
        """Give the tensors that were there before the call their values back."""
        for tensor, before in reversed(self._saved):
            tensor.copy_(before)

    def nan_flag_for(self, answer: Any) -> torch.Tensor | None:
        """Return a number that is NaN where torch's distributions might have raised, since a graph cannot raise."""
        actions = answer.get("action") if isinstance(answer, dict) else answer
        floats = [tensor for tensor in tensors_in(actions) if tensor.is_floating_point()] if self.tape.noise else []
        sums = [tensor.sum().float() for tensor in (*self._samplers.alarms, *floats)]
        return functools.reduce(torch.add, sums) if sums else None

    def finish(self, answer: Any, nan_flag: torch.Tensor | None) -> Tape:
        """Note the outputs, and return the tape."""

        def as_output(tensor: torch.Tensor) -> np.ndarray:
            self.tape.outputs.append(self._value(tensor).number)
            return tensor.detach().numpy().copy() if tensor.dtype in _DTYPES else self._refuse_dtype(tensor)

        if self._has_read:
            for numbers in self.tape.formulas.values():
                for number in numbers.values():
                    number.fixed()
        self.tape.answer = tree.apply_with_lists(as_output, answer)
        self.tape.nan_flag = None if nan_flag is None else self._value(nan_flag).number
        return self.tape


class _Reads(TorchFunctionMode):
    """Sees the ways to a tensor's values that are no operations. Any such mode turns torch's fused transformers off."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        numbers: list[Followed] = []
        mapped((args, kwargs), Followed, numbers.append)
        if numbers:
            return recorder.call_with_numbers(
                functools.partial(self._call, func), args, kwargs, numbers, getattr(func, "__name__", "")
            )
        return self._call(func, *args, **kwargs)

    def _call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if func is torch.Tensor.numpy and recorder.varies(args[0]):
            return Sealed(_READS, args[0], recorder.line())
        if func is torch.Tensor.numpy or func in _READERS:
            recorder.note_read(args[:1])
        elif func in _MAKERS:
            recorder.note_read(tensors_in([one for one in args if isinstance(one, list | tuple)]))
        elif func is torch.Tensor.__deepcopy__:
            return args[0].clone()
        elif func is torch.nn.functional.one_hot and (hot := rewrites.one_hot(*args, **kwargs)) is not NotImplemented:
            return hot
        return func(*args, **kwargs)
