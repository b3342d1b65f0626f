"""`accelerate`: a torch policy that runs in ONNX Runtime, without torch's cost per operation."""

from __future__ import annotations

import importlib.util
import inspect
import threading
import weakref
from typing import Any

import numpy as np

from mprunner import installing, tree
from mprunner.policy import sb3, sb3_in_torch, tensordicts
from mprunner.policy.binding import Binding, Setting
from mprunner.policy.calling import Policy, StandIn, convention, is_module, is_named, stand_in, uncompiled
from mprunner.policy.notices import Notices
from mprunner.spaces.casting import as_array, is_tensor

_NEEDED = ("onnx", "onnxruntime", "onnxscript", "platformdirs", "filelock")


class _OwnLoop:
    """What a policy keeps between the user's own calls of it. No pickle has it."""

    def __init__(self) -> None:
        self.lock, self.setting = threading.Lock(), Setting(Notices(), draws_sde_noise=False)
        self.binding: Binding | None = None


_own_loops: weakref.WeakKeyDictionary[Accelerated, _OwnLoop] = weakref.WeakKeyDictionary()


class Accelerated(StandIn):
    """What `accelerate` returns. It holds the user's policy, so that it travels and changes as that does."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.rng = np.random.default_rng()
        self.is_copy = False

    def with_inputs(self, *sources: str, **keywords: str) -> Accelerated:
        """As `Policy.with_inputs`."""
        return Accelerated(self.policy.with_inputs(*sources, **keywords))

    def __call__(self, obs: Any, /, *state: Any, **inputs: Any) -> Any:
        """The policy's answer for a batch, in new arrays, or in tensors if `obs` has those.

        A recurrent policy takes its state next, and has its initial one without that.
        """
        loop = _own_loops.get(self) or _own_loops.setdefault(self, _OwnLoop())
        given = obs if type(obs) is np.ndarray else next(iter(tree.leaves(obs)), None)
        with loop.lock:
            binding = self._binding(loop)
            if binding.initial_state is not None and (not state or state[0] is None) and "state" not in inputs:
                state = (binding.initial_state(len(given)), *state[1:])  # type: ignore[arg-type]
            if type(obs) is not np.ndarray or state or inputs:
                obs, state, inputs = tree.apply_with_lists(_as_argument, (obs, state, inputs))
            answer = tree.apply_with_lists(np.ndarray.copy, binding.function(obs, *state, **inputs))
        if binding.kind == "numpy" and answer.keys() == {"action"}:  # SB3's, whose second output we have dropped
            answer = answer["action"]
        return tree.apply_with_lists(lambda array: _like(given, array), answer) if is_tensor(given) else answer

    def _binding(self, loop: _OwnLoop) -> Binding:
        interaction = tensordicts.chosen_interaction()
        if loop.binding is None or interaction != loop.setting.interaction or loop.binding.is_outdated():
            loop.binding, loop.setting = None, loop.setting._replace(interaction=interaction)
            loop.binding = Binding(Policy(self), loop.setting)
        return loop.binding


def _as_argument(leaf: Any) -> Any:
    return as_array(leaf) if is_tensor(leaf) or isinstance(leaf, np.ndarray | np.generic) else leaf


def _like(tensor: Any, array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array).to(tensor.device)


def accelerate(policy: Any) -> Any:
    """A policy that acts as `policy` does, up to float rounding, but in ONNX Runtime (extra `onnx`).

    `policy` is a torch module or a method of one, an object with `act`, a Stable-Baselines3 model,
    a `Policy` of those, or a list or dict of them. Later changes to it take effect as usual. One that
    cannot be exported faithfully raises `TypeError` on its first call, with the line that is in the way.
    """
    for module in _NEEDED:
        if importlib.util.find_spec(module) is None:  # only a process that acts needs to load them
            installing.require(module, "onnx")
    if isinstance(policy, Policy) and isinstance(policy.obj, dict) and not callable(policy.obj):
        policy = policy.obj
    if isinstance(policy, list | tuple | dict) and not callable(policy):
        parts = list(policy.values()) if isinstance(policy, dict) else policy
        distinct = {id(one): one if is_named(one) else accelerate(one) for one in parts}
        changed = [distinct[id(one)] for one in parts]
        return dict(zip(policy, changed, strict=True)) if isinstance(policy, dict) else changed
    given, policy = policy, Policy(policy)
    if stand_in(policy) is not None:
        return given
    _require_tensors(policy)
    return Accelerated(policy)


def _require_tensors(policy: Policy) -> None:
    kind, function, owner, _ = convention(policy)
    if kind != "numpy":
        return
    if sb3.is_policy(uncompiled(owner)) and sb3_in_torch.knows(uncompiled(owner)):
        return
    if sb3.is_model(owner):
        raise TypeError("accelerate: expected a Stable-Baselines3 model, found one of its methods. Pass the model")
    if is_module(owner):
        raise TypeError(
            "accelerate: this policy cannot be accelerated, since it has a predict of its own, at "
            f"{inspect.getfile(function)}:{function.__code__.co_firstlineno}. "
            'Pass a method that takes tensors, such as Policy(model, "_predict")'
        )
    raise TypeError(
        "accelerate: expected a torch module or a method of one, an object with act() or a Stable-Baselines3 model, "
        f"found a {type(policy.obj).__name__}. Put its networks and its code into a torch.nn.Module"
    )
