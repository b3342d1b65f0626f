"""What Stable-Baselines3's own loops do around a policy: its LSTM's state, masks, gSDE's noise and `VecNormalize`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import Distribution, StateDependentNoiseDistribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space

from mprunner import tree
from mprunner.adapters.stable_baselines3 import normalizing
from mprunner.adapters.torch.policies import Tensors, uncompiled
from mprunner.envs.agents import MASK
from mprunner.envs.inputs import Source
from mprunner.libraries import loaded_types
from mprunner.policy.adapter import Call, Function, PolicyAdapter, adapter_for, calls_act, target_of
from mprunner.policy.binding import Setting
from mprunner.policy.calling import DETERMINISTIC, Policy
from mprunner.serialize.adapter import ObjectAdapter
from mprunner.spaces.casting import as_array

_MASKS = "action_masks"  # sb3-contrib's keyword
_MATRICES = ("exploration_mat", "exploration_matrices")
_MASKABLE = ("sb3_contrib.common.maskable.policies", "MaskableActorCriticPolicy")
_RECURRENT = ("sb3_contrib.common.recurrent.policies", "RecurrentActorCriticPolicy")


class Traits(NamedTuple):
    """The settings of a model that its policy does not hold. A `Policy` keeps them, so stored pickles name it."""

    sde_sample_freq: int = -1
    was_trained_normalized: bool = False
    normalizer: Any = None  # the `VecNormalize` that it holds


class ModelAdapter(PolicyAdapter):
    """A model or its policy, or a method of either. Without a method it acts through `predict`."""

    priority = 40

    def matches(self, policy: Policy) -> bool:
        return isinstance(uncompiled(target_of(policy)[1]), BaseAlgorithm | BasePolicy)

    def take_apart(self, obj: Any) -> tuple[Any, Traits] | None:
        return (obj.policy, _traits_of(obj)) if isinstance(obj, BaseAlgorithm) else None

    def bind(self, policy: Policy, setting: Setting) -> Call:
        predict, owner = _predict_of(policy), uncompiled(target_of(policy)[1])
        is_model = isinstance(owner, BaseAlgorithm)
        network = uncompiled(owner.policy) if is_model else owner
        traits = _traits_of(owner) if is_model else policy.traits or Traits()
        if predict is None:
            call = adapter_for(policy, after=self).bind(policy, setting)
        else:
            call = super().bind(policy, setting)
            call.function, call.outputs, call.prefers_bare_action = predict, call.outputs or ("action", None), True
        if not call.converters.gives_tensors and call.initial_state is None and _initial_state_of(network):
            call.initial_state, call.outputs = _initial_state_of(network), ("action", "state")
        if _MASKS not in call.kwargs | call.keywords and self.takes_keyword(policy, _MASKS):
            call.keywords = {_MASKS: Source(MASK, as_in_sb3=True)} | call.keywords
        if predict is not None and setting.is_traced:
            call.function, call.converters = functools.partial(_predict_in_torch, network), Tensors(network)
        if setting.draws_sde_noise and not call.kwargs.get(DETERMINISTIC):
            _add_noise(call, network, traits.sde_sample_freq, setting.is_traced)
        if normalizing.KEYWORD not in call.kwargs and traits.was_trained_normalized and traits.normalizer is None:
            raise ValueError(normalizing.MISSING)
        normalizer = call.kwargs.pop(normalizing.KEYWORD, traits.normalizer)
        normalizing.add_normalizer(call, normalizer, network.observation_space, setting.is_saved)
        return call

    def signature_of(self, policy: Policy) -> Any:
        return _predict_of(policy) or super().signature_of(policy)

    def require_tensors(self, policy: Policy) -> None:
        predict, owner = _predict_of(policy), uncompiled(target_of(policy)[1])
        if isinstance(owner, BaseAlgorithm) and not calls_act(policy):
            raise TypeError(
                "accelerate: expected a Stable-Baselines3 model, found one of its methods. Pass the model. A DQN is "
                "then greedy, so to let it explore, pass its predict without accelerate"
            )
        if predict is not None and not _has_the_librarys_predict(owner):
            raise TypeError(
                "accelerate: this policy cannot be accelerated, since it has a predict of its own, at "
                f"{inspect.getfile(predict)}:{predict.__code__.co_firstlineno}. "
                'Pass a method that takes tensors, such as Policy(model, "_predict")'
            )


class Distributions(ObjectAdapter):
    def scratch_types(self) -> tuple[type, ...]:
        return (Distribution,)


def _predict_of(policy: Policy) -> Any:
    """Return the method `predict` if the policy acts through that, and otherwise None."""
    if calls_act(policy):
        return None
    obj, method = policy.obj, policy.method
    # Naming the outputs of a compiled policy asks for its compiled `forward`.
    is_implied = method is None and (isinstance(obj, BasePolicy) or not policy.outputs)
    if isinstance(uncompiled(obj), BasePolicy) and (method == "predict" or is_implied):
        return obj.predict
    function, _ = target_of(policy)
    return function if getattr(function, "__name__", "") == "predict" else None


def _traits_of(model: BaseAlgorithm) -> Traits:
    normalizer = model.get_vec_normalize_env()
    if normalizer is None:
        return Traits(model.sde_sample_freq, normalizing.was_trained_normalized(vars(model)))
    return Traits(model.sde_sample_freq, bool(normalizer.norm_obs), normalizer if normalizer.norm_obs else None)


def _initial_state_of(policy: Any) -> Callable[[int], Any] | None:
    """For a policy with an LSTM, return what makes the initial state that its `predict` takes."""
    if not isinstance(policy, loaded_types(_RECURRENT)):
        return None
    layers, _, size = policy.lstm_hidden_state_shape
    return lambda count: (np.zeros((layers, count, size), np.float32), np.zeros((layers, count, size), np.float32))


def _add_noise(call: Call, network: Any, period: int, as_arrays: bool) -> None:
    """Have the call draw gSDE's noise, which an on-policy algorithm keeps in its policy and others in their actor."""
    modules = network.modules()
    owners = [one for one in modules if isinstance(vars(one).get("action_dist"), StateDependentNoiseDistribution)]
    if owners:
        call.function = functools.partial(_with_noise, call.function, owners)
        call.preparations.append(lambda inner, _: _Exploring(inner, owners, period, as_arrays))


