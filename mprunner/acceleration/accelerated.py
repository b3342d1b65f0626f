"""`accelerate`: a torch policy that runs in ONNX Runtime, without torch's cost per operation."""

from __future__ import annotations

import collections
import dataclasses
import functools
import importlib.util
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from mprunner import installing, notices, tree
from mprunner.acceleration.mirror import Mirror
from mprunner.policy.adapter import Call, Convert, Converters, Function, PolicyAdapter, adapter_for, chosen_interaction
from mprunner.policy.binding import Binding, Setting, named_outputs
from mprunner.policy.calling import Mixture, Policy, StandIn, eager, for_each_part, is_by_agent, is_named, stand_in
from mprunner.spaces import casting
from mprunner.spaces.casting import as_array, is_tensor

_NEEDED = ("onnx", "onnxruntime", "platformdirs")


class _UncopiedArrays(Converters):
    """A graph never writes to its arguments, so it is handed the columns themselves."""

    def for_obs(self, dtype: np.dtype[Any]) -> Convert:
        return np.asarray

    def for_input(self, dtype: np.dtype[Any]) -> Convert:
        return np.asarray


class _AcceleratedAdapter(PolicyAdapter):
    """Calls a policy as a graph, which takes arrays as they are and returns its outputs by name."""

    def bind(self, policy: Policy, setting: Setting) -> Call:
        accelerated, original = policy.obj, eager(policy)
        setting = setting._replace(is_traced=True)
        if setting.loaded is not None:
            kwargs = collections.ChainMap(policy.kwargs, accelerated.policy.kwargs)
            return _bind_copy(original, kwargs, accelerated, setting, {})
        # The user's own policy is never touched, so the graph is recorded from a copy that follows it.
        followed = _local(accelerated).mirror
        loaded = followed.follow(original)
        setting = setting._replace(loaded=loaded)
        call = _bind_copy(loaded.policy, loaded.policy.kwargs, accelerated, setting, followed.accelerators)
        call.is_outdated = lambda: followed.follow(original) is not loaded
        return call


def _bind_copy(
    policy: Policy, kwargs: Mapping[str, Any], accelerated: Accelerated, setting: Setting, kept: dict[Any, Any]
) -> Call:
    """Bind a policy that is a part of `setting.loaded`, which has its `kwargs`. `kept` has its earlier accelerators."""
    call, loaded = adapter_for(policy).bind(policy, setting), setting.loaded
    call.given_kwargs = kwargs
    assert loaded is not None
    key = setting.interaction, setting.draws_sde_noise, setting.is_saved
    if key not in kept:
        # These import ONNX Runtime, which only a process that acts needs.
        from mprunner.acceleration.accelerator import Accelerator
        from mprunner.acceleration.tracer import PolicyTracer

        function, converters = call.completed(setting), call.converters
        if call.outputs:
            function = functools.partial(_with_names, function, call.outputs)
        tracer = PolicyTracer(function, (converters.obs, converters.state, converters.input), policy, loaded)
        tracer.has_users_arguments = setting.has_users_arguments
        kept[key] = Accelerator(tracer, accelerated.rng if accelerated.is_copy else None)
    graph = kept[key]
    return dataclasses.replace(call, function=graph, accelerator=graph, converters=_UncopiedArrays(), outputs=None)


def _with_names(function: Function, names: tuple[str | None, ...], /, *args: Any, **kwargs: Any) -> Any:
    return named_outputs(function(*args, **kwargs), names)


class _Local:
    """What a policy keeps in the user's process: its copy, and what the user's own calls need. No pickle has it."""

    def __init__(self) -> None:
        self.mirror = Mirror()
        self.lock = threading.Lock()
        self.topics = notices.Topics()
        self.setting = Setting(draws_sde_noise=False, has_users_arguments=True)
        self.binding: Binding | None = None


_locals: weakref.WeakKeyDictionary[Accelerated, _Local] = weakref.WeakKeyDictionary()


def _local(policy: Accelerated) -> _Local:
    return _locals.get(policy) or _locals.setdefault(policy, _Local())


