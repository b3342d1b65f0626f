"""Gives a model the observations that its `VecNormalize` would, also under a `VecFrameStack`."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from mprunner import tree
from mprunner.envs.inputs import Source
from mprunner.policy.adapter import Call, Converters, Function
from mprunner.spaces.casting import as_array, describe

KEYWORD = "vec_normalize"
MISSING = (
    "policy: this model was trained under VecNormalize, and would misread the envs' own observations. Pass its "
    f"statistics:\n    Policy(model, {KEYWORD}=pickle.load(file))\n"
    f"If your envs normalise by themselves, or only rewards were normalised, pass {KEYWORD}=False."
)
TRACES = ("_last_obs", "_last_original_obs", "buffer_size")  # a model's attributes that tell how it was trained
_AGE = "steps_of_stack"  # the keyword for the steps of the episode so far

_Shapes = dict[str | None, tuple[int, ...]]
"""Of one frame, by its key. The key of a Box is None."""


@dataclass
class Normalizer:
    """The part of a `VecNormalize` that normalises observations."""

    scales: dict[str | None, tuple[np.ndarray, np.ndarray]]  # mean and deviation, by key; None for a Box
    clip: float

    def normalize_obs(self, obs: Any) -> Any:
        if isinstance(obs, dict):
            return obs | {key: self._normalize(obs[key], key) for key in self.scales}
        return self._normalize(obs, None)

    def _normalize(self, obs: np.ndarray, key: str | None) -> Any:
        mean, deviation = self.scales[key]
        return np.clip((obs - mean) / deviation, -self.clip, self.clip).astype(np.float32)


def statistics_of(saved: Mapping[str, Any]) -> Normalizer:
    """Return what normalises as the `VecNormalize` with these attributes does."""
    moments = saved["obs_rms"] if saved["norm_obs"] else {}
    by_key = moments if isinstance(moments, dict) else {None: moments}
    scales = {key: (one.mean, np.sqrt(one.var + saved["epsilon"])) for key, one in by_key.items()}
    return Normalizer(scales, saved["clip_obs"])


def was_trained_normalized(saved: Mapping[str, Any]) -> bool:
    """Tell whether a model's attributes prove that it was trained under a `VecNormalize`.

    An on-policy model notes its env's own observation only then. An off-policy one always notes one: under a
    `VecNormalize` the source of its last observation, and otherwise the observation before the last.
    """
    seen, raw = saved.get("_last_obs"), saved.get("_last_original_obs")
    if raw is None:
        return False
    if "buffer_size" not in saved:
        return True
    if seen is None:
        return False
    space = saved["observation_space"]
    parts = [(space[key], seen[key], raw[key]) for key in seen] if isinstance(seen, dict) else [(space, seen, raw)]
    return any(_is_normalized(*part) for part in parts if isinstance(part[0], spaces.Box))


def _is_normalized(space: spaces.Box, seen: np.ndarray, raw: np.ndarray) -> bool:
    """Tell whether `seen` differs from `raw` in a way that no step of an env explains.

    Leaving the space is not enough. Many envs leave theirs, and `VecFrameStack` gives its bounds in the wrong order.
    """
    if seen.dtype != np.float32 or np.isin(seen[seen != 0], raw).any():  # a step may keep values, as a stack does
        return False
    if seen.shape != raw.shape or raw.dtype == space.dtype != seen.dtype:
        return True
    is_padded = not seen.all()  # as a stack is when its episode begins
    is_inside = [((space.low <= obs) & (obs <= space.high)).all() for obs in (raw, seen)]
    return is_inside == [True, False] and not is_padded


def was_trained_without(saved: Mapping[str, Any]) -> bool:
    """Tell whether a model's attributes prove that it was trained without a `VecNormalize`."""
    return saved.get("_last_obs") is not None and saved.get("_last_original_obs") is None and "buffer_size" not in saved


