"""Stable-Baselines3's saved models and normalisation statistics, as a policy."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mprunner import arguments, installing, tree
from mprunner.policy.calling import Policy, with_sb3_traits
from mprunner.policy.sb3 import Traits


def load(path: Path, action_space: Any, vecnormalize: str | None) -> Any:
    """The archive names its policy's class but not its algorithm, so only the policy is built."""
    data, weights, _ = installing.require("stable_baselines3.common.save_util", "sb3").load_from_zip_file(
        path, device="cpu", custom_objects=dict.fromkeys(("learning_rate", "lr_schedule", "clip_range"), 0.0)
    )
    if data["action_space"] != action_space:
        raise ValueError(f"--policy: expected the env's action space {action_space}, found {data['action_space']}")
    kwargs = {key: value for key, value in data["policy_kwargs"].items() if key != "device"}
    kwargs |= {"use_sde": True} if data.get("use_sde") else {}
    policy = data["policy_class"](data["observation_space"], data["action_space"], lambda _: 0.0, **kwargs)
    policy.load_state_dict(weights["policy"])
    policy.set_training_mode(False)
    normalizer = None if vecnormalize is None else _normalizer(Path(vecnormalize).expanduser())
    loaded = with_sb3_traits(Policy(policy, vec_normalize=normalizer), Traits(data.get("sde_sample_freq", -1)))
    if vecnormalize is None and data.get("_last_original_obs") is not None and _was_scaled(data):
        arguments.warn(
            f"--policy: {path} was trained under VecNormalize, and gets the env's observations as they are. "
            "To normalise them, add --vecnormalize FILE."
        )
    return loaded


def _was_scaled(data: dict[str, Any]) -> bool:
    """A model notes its last observation both as the env gave it and as it saw it."""
    pairs = zip(tree.leaves(data["_last_original_obs"]), tree.leaves(data["_last_obs"]), strict=False)
    return not all(np.array_equal(*pair) for pair in pairs)


def _normalizer(path: Path) -> Normalizer | None:
    try:
        saved = vars(pickle.loads(path.read_bytes()))
        if not saved["norm_obs"]:
            return None
        moments = saved["obs_rms"] if isinstance(saved["obs_rms"], dict) else {None: saved["obs_rms"]}
    except Exception as error:
        raise ValueError(f"--vecnormalize: expected a file from VecNormalize.save, found {path}: {error}") from error
    scales = {key: (one.mean, np.sqrt(one.var + saved["epsilon"])) for key, one in moments.items()}
    return Normalizer(scales, saved["clip_obs"])


@dataclass
class Normalizer:
    """Normalises observations for the policy alone, so that stored observations and returns stay the env's."""

    scales: dict[str | None, tuple[np.ndarray, np.ndarray]]  # mean and deviation, by key; None for a Box
    clip: float

    def normalize_obs(self, obs: Any) -> Any:
        if isinstance(obs, dict):
            return obs | {key: self._normalize(obs[key], key) for key in self.scales}
        return self._normalize(obs, None)

    def _normalize(self, obs: np.ndarray, key: str | None) -> Any:
        mean, deviation = self.scales[key]
        return np.clip((obs - mean) / deviation, -self.clip, self.clip).astype(np.float32)
