"""The calling conventions: what a policy is handed, and how its answer is read."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mprunner import tree
from mprunner.envs.casting import as_array, describe, is_tensor
from mprunner.envs.known import loaded_types
from mprunner.envs.spaces import Codec
from mprunner.errors import SpaceMismatch
from mprunner.policy.learner import BaseLearner
from mprunner.policy.snapshot import Snapshot
from mprunner.shm import Columns

RANDOM = "random"


class Policy:
    """Says outright how to call a policy.

    Args:
        obj: anything that is a policy by itself, or that has `method`.
        method: the name of the method to call. `obj` still decides between tensors and arrays.
        outputs: names for the parts of a returned tuple, with None for parts to drop. One must be
            "action". A recurrent policy has "state" too, and the others become `extras`.
        kwargs: passed on each call.
    """

    def __init__(
        self, obj: Any, method: str | None = None, *, outputs: Sequence[str | None] | None = None, **kwargs: Any
    ) -> None:
        if isinstance(obj, Policy):
            obj, method, outputs, kwargs = obj.obj, method or obj.method, outputs or obj.outputs, obj.kwargs | kwargs
        if _is_sb3(obj, "base_class", "BaseAlgorithm"):
            obj = obj.policy
        if isinstance(obj, dict) and not callable(obj):  # by agent; those that share a policy still do
            wrapped = {
                id(one): one if is_random(one) else Policy(one, method, outputs=outputs, **kwargs)
                for one in obj.values()
            }
            obj, method, outputs, kwargs = {agent: wrapped[id(one)] for agent, one in obj.items()}, None, None, {}
        if outputs is not None and (isinstance(outputs, str) or list(outputs).count("action") != 1):
            raise ValueError(
                f'outputs: expected names with one "action", such as ("action", "value"), found {outputs!r}'
            )
        self.obj: Any = obj
        self.method: str | None = method
        self.outputs: tuple[str | None, ...] | None = None if outputs is None else tuple(outputs)
        self.kwargs: dict[str, Any] = kwargs
        if not (isinstance(obj, dict) or callable(convention(self).function)):
            expected = (
                f"an object with a method {method!r}" if method else 'a callable, an object with act(), or "random"'
            )
            raise TypeError(f"policy: expected {expected}, found {obj!r:.80}")

    def __repr__(self) -> str:
        return f"Policy({type(self.obj).__name__}, {self.method!r})"


def is_random(policy: Any) -> bool:
    return isinstance(policy, str) and policy == RANDOM


def _is_sb3(obj: Any, module: str, name: str) -> bool:
    return isinstance(obj, loaded_types((f"stable_baselines3.common.{module}", name)))


def is_sb3_policy(obj: Any) -> bool:
    return _is_sb3(obj, "policies", "BasePolicy")


def is_module(obj: Any) -> bool:
    return "torch" in sys.modules and isinstance(obj, sys.modules["torch"].nn.Module)


class Convention(NamedTuple):
    kind: str  # "act", "module" or "numpy"
    function: Any
    owner: Any
    outputs: tuple[str | None, ...] | None


def convention(policy: Policy) -> Convention:
    """The first convention that fits."""
    obj, method, outputs = policy.obj, policy.method, policy.outputs
    owner = obj.__self__ if inspect.ismethod(obj) else obj
    act = getattr(obj, "act", None)
    if callable(act) and not is_module(act) and method in (None, "act"):  # `self.act = ReLU()` is no method
        return Convention("act", act, obj, outputs)
    if is_sb3_policy(obj) and method in (None, "predict"):
        return Convention("numpy", obj.predict, obj, outputs or ("action", None))
    function = obj if method is None else getattr(obj, method, None)
    if getattr(function, "__name__", "") == "predict" and (
        is_sb3_policy(owner) or _is_sb3(owner, "base_class", "BaseAlgorithm")
    ):
        return Convention("numpy", function, owner, outputs or ("action", None))
    kind = "act" if isinstance(owner, BaseLearner) else "module" if is_module(owner) else "numpy"
    return Convention(kind, function, owner, outputs)


def with_keyword(policy: Any, keyword: str, value: Any) -> tuple[Any, bool]:
    """`policy`, called with `keyword=value` wherever it has a parameter of that name. Also whether all its parts do."""
    if isinstance(policy, list | tuple | dict):
        parts = policy.values() if isinstance(policy, dict) else policy
        distinct = {id(one): with_keyword(one, keyword, value) for one in parts}
        changed = [distinct[id(one)][0] for one in parts]
        everywhere = all(takes_it for _, takes_it in distinct.values())
        return dict(zip(policy, changed, strict=True)) if isinstance(policy, dict) else changed, everywhere
    if is_random(policy):
        return policy, False
    if isinstance(policy, Policy) and isinstance(policy.obj, dict):
        return with_keyword(policy.obj, keyword, value)
    if isinstance(policy, Snapshot):
        raise TypeError(f"{keyword}: a Snapshot is frozen, so publish Policy(policy, {keyword}={value!r}) instead")
    function = convention(Policy(policy)).function
    try:
        takes_it = keyword in inspect.signature(function.forward if is_module(function) else function).parameters
    except (TypeError, ValueError):
        takes_it = False
    takes_it |= isinstance(policy, Policy) and keyword in policy.kwargs
    return Policy(policy, **{keyword: value}) if takes_it else policy, takes_it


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

    def __init__(self, policy: Policy, observations: Codec, actions: Codec) -> None:
        self._kind, self.function, owner, self.outputs = convention(policy)
        if policy.kwargs:
            self.function = functools.partial(self.function, **policy.kwargs)
        self._observations, self._actions = observations, actions
        self.initial_state: Callable[[int], Any] | None = getattr(owner, "initial_state", None)
        if not callable(self.initial_state):
            self.initial_state = None
        self.to_input: Callable[[Any], Any] = lambda array: array
        self.to_obs: Callable[[Any], Any] = self.to_input
        self.takes_tensors = self._kind != "numpy"
        if self.takes_tensors:
            self._use_tensors(owner)
        # A Dict action space may itself have the key "action".
        self._action_keys = actions.template.keys() if isinstance(actions.template, dict) else None

    def _use_tensors(self, owner: Any) -> None:
        import torch

        modules = [owner] if is_module(owner) else [v for v in getattr(owner, "__dict__", {}).values() if is_module(v)]
        tensors = (t for module in modules for group in (module.parameters, module.buffers) for t in group())
        sample = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
        every, device, from_numpy = self._kind == "act", sample.device, torch.from_numpy
        dtype = torch.float32 if every else sample.dtype

        def to_input(array: Any) -> Any:
            return from_numpy(array).to(device)

        def to_obs(array: Any) -> Any:
            if not isinstance(array, np.ndarray):
                return array  # text, and scalars of a variable-size item
            return from_numpy(array).to(device, dtype if every or array.dtype.kind == "f" else None)

        self.to_input, self.to_obs = to_input, to_obs
        plain = self._observations.plain
        if plain is not None and device.type == "cpu":
            probe = np.empty(0, plain.dtype)
            if to_obs(probe).dtype == from_numpy(probe).dtype:
                self.to_obs = from_numpy

    def __call__(self, obs: list[np.ndarray], count: int, *state: Any) -> Decision:
        """The decision for a batch of `count` observations, of which the policy gets a private copy."""
        if self._observations.plain is not None:
            batch = self.to_obs(obs[0].copy())
        else:
            batch = self._observations.batch(obs)
            batch = batch if self._kind == "numpy" else tree.apply(self.to_obs, batch)
        return self.read(self.without_gradients(self.function, batch, *state), count)

    def for_batches_of(self, count: int) -> Decide:
        """The same as calling this. Bare arrays in and out take a short cut, worth 5% on CartPole."""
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
