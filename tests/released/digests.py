"""A digest of any result: its nesting, dtypes, shapes and bits."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch

from mprunner import Ragged

# Only the fields that the release had, so that a new field changes no digest.
FIELDS = {
    "Rollout": "obs action reward next_obs terminated truncated done first valid extras info version initial_state "
    "last_obs final_obs alive episode_returns episode_lengths episode_envs episode_steps",
    "History": "obs action reward next_obs done terminated truncated first extras info alive",
    "Episode": "obs action reward terminated truncated seed options total_reward extras info alive",
    "EpisodeStats": "episode_returns episode_lengths episode_envs episode_steps",
    "Evaluation": "returns lengths seeds",
    "Sample": "obs action reward next_obs terminated discount index",
}


def plain(value):
    if (names := FIELDS.get(type(value).__name__)) is not None:
        return {name: plain(getattr(value, name)) for name in names.split()}
    if isinstance(value, Ragged):
        return ["ragged", value.shape, plain(value.values), plain(value.offsets)]
    if isinstance(value, torch.Tensor):
        return ["tensor", plain(value.detach().numpy())]
    if isinstance(value, Mapping):
        return {key: plain(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return [value.dtype.str, value.shape, plain(value.tolist()) if value.dtype == object else value.tobytes()]
    assert value is None or isinstance(value, int | float | str | bytes), value
    return value


def digest(value):
    return hashlib.blake2b(repr(plain(value)).encode(), digest_size=8).hexdigest()