class _Exploring:
    """Draws gSDE's noise for each env, at the start of a call and then every `period` steps.

    It calls `function`, which ends in `_with_noise`. The policy keeps none of it, since other runners and its owner
    use that policy too.
    """

    def __init__(self, function: Function, owners: list[Any], period: int, as_arrays: bool) -> None:
        self._function = function
        self._owners = owners
        self._period = period
        self._as_arrays = as_arrays
        self._noise: list[dict[str, Any]] = []
        self._steps = self._count = 0

    def begin(self) -> None:
        self._steps = self._count = 0

    def __call__(self, obs: Any, /, *args: Any, **kwargs: Any) -> Any:
        count = len(tree.leaves(obs)[0])
        if count != self._count or (self._period > 0 and self._steps % self._period == 0):
            with _keeping_own_noise(self._owners):
                for owner in self._owners:
                    owner.reset_noise(count)
                noise = [{name: getattr(owner.action_dist, name) for name in _MATRICES} for owner in self._owners]
            self._noise, self._count = tree.apply_with_lists(as_array, noise) if self._as_arrays else noise, count
        self._steps += 1
        return self._function(obs, *args, sde_noise=self._noise, **kwargs)


def _with_noise(function: Function, owners: list[Any], /, *args: Any, sde_noise: Any, **kwargs: Any) -> Any:
    with _keeping_own_noise(owners):
        for owner, noise in zip(owners, sde_noise, strict=True):
            vars(owner.action_dist).update(noise)
        return function(*args, **kwargs)


@contextlib.contextmanager
def _keeping_own_noise(owners: list[Any]) -> Iterator[None]:
    before = [{name: getattr(owner.action_dist, name) for name in ("weights_dist", *_MATRICES)} for owner in owners]
    try:
        yield
    finally:
        for owner, own in zip(owners, before, strict=True):
            vars(owner.action_dist).update(own)


def _has_the_librarys_predict(policy: Any) -> bool:
    known = [(owner.predict, owner.obs_to_tensor) for owner in (BasePolicy, *loaded_types(_MASKABLE, _RECURRENT))]
    return tuple(getattr(method, "__func__", None) for method in (policy.predict, policy.obs_to_tensor)) in known


def _predict_in_torch(
    policy: Any, obs: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False, **masks: Any
) -> tuple[Any, Any]:
    """Do what the library's `predict` does, with tensors throughout, so that it can be recorded as a graph."""
    policy.set_training_mode(False)
    space = policy.observation_space
    obs = (
        {key: _shaped(part, space[key]) for key, part in obs.items()} if isinstance(obs, dict) else _shaped(obs, space)
    )
    if _initial_state_of(policy) is None:
        action = policy._predict(obs, deterministic=deterministic, **masks)
    else:
        if episode_start is not None:  # `_predict` would branch on it
            state = [part * (1 - episode_start.float()).reshape(1, -1, 1) for part in state]
        state, none_starts = tuple(part.float() for part in state), torch.zeros(state[0].shape[1])
        action, state = policy._predict(obs, state, none_starts, deterministic=deterministic)
    action = action.reshape(-1, *policy.action_space.shape)
    if isinstance(policy.action_space, spaces.Box):
        low, high = torch.tensor(policy.action_space.low), torch.tensor(policy.action_space.high)
        action = low + 0.5 * (action + 1) * (high - low) if policy.squash_output else action.clamp(low, high)
    return action, state


def _shaped(obs: Any, space: Any) -> Any:
    """Give observations the model's shape. A model has its images with the channels first, whatever the env has."""
    if is_image_space(space) and obs.shape[-3:] != space.shape:
        obs = obs.movedim(-1, -3)
    if obs.shape[obs.ndim - len(space.shape) :] != space.shape or obs.ndim > len(space.shape) + 1:
        raise ValueError(f"policy: expected observations of shape {space.shape}, found a batch of {tuple(obs.shape)}")
    return obs.reshape(-1, *space.shape)
