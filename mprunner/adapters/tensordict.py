"""What TorchRL's collectors do around a policy: they hand it a TensorDict, and have it explore."""

from __future__ import annotations

import functools
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase, probabilistic

from mprunner import notices
from mprunner.adapters.torch.policies import uncompiled
from mprunner.libraries import loaded_types
from mprunner.policy.adapter import Call, FrameworkAdapter, Function, PolicyAdapter, adapter_for
from mprunner.policy.binding import Setting
from mprunner.policy.calling import DETERMINISTIC, Policy
from mprunner.serialize.adapter import ObjectAdapter

_EXPLORING, _GREEDY = "random", "deterministic"
_FORGOTTEN_NOISE = (
    "policy: OrnsteinUhlenbeckProcessModule keeps its noise in the TensorDict, which is new on every step here, so it "
    "explores far less than in TorchRL. Use AdditiveGaussianModule, or call the actor from a policy with initial_state "
    "that hands back the noise and the step count"
)


class TensorDictModuleAdapter(PolicyAdapter):
    """A TorchRL actor. It is given a TensorDict, and its outputs come back as a dict."""

    priority = 20

    def matches(self, policy: Policy) -> bool:
        return policy.method is None and isinstance(uncompiled(policy.obj), TensorDictModuleBase)

    def bind(self, policy: Policy, setting: Setting) -> Call:
        call, module = adapter_for(policy, after=self).bind(policy, setting), uncompiled(policy.obj)
        if DETERMINISTIC in call.kwargs:
            call.interaction = _GREEDY if call.kwargs.pop(DETERMINISTIC) else _EXPLORING
        if call.outputs is None and call.initial_state is None and "action" in module.out_keys:
            call.function = functools.partial(_call_on_tensordict, call.function)
            if _interaction(call, setting) == _EXPLORING and _forgets_its_noise(module):
                notices.warn_once(_FORGOTTEN_NOISE)
        return call

    def signature_of(self, policy: Policy) -> None:
        """Return None, since any keyword becomes an entry of the TensorDict."""

    def takes_keyword(self, policy: Policy, keyword: str) -> bool:
        return keyword == DETERMINISTIC

    def require_tensors(self, policy: Policy) -> None:
        pass


class Interaction(FrameworkAdapter):
    """Sets TorchRL's exploration type around any policy that may use one of its modules."""

    priority = -1  # so that it lies outside the wrappers that search the policy

    def chosen_interaction(self) -> str | None:
        chosen = probabilistic.interaction_type()
        return None if chosen is None else str(chosen.value)

    def around(self, function: Function, call: Call, setting: Setting) -> Function:
        is_module = isinstance(call.owner, torch.nn.Module)
        if is_module and not any(isinstance(part, TensorDictModuleBase) for part in call.owner.modules()):
            return function
        kind = probabilistic.InteractionType(_interaction(call, setting))

        def interacting(*args: Any, **kwargs: Any) -> Any:
            with probabilistic.set_interaction_type(kind):
                return function(*args, **kwargs)

        return interacting


class TensorDicts(ObjectAdapter):
    private_modules = ("tensordict",)


def _interaction(call: Call, setting: Setting) -> str:
    return call.interaction or setting.interaction or _EXPLORING


def _forgets_its_noise(module: Any) -> bool:
    """Tell whether a module has a part whose state TorchRL's collectors carry from one TensorDict to the next."""
    kinds = loaded_types(("torchrl.modules", "OrnsteinUhlenbeckProcessModule"))
    return any(isinstance(part, kinds) for part in module.modules())


def _call_on_tensordict(module: Any, obs: Any, /, **more: Any) -> Any:
    wanted = [key for key in module.in_keys if key not in more]
    entries = obs if isinstance(obs, dict) else {wanted[0] if len(wanted) == 1 else "observation": obs}
    given = TensorDict(entries | more).auto_batch_size_(1)
    if missing := [key for key in wanted if key not in given.keys(include_nested=True)]:
        raise TypeError(
            f"policy: the module's in_keys have {missing} beside {list(given.keys())}, which it is given. Ask for "
            "them with Policy(module).with_inputs, or call it from a policy with initial_state if it is recurrent"
        )
    return module(given).select(*module.out_keys, strict=False).to_dict()
