"""Copies chosen rows out of a buffer. The caller holds its lock."""

from __future__ import annotations

from typing import Any

import numpy as np

from mprunner.replay.links import Links
from mprunner.replay.sample import Sample, Sequences, new_sample
from mprunner.replay.store import Store
from mprunner.spaces.casting import as_array, describe


def numbers_at(links: Links, index: Any) -> np.ndarray:
    """The numbers of the rows that are now at `index`."""
    array = as_array(index)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"index: expected integers, such as sample.index, found {describe(array)}")
    array, (tail, head, holes) = array.astype(np.int64), links.span
    numbers: np.ndarray = np.asarray((array - tail) % links.capacity + tail)
    is_empty = (array < 0) | (array >= links.capacity) | (numbers >= head)
    if holes:
        is_empty |= links.hole.take(numbers % links.rows.size)
    if is_empty.any():
        raise IndexError(
            f"index: there is no transition at {array[is_empty].flat[0]}. Expected places that a sample or a fill has "
            f"named, from 0 to {links.capacity - 1}"
        )
    return numbers


def transitions(store: Store, numbers: np.ndarray, n_step: int, gamma: float) -> Sample:
    """`numbers` has at least one axis."""
    rows, links, join = store.rows, store.links, store.observations.join
    slots = numbers % rows.size
    last, reward, discount = links.follow(slots, n_step, gamma)
    obs, next_obs, terminated = join(links.obs(slots)), join(links.next_obs(last)), rows.terminated.take(last)
    action = store.actions.join([column.take(slots, 0) for column in rows.actions])
    discount[terminated] = 0
    fields = obs, action, reward, next_obs, terminated, discount, numbers % links.capacity
    sample = new_sample(fields, store.key, numbers)
    if store.extras.names:
        sample.extras = store.extras.take(slots)
    return sample


def sequences(store: Store, numbers: np.ndarray) -> Sequences:
    rows, links, join = store.rows, store.links, store.observations.join
    slots = numbers % rows.size
    terminated, truncated = rows.terminated.take(slots), rows.truncated.take(slots)
    return Sequences(
        obs=join(links.obs(slots)),
        action=store.actions.join([column.take(slots, 0) for column in rows.actions]),
        reward=rows.reward.take(slots),
        next_obs=join(links.next_obs(slots)),
        terminated=terminated,
        truncated=truncated,
        done=terminated | truncated,
        first=rows.first.take(slots),
        valid=np.ones(slots.shape, bool),
        extras=store.extras.take(slots),
        index=numbers % links.capacity,
    )
