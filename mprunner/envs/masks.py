"""Reads action masks from envs, brings them into the form that policies get, and samples actions under them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from mprunner.envs import wrapper_attrs, wrappers
from mprunner.envs.adapter import first_answer
from mprunner.envs.agents import MASK
from mprunner.errors import SpaceMismatch
from mprunner.spaces.casting import as_array, mismatch

METHOD = "action_masks"
_BOOL = np.dtype(bool)


def called_on(env: Any) -> Any:
    """Return the mask from `action_masks` on the outermost layer that has it, or `...` if no layer has.

    This searches the wrappers. A caller that asks on every step uses `method_of`.
    """
    method = wrapper_attrs.get_attribute(env, METHOD, ...)
    return method() if callable(method) else method


def method_of(env: Any) -> Callable[[], Any]:
    """Return a function that gives what `called_on(env)` gives, without searching the wrappers each time.

    The function stays right through steps and resets, also if a wrapper replaces the env inside it, and through the
    loading of a checkpoint. Call this again after `set_attr` or `call`, which may give an outer layer the method.
    """
    owner, links = _find_owner(env)

    def mask() -> Any:
        nonlocal owner, links
        if links.can_change and links.have_changed():
            owner, links = _find_owner(env)
        method = getattr(owner, METHOD, ...)
        if method is ...:  # no layer has it as its own, but a `__getattr__` or a later reset may supply it
            return called_on(env)
        return method() if callable(method) else method

    return mask


def _find_owner(env: Any) -> tuple[Any, wrappers.Links]:
    """Return the outermost layer that has the method, and the links that lead there. The layer is None if none has."""
    chain = wrappers.holders(env)
    for depth, layer in enumerate(chain, 1):
        if wrapper_attrs.has_own(layer, METHOD):
            return layer, wrappers.Links(chain[:depth])
    return None, wrappers.Links([])


def method_of_single_envs(env: Any) -> Callable[[], Any] | None:
    """Return a function that gives the mask of each env inside a vector env, or None if it cannot reach them."""
    core = getattr(env, "unwrapped", env)
    method: Callable[[], Any] | None = first_answer(lambda adapter: adapter.forwarded_method(core, METHOD))
    return method


def as_bools(mask: Any, space: spaces.Space[Any]) -> Any:
    """Return a private copy of one env's mask, with True for what is legal. A dict stays a dict.

    The parts of a MultiDiscrete or Tuple space lie end to end, and each bit of a MultiBinary one has
    an entry for 0 and one for 1. That is the form which sb3-contrib uses.
    """
    if type(mask) is not np.ndarray:
        if isinstance(mask, Mapping):
            parts = space.spaces if isinstance(space, spaces.Dict) else {}
            return {key: as_bools(part, parts.get(key, space)) for key, part in mask.items() if part is not None}
        if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
            return _joined(mask, space)
        mask = as_array(mask)
    if mask.dtype.kind not in "biuf" or not mask.ndim:
        raise mismatch(MASK, "an array of 0 and 1", mask)
    if isinstance(space, spaces.MultiBinary) and mask.shape == space.shape:  # Gymnasium's 0, 1, or 2 for either
        return np.stack([mask != 1, mask != 0], -1).ravel()
    legal = mask.astype(_BOOL)
    if mask.dtype != _BOOL and np.count_nonzero(legal != mask):
        raise SpaceMismatch(f"{MASK}: expected 1 for a legal action and 0 for another, found {mask[legal != mask][0]}")
    if isinstance(space, spaces.Discrete) and legal.shape != (space.n,):
        if legal.size != space.n:
            raise mismatch(MASK, f"an entry for each of the {space.n} actions", mask)
        return legal.ravel()
    return legal


def _joined(masks: tuple[Any, ...] | list[Any], space: spaces.Space[Any]) -> np.ndarray:
    if isinstance(space, spaces.Tuple) and len(masks) == len(space):
        pairs = zip(masks, space.spaces, strict=True)
        parts = [np.ones(_size(part), bool) if mask is None else as_bools(mask, part) for mask, part in pairs]
    else:
        parts = [as_bools(mask, spaces.Space()) for mask in masks]
    if not all(isinstance(part, np.ndarray) for part in parts):
        raise mismatch(MASK, "arrays of 0 and 1", masks)
    joined = np.concatenate([part.ravel() for part in parts])
    return as_bools(joined, space) if isinstance(space, spaces.Discrete) else joined


def _size(space: spaces.Space[Any]) -> int:
    """Return how many entries a mask has for `space`."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum())
    if isinstance(space, spaces.MultiBinary):
        return 2 * math.prod(space.shape)
    return sum(map(_size, space.spaces)) if isinstance(space, spaces.Tuple) else 0


def all_legal(space: spaces.Space[Any]) -> np.ndarray:
    """Return the mask that allows every action of `space`."""
    return np.ones(_size(space), bool)


def sample(space: spaces.Space[Any], legal: Any) -> Any:
    """Draw one of the actions that `legal`, a mask from `as_bools`, allows."""
    return space.sample(mask=_for_gymnasium(legal, space))


def _for_gymnasium(legal: Any, space: spaces.Space[Any]) -> Any:
    if isinstance(space, spaces.Dict) and isinstance(legal, dict) and legal.keys() <= space.keys():
        return {key: _for_gymnasium(legal[key], part) if key in legal else None for key, part in space.items()}
    if not isinstance(legal, np.ndarray) or legal.size != _size(space):
        raise mismatch(MASK, f"an entry for each choice of {space}", legal)
    if isinstance(space, spaces.Tuple):
        pieces = _split(legal, [_size(part) for part in space.spaces])
        return tuple(map(_for_gymnasium, pieces, space.spaces))
    if isinstance(space, spaces.Discrete):
        return _with_a_choice(legal)
    if isinstance(space, spaces.MultiDiscrete):
        return _nested(list(map(_with_a_choice, _split(legal, space.nvec.ravel().tolist()))), space.shape)
    if isinstance(space, spaces.MultiBinary):
        zero, one = np.stack([_with_a_choice(pair) for pair in legal.reshape(-1, 2)]).T
        return (one + one * zero).reshape(space.shape)
    return None


def _split(legal: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    return np.split(legal.ravel(), np.cumsum(sizes)[:-1])


def _with_a_choice(legal: np.ndarray) -> np.ndarray:
    if not np.count_nonzero(legal):  # Gymnasium would give the first action
        raise SpaceMismatch(f"{MASK}: expected at least one legal action, found none")
    return legal.astype(np.int8)


def _nested(parts: list[np.ndarray], shape: tuple[int, ...]) -> Any:
    if not shape:
        return parts[0]
    size = len(parts) // shape[0]
    return tuple(_nested(parts[at : at + size], shape[1:]) for at in range(0, len(parts), size))
