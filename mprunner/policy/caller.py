"""`Caller`: hands columns of observations and other inputs to one policy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mprunner import tree
from mprunner.envs.inputs import INPUTS, Source, nested, require_fixed
from mprunner.policy.adapter import Repeat
from mprunner.policy.binding import Binding, Setting
from mprunner.policy.calling import Policy, chunks_of
from mprunner.policy.outputs import Decision, OutputForm, OutputReader
from mprunner.shm import Columns
from mprunner.spaces.codec import Codec, Leaf


class BoundGraph(NamedTuple):
    """An accelerated policy whose answer always lies in the same arrays, and so needs no nesting and no check."""

    repeat: Repeat
    form: OutputForm
    answer: list[tuple[int, np.ndarray]]  # as `OutputForm.arrays_in` gives it
    state: Any
    input_kinds: list[tuple[Any, ...]]  # for which it is right


class Caller:
    """Calls one policy on batches. The policy cannot change the columns that it is called with."""

    chunks: int | None = None  # how many actions of each plan are played, if the policy returns plans
    has_mixture = False  # whether its state may gain or lose entries between calls, while the others go on
    bound_graph: BoundGraph | None = None  # which the last actor has left for its next stretch of steps

    def __init__(self, policy: Policy, observations: Codec, actions: Codec, setting: Setting) -> None:
        self.binding = binding = Binding(policy, setting)
        call, self.initial_state = binding.call, binding.initial_state
        self.sources: tuple[Source, ...] = tuple({source.name: source for source in call.keywords.values()}.values())
        if Source("prev_action") in self.sources:
            require_fixed(actions)
        self.chunks = chunks_of(policy)
        if self.chunks and not actions.fixed:
            raise TypeError("with_chunks: expected actions of a fixed size")
        is_recurrent = binding.initial_state is not None
        self.reader = OutputReader(actions, call.outputs, is_recurrent, call.pads_actions, self.chunks)
        self.graph: Any = call.accelerator if call.accelerator is binding.function else None
        self._function = binding.function
        self._observations, self.actions = observations, actions
        self._to_obs = [_obs_converter(binding, leaf) for leaf in observations.leaves]
        self._is_bare = observations.template == 0
        self._keywords = [(keyword, source.key) for keyword, source in call.keywords.items()]
        self._input_converter = functools.cache(binding.input_converter)

    def begin(self) -> None:
        """Prepare the policy for the first step of a call."""
        self.binding.begin()

    def pad_to(self, rows: int, state_axes: list[int]) -> None:
        """Say that batches vary in size up to `rows`."""
        self.binding.pad_to(rows, state_axes)

    def new_state(self, count: int) -> Any:
        """Return a recurrent policy's initial state for `count` envs."""
        assert self.initial_state is not None
        return self.initial_state(count)

    def state_converter(self, like: Any) -> Callable[[np.ndarray], Any]:
        """Return the function that makes an array into a leaf of the state, of which `like` is an initial one."""
        return self.binding.call.converters.for_state(like)

    def call(self, obs: list[np.ndarray], state: tuple[Any, ...], inputs: Columns) -> Any:
        """Return the policy's output, unchecked. `state` holds a recurrent policy's state, and is otherwise empty."""
        if self._is_bare:
            batch = self._to_obs[0](obs[0])
        else:
            batch = self._observations.join([convert(column) for convert, column in zip(self._to_obs, obs)])  # noqa: B905
        if not self._keywords:
            return self._function(batch, *state)
        return self._function(batch, *state, **{keyword: self._input(key, inputs) for keyword, key in self._keywords})

    def _input(self, key: tuple[Any, ...], inputs: Columns) -> Any:
        """Return the argument for one source, which has one column or a column for each of its parts."""
        if key in inputs:
            return self._converted(inputs[key])
        if self.actions.plain is not None and (*key, 0) in inputs and key[1] == "prev_action":
            return self._converted(inputs[*key, 0])
        return tree.apply(self._converted, nested(inputs, (INPUTS,), self.actions).get(key[1]))

    def _converted(self, column: np.ndarray) -> Any:
        return self._input_converter(column.dtype)(column)

    def read(self, output: Any, count: int) -> Decision:
        """Check what the policy returned for a batch of `count`, and bring it to the host."""
        return self.reader.read(self.binding.fetch(output), count)

    def form_of(self, output: Any, decision: Decision) -> OutputForm | None:
        """Return the form of an output that has been read as `decision`, or None if each must be read in full."""
        return OutputForm.of(self.reader, output, decision) if self.binding.needs_fetching is False else None


def _obs_converter(binding: Binding, leaf: Leaf) -> Callable[[np.ndarray], Any]:
    convert = binding.obs_converter(leaf.dtype)
    return (lambda column: convert(leaf.batch(column))) if leaf.dtype == object else convert
