"""What Stable-Baselines3's own loops do around a policy: its LSTM's state, masks, gSDE's noise and `VecNormalize`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mprunner import tree
from mprunner.libraries import loaded_types
from mprunner.spaces.casting import as_array, describe

MASKS, NORMALIZE = "action_masks", "vec_normalize"
"""Keywords. The first is sb3-contrib's, and the second is ours."""

UNNORMALIZED = (
    "this model was trained under VecNormalize, and gets the envs' observations as they are. To normalise them, use\n"
    f"    policy = Policy(model, {NORMALIZE}=model.get_vec_normalize_env())\n"
    f"If your envs normalise by themselves, pass {NORMALIZE}=False."
)
_MATRICES = ("exploration_mat", "exploration_matrices")


def is_model(obj: Any) -> bool:
    return isinstance(obj, loaded_types(("stable_baselines3.common.base_class", "BaseAlgorithm")))


def is_policy(obj: Any) -> bool:
    return isinstance(obj, loaded_types(("stable_baselines3.common.policies", "BasePolicy")))


class Traits(NamedTuple):
    """What is kept of a model beside its policy."""

    sde_sample_freq: int = -1
    was_trained_normalized: bool = False


def traits_of(model: Any) -> Traits:
    normalizer = model.get_vec_normalize_env()
    return Traits(model.sde_sample_freq, normalizer is not None and bool(normalizer.norm_obs))


def takes_masks(function: Any) -> bool:
    return MASKS in inspect.signature(function.forward if is_policy(function) else function).parameters


def initial_state_of(policy: Any) -> Callable[[int], Any] | None:
    """That of `predict`, for a policy with an LSTM."""
    if not isinstance(policy, loaded_types(("sb3_contrib.common.recurrent.policies", "RecurrentActorCriticPolicy"))):
        return None
    layers, _, size = policy.lstm_hidden_state_shape
    return lambda count: (np.zeros((layers, count, size), np.float32), np.zeros((layers, count, size), np.float32))


def normalizing(function: Callable[..., Any], normalizer: Any, to_obs: Callable[[Any], Any]) -> Callable[..., Any]:
    if not callable(getattr(type(normalizer), "normalize_obs", None)):
        raise TypeError(f"{NORMALIZE}: expected a VecNormalize or False, found {describe(normalizer)}")
    return functools.partial(_call_normalized, function, normalizer, to_obs)


def _call_normalized(function: Any, normalizer: Any, to_obs: Any, obs: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(tree.apply(to_obs, normalizer.normalize_obs(tree.apply(as_array, obs))), *args, **kwargs)


def noise_owners(policy: Any) -> list[Any]:
    """The modules with gSDE's noise: an on-policy algorithm's policy, or an off-policy one's actor."""
    kinds = loaded_types(("stable_baselines3.common.distributions", "StateDependentNoiseDistribution"))
    return [module for module in policy.modules() if isinstance(vars(module).get("action_dist"), kinds)]


class Exploring:
    """Draws gSDE's noise for each env, at the start of a call and then every `period` steps.

    It calls `function`, which ends in `with_noise`. The policy keeps none of it, since other runners and its owner
    use that policy too.
    """

    def __init__(self, function: Callable[..., Any], owners: list[Any], period: int, as_arrays: bool) -> None:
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


def with_noise(function: Callable[..., Any], owners: list[Any], /, *args: Any, sde_noise: Any, **kwargs: Any) -> Any:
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