class Accelerated(StandIn):
    """A policy that acts in ONNX Runtime, from `accelerate`. It holds the original policy, and follows its changes."""

    adapter = _AcceleratedAdapter()

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.rng = np.random.default_rng()
        self.is_copy = False

    def with_inputs(self, *sources: str, **keywords: str) -> Accelerated:
        """Return an accelerated policy that gets further inputs. `sources` and `keywords` are as in `Policy`."""
        return Accelerated(self.policy.with_inputs(*sources, **keywords))

    def with_chunks(self, length: int) -> Accelerated:
        """Return an accelerated policy that plays `length` actions of each plan, as `Policy.with_chunks` does."""
        return Accelerated(self.policy.with_chunks(length))

    def __call__(self, obs: Any, /, *state: Any, **inputs: Any) -> Any:
        """Run the policy on a batch of observations, in a loop of your own.

        Args:
            obs: The observations, `[B, ...]`.
            *state: A recurrent policy's state. The default is its initial state.
            **inputs: The policy's other inputs.

        Returns:
            The policy's outputs in new arrays, or in tensors if `obs` has tensors.
        """
        local = _local(self)
        return local.topics.call(self._answer, local, obs, state, inputs)

    def save(self, path: str | os.PathLike[str], obs: Any, /, *state: Any, **inputs: Any) -> None:
        """Write the policy, with its present weights, as one ONNX file that runs without torch or mprunner.

        The file draws its own noise, and is compared with torch before it is written. Its outputs are `action`, each
        extra by its name, and `next_state`. The parts of a nested value have names such as `state.0` and `action.move`.

        Args:
            path: The file to write.
            obs: An example batch of observations. The file takes batches of exactly this shape and dtype, as the input
                `obs`, or for a Dict space under its keys.
            *state: A recurrent policy's state, which becomes the input `state`. The default is its initial state.
            **inputs: An example of each of the policy's other inputs, which keep their names.

        Raises:
            TypeError: The policy cannot be accelerated, or writes to its own tensors as BatchNorm does in training
                mode, or an example is missing.
            ValueError: The weights take more than 2 GB.
        """
        local = _local(self)
        with local.lock:
            binding = Binding(Policy(self), local.setting._replace(interaction=chosen_interaction(), is_saved=True))
            _require_example(binding, obs, state, inputs)
            binding.call.accelerator.save(path, *_as_arguments(binding, obs, state, inputs))

    def _answer(self, local: _Local, obs: Any, state: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        given = obs if type(obs) is np.ndarray else next(iter(tree.leaves(obs)), None)
        with local.lock:
            binding = self._binding(local)
            obs, state, inputs = _as_arguments(binding, obs, state, inputs)
            answer = tree.apply_with_lists(np.ndarray.copy, binding.function(obs, *state, **inputs))
        if binding.call.prefers_bare_action and answer.keys() == {"action"}:
            answer = answer["action"]
        adapter = casting.adapter_for(type(given))
        if adapter is None or not adapter.is_tensor:
            return answer
        return tree.apply_with_lists(functools.partial(adapter.from_numpy, like=given), answer)

    def _binding(self, local: _Local) -> Binding:
        interaction = chosen_interaction()
        if local.binding is None or interaction != local.setting.interaction or local.binding.call.is_outdated():
            local.binding, local.setting = None, local.setting._replace(interaction=interaction)
            local.binding = Binding(Policy(self), local.setting)
        return local.binding


def _require_example(binding: Binding, obs: Any, state: tuple[Any, ...], inputs: dict[str, Any]) -> None:
    """Raise unless `save` has been given all that a runner would give the policy."""
    if not any(isinstance(leaf, np.ndarray) or is_tensor(leaf) for leaf in tree.leaves(obs)):
        raise TypeError(f"obs: expected a batch of observations, as arrays or tensors, found {obs!r:.80}")
    if state and binding.initial_state is None:
        raise TypeError("save: this policy has no initial_state, so pass its other inputs by their keywords")
    for keyword, source in binding.call.keywords.items():
        if keyword not in inputs:
            raise TypeError(f"save: the policy takes {source.name} for each env, so pass an example as {keyword}=")


def _as_arguments(binding: Binding, obs: Any, state: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
    """Return `(obs, state, inputs)` with arrays for tensors, and with the initial state if none is given."""
    if binding.initial_state is not None and (not state or state[0] is None) and "state" not in inputs:
        state = (binding.initial_state(len(tree.leaves(obs)[0])), *state[1:])
    if type(obs) is np.ndarray and not (state or inputs):
        return obs, state, inputs
    return tree.apply_with_lists(_as_argument, (obs, state, inputs))


def _as_argument(leaf: Any) -> Any:
    return as_array(leaf) if is_tensor(leaf) or isinstance(leaf, np.ndarray | np.generic) else leaf


def accelerate(policy: Any) -> Any:
    """Return a policy that acts as a torch policy does, but runs in ONNX Runtime. This needs the extra `onnx`.

    Outputs differ from torch's by float rounding, and samples have the same distribution but other values. Later
    changes to the original policy, such as new weights, take effect as usual. A policy that cannot be exported
    faithfully raises `TypeError` on its first call, and the message shows the line that is in the way.

    Args:
        policy: A torch module or a method of a module, an object with a method `act`, a Stable-Baselines3 model, a
            TorchRL actor, or a `Policy` of any of these. A list, dict or `Mixture` has each of its policies
            accelerated. "random" and "legal" stay as they are.

    Returns:
        A policy for any collecting call, or a list, dict or `Mixture` of such policies. You may also call the policy
        yourself on a batch. It has `with_inputs` and `with_chunks` like a `Policy`, and its
        `save(path, obs, *state, **inputs)` writes an ONNX file for batches like the example `obs`.

    Raises:
        TypeError: The policy does not take torch tensors.
        ModuleNotFoundError: The extra `onnx` is not installed.
    """
    for module in _NEEDED:
        if importlib.util.find_spec(module) is None:  # only a process that acts needs to load them
            installing.require(module, "onnx")
    if is_named(policy):
        return policy
    if isinstance(policy, Policy) and (is_by_agent(policy.obj) or isinstance(policy.obj, Mixture)):
        policy = policy.obj
    if isinstance(policy, list | tuple | dict | Mixture) and not callable(policy):
        return for_each_part(policy, accelerate)
    given, policy = policy, Policy(policy)
    if stand_in(policy) is not None:
        return given
    adapter_for(policy).require_tensors(policy)
    return Accelerated(policy)
