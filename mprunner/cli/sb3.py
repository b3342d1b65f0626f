"""Stable-Baselines3's saved models and normalisation statistics, as a policy."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mprunner import arguments


def load(path: Path, action_space: Any, vecnormalize: str | None) -> Any:
    """The archive names its policy's class but not its algorithm, so only the policy is built."""
    data, weights, _ = arguments.require("stable_baselines3.common.save_util", "sb3").load_from_zip_file(
        path, device="cpu", custom_objects=dict.fromkeys(("learning_rate", "lr_schedule", "clip_range"), 0.0)
    )
    if data["action_space"] != action_space:
        raise ValueError(f"--policy: expected the env's action space {action_space}, found {data['action_space']}")
    kwargs = {key: value for key, value in data["policy_kwargs"].items() if key != "device"}
    kwargs |= {"use_sde": True} if data.get("use_sde") else {}
    policy = data["policy_class"](data["observation_space"], data["action_space"], lambda _: 0.0, **kwargs)
    if hasattr(policy, "lstm_actor"):
        raise TypeError(f"--policy: {path} is recurrent; wrap it as a policy with initial_state, in a file")
    policy.load_state_dict(weights["policy"])
    policy.set_training_mode(False)
    return policy if vecnormalize is None else _normalized(policy, Path(vecnormalize).expanduser())


def _normalized(policy: Any, path: Path) -> Any:
    try:
        saved = vars(pickle.loads(path.read_bytes()))
        if not saved["norm_obs"]:
            return policy
        moments = saved["obs_rms"] if isinstance(saved["obs_rms"], dict) else {None: saved["obs_rms"]}
    except Exception as error:
        raise ValueError(f"--vecnormalize: expected a file from VecNormalize.save, found {path}: {error}") from error
    scales = {key: (one.mean, np.sqrt(one.var + saved["epsilon"])) for key, one in moments.items()}
    return Normalized(policy, scales, saved["clip_obs"])


@dataclass
class Normalized:
    """Normalises observations for the policy alone, so that stored observations and returns stay the env's."""

    policy: Any
    scales: dict[str | None, tuple[np.ndarray, np.ndarray]]  # mean and deviation, by key; None for a Box
    clip: float

    def __call__(self, obs: Any, deterministic: bool = False) -> Any:
        if isinstance(obs, dict):
            obs = obs | {key: self._normalize(obs[key], key) for key in self.scales}
        else:
            obs = self._normalize(obs, None)
        return self.policy.predict(obs, deterministic=deterministic)[0]

    def _normalize(self, obs: np.ndarray, key: str | None) -> Any:
        mean, deviation = self.scales[key]
        return np.clip((obs - mean) / deviation, -self.clip, self.clip).astype(np.float32)
