"""`Binding`: a policy as one function, with its keywords and with what its own library would do around it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mprunner import devices
from mprunner.envs.agents import MASK
from mprunner.envs.inputs import Source
from mprunner.errors import SpaceMismatch
from mprunner.policy import jax_arrays, mirror, sb3, sb3_in_torch, tensordicts
from mprunner.policy.calling import (
    DETERMINISTIC,
    Policy,
    convention,
    eager,
    is_module,
    sb3_traits,
    stand_in,
    uncompiled,
)
from mprunner.policy.loading import LoadedPolicy
from mprunner.policy.notices import Notices
from mprunner.spaces.casting import describe

if TYPE_CHECKING:
    from mprunner.acceleration.accelerator import Accelerator


class Setting(NamedTuple):
    """The circumstances in which a policy is called."""

    notices: Notices
    interaction: str | None = None  # as the user has set it for TorchRL
    keeps_own_streams: bool = False  # whether its generators and keys are used as they are
    loaded: LoadedPolicy | None = None  # what the policy is a part of, unless it is the user's own
    draws_sde_noise: bool = True  # False leaves that to the user, as SB3's `predict` does


class Binding:
    """Call `function(obs, *state, **inputs)`, with arrays that `to_obs`, `to_state` and `to_input` have converted."""

    def __init__(self, given: Policy, setting: Setting) -> None:
        accelerated, policy = stand_in(given), eager(given)
        self._followed: tuple[mirror.Mirror, Policy] | None = None
        self._loaded = setting.loaded
        if accelerated is not None and self._loaded is None:
            self._followed = mirror.of(accelerated), policy
            self._loaded = self._followed[0].follow(policy)
            policy = self._loaded.policy
        self.kind, self.function, owner, self.outputs = convention(policy)
        initial_state = getattr(owner, "initial_state", None)
        self.initial_state: Callable[[int], Any] | None = initial_state if callable(initial_state) else None
        self.keywords = {keyword: Source(name) for keyword, name in policy.inputs.items()}
        self.exploring: sb3.Exploring | None = None
        self.accelerator: Accelerator | None = None
        self.to_obs: Callable[[Any], Any] = as_it_is
        self.to_state: Callable[[Any], Any] = as_it_is
        self.to_input: Callable[[Any], Any] = as_it_is
        self.takes_tensors, self.is_on_cpu = False, True
        if self.kind != "numpy":
            self._use_tensors(owner)
        owner = uncompiled(owner)
        if sb3.is_model(owner) or sb3.is_policy(owner):
            self._bind_sb3(policy, owner, setting, accelerated)
        else:
            self._bind(policy, owner, dict(policy.kwargs), setting, accelerated)

    def is_outdated(self) -> bool:
        """An accelerated policy acts on a copy, which this gives the original's weights. True if more has changed."""
        return self._followed is not None and self._followed[0].follow(self._followed[1]) is not self._loaded

    def pad_to(self, rows: int, state_axes: list[int]) -> None:
        """For batches whose size varies up to `rows`, so that an accelerated policy needs one graph for them all."""
        if self.accelerator is not None:
            self.accelerator.most_rows, self.accelerator.state_axes = rows, state_axes

    def _bind(self, policy: Policy, owner: Any, kwargs: dict[str, Any], setting: Setting, accelerated: Any) -> None:
        interaction = setting.interaction or tensordicts.EXPLORING
        if self.function is policy.obj and tensordicts.is_module(owner):
            if DETERMINISTIC in kwargs:
                interaction = tensordicts.GREEDY if kwargs.pop(DETERMINISTIC) else tensordicts.EXPLORING
            if self.outputs is None and self.initial_state is None and "action" in owner.out_keys:
                self.function = tensordicts.on_tensordicts(self.function)
                if interaction == tensordicts.EXPLORING and tensordicts.forgets_its_noise(owner):
                    setting.notices.tell(tensordicts.FORGOTTEN_NOISE)
        if kwargs:
            self.function = functools.partial(self.function, **kwargs)
        self.function = jax_arrays.with_fresh_keys(self.function, setting.keeps_own_streams, setting.notices)
        if tensordicts.may_use_one(owner):
            self.function = tensordicts.interacting(self.function, interaction)
        if accelerated is not None:
            self._accelerate(policy, accelerated, setting)

    def _bind_sb3(self, policy: Policy, owner: Any, setting: Setting, accelerated: Any) -> None:
        network = uncompiled(owner.policy) if sb3.is_model(owner) else owner
        kwargs, traits = dict(policy.kwargs), sb3_traits(policy, owner)
        if sb3.MASKS not in kwargs | self.keywords and sb3.takes_masks(uncompiled(self.function)):
            self.keywords = {sb3.MASKS: Source(MASK, as_in_sb3=True)} | self.keywords
        if self.kind == "numpy" and self.initial_state is None and (initial_state := sb3.initial_state_of(network)):
            self.initial_state, self.outputs = initial_state, ("action", "state")
        if sb3.NORMALIZE not in kwargs and traits.was_trained_normalized:
            setting.notices.tell(sb3.UNNORMALIZED)
        normalizer = kwargs.pop(sb3.NORMALIZE, None)
        noisy = sb3.noise_owners(network) if setting.draws_sde_noise and not kwargs.get(DETERMINISTIC) else []
        if accelerated is not None and self.kind == "numpy":
            self.function = functools.partial(sb3_in_torch.predict, network)
            self._use_tensors(network)
        if noisy:
            self.function = functools.partial(sb3.with_noise, self.function, noisy)
        self._bind(policy, owner, kwargs, setting, accelerated)
        if noisy:
            self.function = self.exploring = sb3.Exploring(
                self.function, noisy, traits.sde_sample_freq, self.accelerator is not None
            )
        if normalizer is not None and normalizer is not False:
            self.function = sb3.normalizing(self.function, normalizer, self.to_obs)

    def _use_tensors(self, owner: Any) -> None:
        import torch

        modules = [owner] if is_module(owner) else [v for v in getattr(owner, "__dict__", {}).values() if is_module(v)]
        tensors = (t for module in modules for group in (module.parameters, module.buffers) for t in group())
        sample = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
        every, device, from_numpy = self.kind == "act", sample.device, torch.from_numpy
        dtype = torch.float32 if every else sample.dtype

        move = torch.Tensor.to if device.type == "cpu" else devices.to_device

        def to_input(array: Any) -> Any:
            return move(from_numpy(array), device, dtype if array.dtype.kind == "f" else None)

        def to_obs(array: Any) -> Any:
            if not isinstance(array, np.ndarray):
                return array  # text, and scalars of a variable-size item
            return move(from_numpy(array), device, dtype if every or array.dtype.kind == "f" else None)

        self.takes_tensors, self.is_on_cpu = True, device.type == "cpu"
        self.to_input, self.to_obs = to_input, to_obs
        self.to_state = from_numpy if self.is_on_cpu else lambda array: move(from_numpy(array), device)

    def _accelerate(self, policy: Policy, accelerated: Any, setting: Setting) -> None:
        """From here on `function` takes arrays as they are, and its outputs have their names."""
        from mprunner.acceleration.accelerator import Accelerator
        from mprunner.acceleration.tracer import PolicyTracer

        assert self._loaded is not None
        kept = {} if self._followed is None else self._followed[0].accelerators
        key = setting.interaction, setting.draws_sde_noise
        if key not in kept:
            function = functools.partial(_with_names, self.function, self.outputs) if self.outputs else self.function
            tracer = PolicyTracer(function, (self.to_obs, self.to_state, self.to_input), policy, self._loaded)
            kept[key] = Accelerator(tracer, accelerated.rng if accelerated.is_copy else None, setting.notices)
        self.function = self.accelerator = kept[key]
        self.to_obs = self.to_state = self.to_input = as_it_is
        self.takes_tensors, self.outputs = False, None


def as_it_is(array: Any) -> Any:
    return array


def _with_names(function: Callable[..., Any], names: tuple[str | None, ...], /, *args: Any, **kwargs: Any) -> Any:
    return named_outputs(function(*args, **kwargs), names)


def named_outputs(output: Any, names: tuple[str | None, ...]) -> dict[str, Any]:
    if not isinstance(output, tuple | list) or len(output) != len(names):
        raise SpaceMismatch(f"policy: expected a tuple of {len(names)} for outputs={names}, found {describe(output)}")
    return {name: value for name, value in zip(names, output, strict=True) if name is not None}
