"""What a Stable-Baselines3 policy's `predict` does, with tensors throughout, so that it can be accelerated."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces

from mprunner.libraries import loaded_types
from mprunner.policy import sb3

_OWNERS_OF_PREDICT = (
    ("stable_baselines3.common.policies", "BasePolicy"),
    ("sb3_contrib.common.maskable.policies", "MaskableActorCriticPolicy"),
    ("sb3_contrib.common.recurrent.policies", "RecurrentActorCriticPolicy"),
)


def knows(policy: Any) -> bool:
    """Whether its `predict` is one of the library's."""
    known = [(owner.predict, owner.obs_to_tensor) for owner in loaded_types(*_OWNERS_OF_PREDICT)]
    return tuple(getattr(method, "__func__", None) for method in (policy.predict, policy.obs_to_tensor)) in known


def predict(
    policy: Any, obs: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False, **masks: Any
) -> tuple[Any, Any]:
    import torch

    policy.set_training_mode(False)
    space = policy.observation_space
    obs = (
        {key: _shaped(part, space[key]) for key, part in obs.items()} if isinstance(obs, dict) else _shaped(obs, space)
    )
    if sb3.initial_state_of(policy) is None:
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
    """A model has its images with the channels first, also if the env has them last."""
    from stable_baselines3.common.preprocessing import is_image_space

    if is_image_space(space) and obs.shape[-3:] != space.shape:
        obs = obs.movedim(-1, -3)
    if obs.shape[obs.ndim - len(space.shape) :] != space.shape or obs.ndim > len(space.shape) + 1:
        raise ValueError(f"policy: expected observations of shape {space.shape}, found a batch of {tuple(obs.shape)}")
    return obs.reshape(-1, *space.shape)
