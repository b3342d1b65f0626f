"""A digest of any result: its nesting, dtypes, shapes and bits."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping

import numpy as np
import torch

from mprunner import Ragged

_FIRST = {
    "Rollout": "obs action reward next_obs terminated truncated done first valid extras info version initial_state "
    "last_obs final_obs alive episode_returns episode_lengths episode_envs episode_steps",
    "History": "obs action reward next_obs done terminated truncated first extras info alive",
    "Episode": "obs action reward terminated truncated seed options total_reward extras info alive",
    "EpisodeStats": "episode_returns episode_lengths episode_envs episode_steps",
    "Evaluation": "returns lengths seeds",
    "Sample": "obs action reward next_obs terminated discount index",
}
_ADDED = {
    "Rollout": "reset_info inputs final_state",
    "History": "reset_info inputs",
    "Episode": "reset_info inputs",
    "EpisodeStats": "index",
    "Evaluation": "info",
    "Sample": "extras weight",
    "Sequences": "obs action reward next_obs terminated truncated done first valid extras index",
}
FIELDS = {"867291a": _FIRST, "9c4c29f": {kind: f"{_FIRST.get(kind, '')} {more}" for kind, more in _ADDED.items()}}
"""For each release, the fields that its results had. A later field changes none of its digests."""

LATEST = list(FIELDS)[-1]


def _plain(value, fields):
    plain = functools.partial(_plain, fields=fields)
    if (names := fields.get(type(value).__name__)) is not None:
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
    if isinstance(value, Exception):
        return [type(value).__name__, plain(value.args)]
    if dataclasses.is_dataclass(value):
        return [plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
    assert value is None or isinstance(value, int | float | str | bytes), value
    return value


def digest(value, release=LATEST):
    return hashlib.blake2b(repr(_plain(value, FIELDS[release])).encode(), digest_size=8).hexdigest()
