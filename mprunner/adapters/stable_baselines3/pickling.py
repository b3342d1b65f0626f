"""Leaves behind the parts of a model that acting does not need."""

from __future__ import annotations

import copyreg
from typing import Any

import torch
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

from mprunner.adapters.torch.policies import uncompiled
from mprunner.policy.calling import Policy, eager
from mprunner.policy.structure import PicklingAdapter, Reducer, SerializedPolicy, with_attributes

_LAST_ANSWER = ("distribution", "distributions", "gaussian_actions", "_latent_sde")  # each forward pass sets these
_OF_ENVS = ("venv", "class_attributes", "returns")  # a `VecNormalize` has these
_PACKAGES = ("stable_baselines3.", "sb3_contrib.")


class ModelPickling(PicklingAdapter):
    priority = 2

    def reducer(self, root: Any) -> Reducer:
        return _ModelReducer(isinstance(root, Policy) and isinstance(uncompiled(eager(root).obj), BasePolicy))


class _ModelReducer(Reducer):
    def __init__(self, is_model: bool) -> None:
        self._is_model = is_model

    def reduce(self, obj: Any, policy: SerializedPolicy) -> Any:
        if self._is_model and isinstance(obj, torch.optim.Optimizer):  # which a model keeps inside its policy
            policy.left_out.append(obj)
            return type(None), ()
        if issubclass(type(obj), Distribution) and type(obj).__module__.startswith(_PACKAGES):
            return _without_last_answer(obj)
        if isinstance(obj, VecNormalize) and type(obj).__getstate__ is VecNormalize.__getstate__:
            return _without_envs(obj, policy)
        return None


def _without_last_answer(distribution: Any) -> Any:
    """Leave behind what a distribution has kept of the last forward pass, which would make the policy look changed."""
    # The arrays of gSDE's noise stay, since `predict` acts by them.
    kept = {name: None if name in _LAST_ANSWER else value for name, value in vars(distribution).items()}
    return with_attributes((object.__new__, (type(distribution),)), kept)


def _without_envs(normalizer: VecNormalize, policy: SerializedPolicy) -> Any:
    """Pickle a `VecNormalize` as its `__getstate__` does, which fails for one that has been loaded without an env."""
    policy.left_out += [vars(normalizer)[name] for name in _OF_ENVS if name in vars(normalizer)]
    state = {name: value for name, value in vars(normalizer).items() if name not in _OF_ENVS}
    return copyreg.__newobj__, (type(normalizer),), state  # type: ignore[attr-defined]
