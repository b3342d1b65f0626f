"""`Caller`: what a policy is handed, and how its answer is read."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mprunner import tree
from mprunner.envs.agents import MASK
from mprunner.envs.casting import as_array, describe, is_tensor
from mprunner.envs.inputs import INPUTS, Source, nested, require_fixed
from mprunner.envs.spaces import Codec
from mprunner.errors import SpaceMismatch
from mprunner.policy import jax_arrays, sb3, tensordicts
from mprunner.policy.calling import DETERMINISTIC, Policy, convention, is_module, sb3_traits, uncompiled
from mprunner.policy.notices import Notices
from mprunner.shm import Columns

NO_INPUTS: Columns = {}  # never changed


class Setting(NamedTuple):
    """The circumstances in which a policy is called."""

    notices: Notices
    interaction: str | None = None  # as the user has set it for TorchRL
    keeps_own_streams: bool = False  # whether its generators and keys are used as they are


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
        self._kind, self.function, owner, self.outputs = convention(policy)
        self._observations, self._actions = observations, actions
        self.initial_state: Callable[[int], Any] | None = getattr(owner, "initial_state", None)
        if not callable(self.initial_state):
            self.initial_state = None
        self.to_obs: Callable[[Any], Any] = _as_it_is
        self._to_state: Callable[[Any], Any] = _as_it_is
        self._to_input: Callable[[Any], Any] = _as_it_is
        self.takes_tensors = self._kind != "numpy"
        if self.takes_tensors:
            self._use_tensors(owner)
        self._keywords = {keyword: Source(name) for keyword, name in policy.inputs.items()}
        self._exploring: sb3.Exploring | None = None
        self._bind(policy, uncompiled(owner), setting)
        self.sources: tuple[Source, ...] = tuple({source.name: source for source in self._keywords.values()}.values())
        if Source("prev_action") in self.sources:
            require_fixed(actions)
        self.shortcuts: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # what loops derive from it
        # A Dict action space may itself have the key "action".
        self._action_keys = actions.template.keys() if isinstance(actions.template, dict) else None

    def _bind(self, policy: Policy, owner: Any, setting: Setting) -> None:
        """Give `function` the policy's keywords, and whatever its own library would do around it."""
        kwargs, interaction = dict(policy.kwargs), setting.interaction or tensordicts.EXPLORING
        if sb3.is_model(owner) or sb3.is_policy(owner):
            self._bind_sb3(policy, owner, kwargs, setting.notices)
        elif self.function is policy.obj and tensordicts.is_module(owner):
            if DETERMINISTIC in kwargs:
                interaction = tensordicts.GREEDY if kwargs.pop(DETERMINISTIC) else tensordicts.EXPLORING
            if self.outputs is None and self.initial_state is None and "action" in owner.out_keys:
                self.function = tensordicts.on_tensordicts(self.function)
        if kwargs:
            self.function = functools.partial(self.function, **kwargs)
        self.function = jax_arrays.with_fresh_keys(self.function, setting.keeps_own_streams, setting.notices)
        if tensordicts.may_use_one(owner):
            self.function = tensordicts.interacting(self.function, interaction)

    def _bind_sb3(self, policy: Policy, owner: Any, kwargs: dict[str, Any], notices: Notices) -> None:
        network = uncompiled(owner.policy) if sb3.is_model(owner) else owner
        if sb3.MASKS not in kwargs | self._keywords and sb3.takes_masks(uncompiled(self.function)):
            self._keywords = {sb3.MASKS: Source(MASK, as_in_sb3=True)} | self._keywords
        if self._kind == "numpy" and self.initial_state is None and (initial_state := sb3.initial_state_of(network)):
            self.initial_state, self.outputs = initial_state, ("action", "state")
        if not kwargs.get(DETERMINISTIC) and (noisy := sb3.noise_owners(network)):
            period = sb3_traits(policy, owner).sde_sample_freq
            self.function = self._exploring = sb3.Exploring(self.function, noisy, period)
        if sb3.NORMALIZE not in kwargs:
            if sb3_traits(policy, owner).was_trained_normalized:
                notices.tell(sb3.UNNORMALIZED)
        elif (normalizer := kwargs.pop(sb3.NORMALIZE)) is not None and normalizer is not False:
            self.function = sb3.normalizing(self.function, normalizer, self.to_obs)

    def _use_tensors(self, owner: Any) -> None:
        import torch

        modules = [owner] if is_module(owner) else [v for v in getattr(owner, "__dict__", {}).values() if is_module(v)]
        tensors = (t for module in modules for group in (module.parameters, module.buffers) for t in group())
        sample = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
        every, device, from_numpy = self._kind == "act", sample.device, torch.from_numpy
        dtype = torch.float32 if every else sample.dtype

        def to_input(array: Any) -> Any:
            return from_numpy(array).to(device, dtype if array.dtype.kind == "f" else None)

        def to_obs(array: Any) -> Any:
            if not isinstance(array, np.ndarray):
                return array  # text, and scalars of a variable-size item
            return from_numpy(array).to(device, dtype if every or array.dtype.kind == "f" else None)

        self._to_input, self.to_obs = to_input, to_obs
        self._to_state = from_numpy if device.type == "cpu" else lambda array: from_numpy(array).to(device)
        plain = self._observations.plain
        if plain is not None and device.type == "cpu":
            probe = np.empty(0, plain.dtype)
            if to_obs(probe).dtype == from_numpy(probe).dtype:
                self.to_obs = from_numpy

    def begin(self) -> None:
        """Call this before the first step of each call."""
        if self._exploring is not None:
            self._exploring.begin()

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
        """The decision for a batch of `count` observations. The policy gets a private copy of those and of `inputs`."""
        if self._observations.plain is not None:
            batch = self.to_obs(obs[0].copy())
        else:
            batch = self._observations.batch(obs)
            batch = batch if self._kind == "numpy" else tree.apply(self.to_obs, batch)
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
        to_obs, read, dtype, shape = self.to_obs, self.read, actions.dtype, (count, *actions.shape)
        has_gradients, set_gradients = torch.is_grad_enabled, torch._C._set_grad_enabled
        tensor = torch.Tensor if self.outputs is None else None

        def decide(obs: list[np.ndarray]) -> Decision:
            before = has_gradients()
            try:
                set_gradients(False)
                output = function(to_obs(obs[0].copy()))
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
                if array.dtype is plain.dtype and array.shape == (count, 1, *plain.shape) and self._kind == "act":
                    return [array[:, 0]]
            except (AttributeError, RuntimeError, TypeError):
                pass  # not a plain CPU tensor
        try:
            parts = zip(self._actions.leaves, self._actions.split(action), strict=True)
            return [leaf.fit(self._squeezed(part, (count, 1, *leaf.shape)), count) for leaf, part in parts]
        except SpaceMismatch as error:
            hint = '. Name the parts of a tuple: Policy(policy, outputs=("action", ...))' * isinstance(action, tuple)
            raise SpaceMismatch(f"the policy's {error}, for a batch of {count}{hint}") from None

    def _squeezed(self, part: Any, padded: tuple[int, ...]) -> Any:
        if self._kind == "act" and hasattr(part, "shape") and part.shape == padded:
            return as_array(part)[:, 0]
        return part


def _as_it_is(array: Any) -> Any:
    return array


def _as_bfloat16(to_tensor: Callable[[np.ndarray], Any], array: np.ndarray) -> Any:
    return to_tensor(array).bfloat16()


def named_outputs(output: Any, names: tuple[str | None, ...]) -> dict[str, Any]:
    if not isinstance(output, tuple | list) or len(output) != len(names):
        raise SpaceMismatch(f"policy: expected a tuple of {len(names)} for outputs={names}, found {describe(output)}")
    return {name: value for name, value in zip(names, output, strict=True) if name is not None}


def _add_extra(extras: Columns, key: tuple[Any, ...], value: Any, count: int) -> None:
    if type(value) is not np.ndarray and not is_tensor(value) and isinstance(value, Mapping):  # the last test is slow
        for name, inner in value.items():
            _add_extra(extras, (*key, name), inner, count)
    elif value is not None:
        try:
            array = as_array(value)
        except (ValueError, TypeError, RuntimeError):
            array = np.empty(0)
        if array.shape[:1] != (count,) or array.dtype.kind not in "biufc":
            raise SpaceMismatch(
                f"the policy's output {key[-1]!r}: expected numbers [{count}, ...], found {describe(value)}"
            )
        extras[key] = array
