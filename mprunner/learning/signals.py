"""A rollout's rewards and flags as plain numpy, whether it holds arrays or tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from mprunner.results import Rollout
from mprunner.spaces.casting import is_tensor


class Signals(NamedTuple):
    """Each `[steps, n_envs]`."""

    reward: np.ndarray
    terminated: np.ndarray
    done: np.ndarray
    first: np.ndarray
    valid: np.ndarray


def signals_of(batch: Rollout) -> Signals:
    if not isinstance(batch, Rollout):
        raise TypeError(f"batch: expected a Rollout, from rollout() or stream(), found {type(batch).__name__}")
    if batch.alive is not None:
        raise TypeError(f"batch: expected one agent's, found the agents {list(batch.alive)}; pass batch.agent(name)")
    signals = Signals(*(as_numpy(getattr(batch, name)) for name in Signals._fields))
    if signals.done.ndim != 2:
        raise ValueError(f"batch: expected [steps, n_envs], found {signals.done.shape}; call flat() afterwards")
    return signals


def as_numpy(value: Any) -> np.ndarray:
    if not is_tensor(value):
        return np.asarray(value)
    tensor = value.detach().cpu()
    narrow = tensor.is_floating_point() and tensor.element_size() < 4  # numpy has no bfloat16
    return np.asarray((tensor.float() if narrow else tensor).numpy())


def like(model: Any, array: np.ndarray) -> Any:
    """`array` as what `model` is: an array, or a tensor on its device. In its dtype, or float32 for integers."""
    if is_tensor(model):
        return (model if model.is_floating_point() else model.float()).new_tensor(array)
    dtype = np.asarray(model).dtype
    return array.astype(dtype if dtype.kind == "f" else np.float32)