def add_normalizer(call: Call, normalizer: Any, space: Any, in_graph: bool) -> None:
    """Have `call` normalise its observations. `space` is the model's. With `in_graph`, torch does that."""
    if normalizer is None or normalizer is False:
        return
    if not callable(getattr(type(normalizer), "normalize_obs", None)):
        raise TypeError(f"{KEYWORD}: expected a VecNormalize or False, found {describe(normalizer)}")
    plain = statistics_of(vars(normalizer)) if isinstance(normalizer, VecNormalize) else normalizer
    shapes = {key: mean.shape for key, (mean, _) in plain.scales.items()} if isinstance(plain, Normalizer) else {}
    sizes = [(math.prod((space if key is None else space[key]).shape), math.prod(shapes[key])) for key in shapes]
    count = max((whole // frame for whole, frame in sizes if frame), default=1)
    if count > 1:
        call.keywords = call.keywords | {_AGE: Source("episode_step")}
    if in_graph:
        if not isinstance(normalizer, Normalizer) and type(normalizer) is not VecNormalize:
            raise TypeError(f"save: expected a plain VecNormalize, found {describe(normalizer)}")
        call.function = functools.partial(_normalizing_in_torch, call.function, plain, count)
        return
    normalize = functools.partial(_normalize_frames, normalizer, shapes, count) if count > 1 else None
    call.preparations.append(functools.partial(_normalizing, normalizer, normalize))


def _normalizing(normalizer: Any, normalize_frames: Any, function: Function, converters: Converters) -> Function:
    def call(obs: Any, /, *args: Any, **kwargs: Any) -> Any:
        obs = tree.apply(as_array, obs)
        if normalize_frames is None:
            obs = normalizer.normalize_obs(obs)
        else:
            obs = normalize_frames(obs, _required(kwargs.pop(_AGE, None)))
        return function(tree.apply(converters.obs, obs), *args, **kwargs)

    return call


def _normalizing_in_torch(
    function: Function, normalizer: Normalizer, count: int, obs: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Do what `_normalizing` and `_normalize_frames` do, on tensors."""
    parts = dict(obs) if isinstance(obs, dict) else {None: obs}
    steps = _required(kwargs.pop(_AGE, None)) if count > 1 else 0
    for key, scales in normalizer.scales.items():
        mean, deviation = map(torch.tensor, scales)
        axis = _axis_of_frames(parts[key].shape[1:], mean.shape, count) if count > 1 else 0
        frames = [
            ((one - mean) / deviation).clamp(-normalizer.clip, normalizer.clip).float()
            for one in parts[key].chunk(count, axis)
        ]
        for age, frame in enumerate(reversed(frames[:-1]), 1):
            frame[steps < age] = 0
        parts[key] = torch.cat(frames, axis)
    return function(parts if isinstance(obs, dict) else parts[None], *args, **kwargs)


def _required(steps: Any) -> Any:
    if steps is None:
        raise TypeError(f"policy: a model with stacked frames needs each env's steps in its episode, as {_AGE}=")
    return steps


def _normalize_frames(normalizer: Any, shapes: _Shapes, count: int, obs: Any, steps: Any) -> Any:
    """Normalise each frame of a stack. Those from before the episode become zeros, as Stable-Baselines3 pads them."""
    parts = obs if isinstance(obs, dict) else {None: obs}
    axes = {key: _axis_of_frames(parts[key].shape[1:], shape, count) for key, shape in shapes.items()}
    frames = {key: np.split(parts[key], count, axis) for key, axis in axes.items()}
    for number in range(count):
        raw = {key: some[number] for key, some in frames.items()}
        done = normalizer.normalize_obs(raw) if isinstance(obs, dict) else {None: normalizer.normalize_obs(raw[None])}
        for key, some in frames.items():
            some[number] = done[key]
            some[number][as_array(steps) < count - 1 - number] = 0
    joined = {key: np.concatenate(frames[key], axis) for key, axis in axes.items()}
    return obs | joined if isinstance(obs, dict) else joined[None]


def _axis_of_frames(shape: tuple[int, ...], frame: tuple[int, ...], count: int) -> int:
    """Return the axis of a batch along which its frames lie end to end."""
    if shape == (*frame[:-1], count * frame[-1]):
        return -1
    if shape == (count * frame[0], *frame[1:]):
        return 1
    raise ValueError(
        f"policy: the model was trained on a stack of {count} frames of shape {frame}, so expected those end to end, "
        f"found the shape {shape}. Wrap the env in FrameStackObservation, and then in FlattenObservation"
    )
