"""`Caller`: what a policy is handed, and how its answer is read."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from mprunner import devices, handlers, tree
from mprunner.envs.inputs import INPUTS, Source, nested, require_fixed
from mprunner.errors import SpaceMismatch
from mprunner.policy import jax_arrays
from mprunner.policy.binding import Binding, Setting, named_outputs
from mprunner.policy.calling import Policy
from mprunner.shm import Columns
from mprunner.spaces.casting import as_array, describe, is_tensor
from mprunner.spaces.codec import Codec

NO_INPUTS: Columns = {}  # never changed
_NAME_THE_PARTS = '. Name the parts of a tuple: Policy(policy, outputs=("action", ...))'


@dataclass(slots=True)
class Decision:
    """A policy's answer. Its arrays may be the policy's own, so copy them before the next call."""

    action: list[np.ndarray]
    extras: Columns
    state: Any = None


Decide: TypeAlias = Callable[[list[np.ndarray]], Decision]
"""Decides on the columns of a batch of observations."""


class Caller:
    """Calls one policy on columns of observations, without gradients."""

    def __init__(self, policy: Policy, observations: Codec, actions: Codec, setting: Setting) -> None:
        self.binding = binding = Binding(policy, setting)
        self._kind = binding.kind
        self.function = binding.function
        self.outputs = binding.outputs
        self._observations, self._actions = observations, actions
        self.initial_state, self.takes_tensors = binding.initial_state, binding.takes_tensors
        self._keywords = binding.keywords
        self._to_state = binding.to_state
        self._to_input = binding.to_input
        self._only_reads = binding.accelerator is not None
        self._fetches: bool | None = None  # whether its outputs lie on a device, as the first one shows
        self.sources: tuple[Source, ...] = tuple({source.name: source for source in self._keywords.values()}.values())
        if Source("prev_action") in self.sources:
            require_fixed(actions)
        self.to_batch = self._batch_maker(binding)
        self.shortcuts: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # what loops derive from it
        # A Dict action space may itself have the key "action".
        self._action_keys = actions.template.keys() if isinstance(actions.template, dict) else None

    def _batch_maker(self, binding: Binding) -> Callable[[np.ndarray], Any]:
        """For observations that are one bare array. A policy that could write to it gets a copy."""
        plain, to_obs = self._observations.plain, binding.to_obs
        if self._only_reads or plain is None:
            return np.asarray
        if not self.takes_tensors:
            return np.ndarray.copy
        if not binding.is_on_cpu:
            return to_obs
        probe, from_numpy = np.empty(0, plain.dtype), sys.modules["torch"].from_numpy
        if to_obs(probe).dtype == from_numpy(probe).dtype:
            return lambda obs: from_numpy(obs.copy())
        return lambda obs: to_obs(obs.copy())

    def begin(self) -> None:
        """Call this before the first step of each call."""
        if self.binding.exploring is not None:
            self.binding.exploring.begin()

    def new_state(self, count: int) -> Any:
        """A recurrent policy's initial state."""
        assert self.initial_state is not None
        return self.without_gradients(self.initial_state, count)

    def state_converter(self, like: Any) -> Callable[[np.ndarray], Any]:
        """What makes an array into a leaf of the state, of which `like` is an initial one."""
        if jax_arrays.is_array(like) and not self.takes_tensors:
            return functools.partial(sys.modules["jax"].numpy.array, dtype=like.dtype)
        if "bfloat16" not in str(getattr(like, "dtype", "")) or is_tensor(like) != self.takes_tensors:
            return self._to_state
        if is_tensor(like):
            return functools.partial(_as_bfloat16, self._to_state)
        return functools.partial(np.asarray, dtype=like.dtype)

    def __call__(
        self, obs: list[np.ndarray], count: int, inputs: Columns = NO_INPUTS, state: tuple[Any, ...] = ()
    ) -> Decision:
        """The decision for a batch of `count` observations. The policy cannot change those or `inputs`."""
        if self._observations.plain is not None:
            batch = self.to_batch(obs[0])
        elif self._only_reads and self._observations.fixed:
            batch = self._observations.join(obs)
        else:
            batch = self._observations.batch(obs)
            batch = tree.apply(self.binding.to_obs, batch) if self.takes_tensors else batch
        keywords = self._read_inputs(inputs) if self._keywords else {}
        return self.read(self.without_gradients(self.function, batch, *state, **keywords), count)

    def _read_inputs(self, inputs: Columns) -> dict[str, Any]:
        given = nested(inputs, (INPUTS,), self._actions)
        return {keyword: tree.apply(self._input, given.get(source.name)) for keyword, source in self._keywords.items()}

    def _input(self, column: np.ndarray) -> Any:
        return tuple(column) if column.dtype == object else self._to_input(column.copy())

    def for_batches_of(self, count: int) -> Decide:
        """The same as calling this without inputs. Bare arrays in and out take a short cut, worth 5% on CartPole."""
        actions, torch = self._actions.plain, sys.modules.get("torch")
        if self._observations.plain is None or actions is None or torch is None:
            return functools.partial(self, count=count)
        function = self.function
        to_batch, read, dtype, shape = self.to_batch, self.read, actions.dtype, (count, *actions.shape)
        has_gradients, set_gradients = torch.is_grad_enabled, torch._C._set_grad_enabled
        tensor = torch.Tensor if self.outputs is None else None

        def decide(obs: list[np.ndarray]) -> Decision:
            before = has_gradients()
            try:
                set_gradients(False)
                output = function(to_batch(obs[0]))
            finally:
                set_gradients(before)
            if type(output) is tensor:
                output = as_array(output)
                if output.dtype is dtype and output.shape == shape:
                    return Decision([output], {})
            return read(output, count)

        return decide

    @staticmethod
    def without_gradients(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Only around the policy, since an env may train something. `no_grad()` costs more per call."""
        torch = sys.modules.get("torch")
        if torch is None or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        try:  # first, or a Ctrl-C could leave the caller without gradients
            torch._C._set_grad_enabled(False)
            return function(*args, **kwargs)
        finally:
            torch._C._set_grad_enabled(True)

    def read(self, output: Any, count: int) -> Decision:
        """Check what the policy returned for a batch of `count`."""
        if self.outputs is not None:
            output = named_outputs(output, self.outputs)
        if type(output) is not dict and isinstance(output, Mapping):  # such as a TensorDict
            output = dict(output.items())
        if self._fetches is not False:
            output = self._fetched(output)
        if isinstance(output, dict) and "action" in output and output.keys() != self._action_keys:
            extras: Columns = {}
            for key, value in output.items():
                if key != "action" and (key != "state" or self.initial_state is None):
                    _add_extra(extras, ("extras", key), value, count)
            return Decision(self._fit(output["action"], count), extras, output.get("state"))
        return Decision(self._fit(output, count), {})

    def _fetched(self, output: Any) -> Any:
        """All but a recurrent state comes from the device in one copy, since each copy waits for the device."""
        has_state = self.initial_state is not None and isinstance(output, dict) and "state" in output
        wanted = output | {"state": None} if has_state else output
        self._fetches = self._fetches or devices.holds_any(wanted)
        if not self._fetches:
            return output
        fetched = devices.fetched(wanted)
        return fetched | {"state": output["state"]} if has_state else fetched

    def _fit(self, action: Any, count: int) -> list[np.ndarray]:
        plain = self._actions.plain
        if plain is not None and type(action) is not tuple:
            try:
                array = action if type(action) is np.ndarray else action.numpy()
                if array.dtype is plain.dtype and array.shape == (count, *plain.shape):
                    return [array]
                if array.dtype is plain.dtype and array.shape == (count, 1, *plain.shape) and self._kind == "act":
                    return [array[:, 0]]
            except (AttributeError, RuntimeError, TypeError) as error:
                handlers.pass_on(error)  # not a plain CPU tensor
        try:
            parts = zip(self._actions.leaves, self._actions.split(action), strict=True)
            return [leaf.fit(self._squeezed(part, (count, 1, *leaf.shape)), count) for leaf, part in parts]
        except SpaceMismatch as error:
            hint = _NAME_THE_PARTS if isinstance(action, tuple) else ""
            raise SpaceMismatch(f"the policy's {error}, for a batch of {count}{hint}") from None

    def _squeezed(self, part: Any, padded: tuple[int, ...]) -> Any:
        if self._kind == "act" and hasattr(part, "shape") and part.shape == padded:
            return as_array(part)[:, 0]
        return part


def _as_bfloat16(to_tensor: Callable[[np.ndarray], Any], array: np.ndarray) -> Any:
    return to_tensor(array).bfloat16()


def _add_extra(extras: Columns, key: tuple[Any, ...], value: Any, count: int) -> None:
    if type(value) is not np.ndarray and not is_tensor(value) and isinstance(value, Mapping):  # the last test is slow
        for name, inner in value.items():
            _add_extra(extras, (*key, name), inner, count)
    elif value is not None:
        try:
            array = as_array(value)
        except (ValueError, TypeError, RuntimeError) as error:
            handlers.pass_on(error)
            array = np.empty(0)
        if array.shape[:1] != (count,) or array.dtype.kind not in "biufc":
            raise SpaceMismatch(
                f"the policy's output {key[-1]!r}: expected numbers [{count}, ...], found {describe(value)}"
            )
        extras[key] = array
