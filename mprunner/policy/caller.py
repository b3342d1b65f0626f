"""`Caller`: what a policy is handed, and how its answer is read."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from mprunner import handlers, tree
from mprunner.envs.inputs import INPUTS, Source, nested, require_fixed
from mprunner.errors import SpaceMismatch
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
        self.function = binding.function
        self.outputs = binding.outputs
        self._observations, self._actions = observations, actions
        self.initial_state, self.takes_tensors = binding.initial_state, binding.call.converters.gives_tensors
        self._keywords = binding.keywords
        self.sources: tuple[Source, ...] = tuple({source.name: source for source in self._keywords.values()}.values())
        if Source("prev_action") in self.sources:
            require_fixed(actions)
        self._to_obs = [binding.obs_converter(leaf.dtype) for leaf in observations.leaves]
        self._input_converter = functools.cache(binding.input_converter)
        self.to_batch = self._to_obs[0] if self._to_obs else np.asarray  # for observations that are one bare array
        self.shortcuts: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # what loops derive from it
        # A Dict action space may itself have the key "action".
        self._action_keys = actions.template.keys() if isinstance(actions.template, dict) else None

    def begin(self) -> None:
        """Call this before the first step of each call."""
        self.binding.begin()

    def new_state(self, count: int) -> Any:
        """A recurrent policy's initial state."""
        assert self.initial_state is not None
        return self.initial_state(count)

    def state_converter(self, like: Any) -> Callable[[np.ndarray], Any]:
        """What makes an array into a leaf of the state, of which `like` is an initial one."""
        return self.binding.state_converter(like)

    def __call__(
        self, obs: list[np.ndarray], count: int, inputs: Columns = NO_INPUTS, state: tuple[Any, ...] = ()
    ) -> Decision:
        """The decision for a batch of `count` observations. The policy cannot change those or `inputs`."""
        if self._observations.plain is not None:
            batch = self.to_batch(obs[0])
        else:
            parts = zip(self._to_obs, self._observations.leaves, obs, strict=True)
            batch = self._observations.join(
                [convert(leaf.batch(column) if column.dtype == object else column) for convert, leaf, column in parts]
            )
        keywords = self._read_inputs(inputs) if self._keywords else {}
        return self.read(self.function(batch, *state, **keywords), count)

    def _read_inputs(self, inputs: Columns) -> dict[str, Any]:
        given = nested(inputs, (INPUTS,), self._actions)
        return {keyword: tree.apply(self._input, given.get(source.name)) for keyword, source in self._keywords.items()}

    def _input(self, column: np.ndarray) -> Any:
        return self._input_converter(column.dtype)(column)

    def for_batches_of(self, count: int) -> Decide:
        """The same as calling this without inputs. Bare arrays in and out take a short cut, worth 5% on CartPole."""
        actions = self._actions.plain
        if self._observations.plain is None or actions is None or self.outputs is not None:
            return functools.partial(self, count=count)
        function = self.function
        to_batch, read, dtype, shape = self.to_batch, self.read, actions.dtype, (count, *actions.shape)

        def decide(obs: list[np.ndarray]) -> Decision:
            output = function(to_batch(obs[0]))
            if is_tensor(output):
                output = as_array(output)
                if output.dtype is dtype and output.shape == shape:
                    return Decision([output], {})
            return read(output, count)

        return decide

    def read(self, output: Any, count: int) -> Decision:
        """Check what the policy returned for a batch of `count`."""
        if self.outputs is not None:
            output = named_outputs(output, self.outputs)
        if type(output) is not dict and isinstance(output, Mapping):  # such as a TensorDict
            output = dict(output.items())
        if (fetch := self.binding.fetch) is not None:
            output = fetch(output)
        if isinstance(output, dict) and "action" in output and output.keys() != self._action_keys:
            extras: Columns = {}
            for key, value in output.items():
                if key != "action" and (key != "state" or self.initial_state is None):
                    _add_extra(extras, ("extras", key), value, count)
            return Decision(self._fit(output["action"], count), extras, output.get("state"))
        return Decision(self._fit(output, count), {})

    def _fit(self, action: Any, count: int) -> list[np.ndarray]:
        plain = self._actions.plain
        if plain is not None and type(action) is not tuple:
            try:
                array = action if type(action) is np.ndarray else action.numpy()
                if array.dtype is plain.dtype and array.shape == (count, *plain.shape):
                    return [array]
                if array.dtype is plain.dtype and array.shape == (count, 1, *plain.shape) and self.binding.pads_actions:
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
        if self.binding.pads_actions and hasattr(part, "shape") and part.shape == padded:
            return as_array(part)[:, 0]
        return part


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
