"""What TorchRL's collectors do around a policy: they hand it a TensorDict, and have it explore."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from mprunner.libraries import loaded_types

EXPLORING, GREEDY = "random", "deterministic"
_MODULE = "tensordict.nn"
FORGOTTEN_NOISE = (
    "policy: OrnsteinUhlenbeckProcessModule keeps its noise in the TensorDict, which is new on every step here, so it "
    "explores far less than in TorchRL. Use AdditiveGaussianModule, or call the actor from a policy with initial_state "
    "that hands back the noise and the step count"
)


def chosen_interaction() -> str | None:
    """What the caller has set with TorchRL's `set_exploration_type`, if anything."""
    nn = sys.modules.get(_MODULE)
    chosen = None if nn is None else nn.probabilistic.interaction_type()
    return None if chosen is None else str(chosen.value)


def is_module(obj: Any) -> bool:
    return isinstance(obj, loaded_types((_MODULE, "TensorDictModuleBase")))


def may_use_one(owner: Any) -> bool:
    """False only where it is certain: for a torch module with none inside, or without the library."""
    if _MODULE not in sys.modules:
        return False
    return not isinstance(owner, sys.modules["torch"].nn.Module) or any(map(is_module, owner.modules()))


def forgets_its_noise(module: Any) -> bool:
    """Whether it has a part whose state TorchRL's collectors carry from one step's TensorDict to the next."""
    kinds = loaded_types(("torchrl.modules", "OrnsteinUhlenbeckProcessModule"))
    return any(isinstance(part, kinds) for part in module.modules())


def interacting(function: Callable[..., Any], interaction: str) -> Callable[..., Any]:
    probabilistic = sys.modules[_MODULE].probabilistic
    kind = probabilistic.InteractionType(interaction)

    def call(*args: Any, **kwargs: Any) -> Any:
        with probabilistic.set_interaction_type(kind):
            return function(*args, **kwargs)

    return call


def on_tensordicts(module: Any) -> Callable[..., Any]:
    """Calls `module` with the observation and any keywords as a TensorDict, and gives its outputs as a dict."""
    return functools.partial(_call, module, sys.modules["tensordict"].TensorDict)


def _call(module: Any, make: Any, obs: Any, /, **more: Any) -> Any:
    wanted = [key for key in module.in_keys if key not in more]
    entries = obs if isinstance(obs, dict) else {wanted[0] if len(wanted) == 1 else "observation": obs}
    given = make(entries | more).auto_batch_size_(1)
    if missing := [key for key in wanted if key not in given.keys(include_nested=True)]:
        raise TypeError(
            f"policy: the module's in_keys have {missing} beside {list(given.keys())}, which it is given. Ask for "
            "them with Policy(module).with_inputs, or call it from a policy with initial_state if it is recurrent"
        )
    return module(given).select(*module.out_keys, strict=False).to_dict()
