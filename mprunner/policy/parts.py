"""Calling a policy on some rows of a batch, as is done for each agent's policy and for each member of a `Mixture`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from mprunner.envs.agents import MASK, sample
from mprunner.policy.caller import Caller
from mprunner.policy.hidden import StateForm
from mprunner.policy.outputs import Decision, OutputReader
from mprunner.shm import Columns
from mprunner.spaces.codec import Codec


class CallerOfParts(Caller):
    """The base of a caller that asks other callers. It returns a checked `Decision`, with a state of arrays."""

    def __init__(self, actions: Codec) -> None:
        self.actions = actions
        self.graph, self.reader = None, OutputReader(actions, None, False, False)

    def state_converter(self, like: Any) -> Callable[[np.ndarray], Any]:
        return np.asarray

    def read(self, output: Any, count: int) -> Decision:
        return output  # type: ignore[no-any-return]

    def form_of(self, output: Any, decision: Decision) -> None:
        return None


def decide(
    caller: Caller, form: StateForm | None, obs: list[np.ndarray], state: Any, inputs: Columns, most: int
) -> Decision:
    """Return a checked decision for a batch of at most `most` rows. `state` has leaves with the envs first."""
    caller.pad_to(most, form.axes if form else [])
    if form is None:
        return caller.read(caller.call(obs, (), inputs), len(obs[0]))
    parts = zip(form.converters, form.axes, state, strict=True)
    leaves = [convert(np.moveaxis(leaf, 0, axis).copy()) for convert, axis, leaf in parts]
    return caller.read(caller.call(obs, (form.join(leaves),), inputs), len(obs[0]))


def envs_first(form: StateForm, state: Any) -> list[np.ndarray]:
    """Return views of a state's leaves, with the envs first."""
    return [np.moveaxis(leaf, axis, 0) for leaf, axis in zip(form.arrays(state), form.axes, strict=True)]


def sampler(actions: Codec, seed: int) -> Any:
    """Return a seeded copy of the action space."""
    space = copy.deepcopy(actions.space)
    space.seed(seed)
    return space


def at_random(observations: Codec, actions: Codec, batch: list[np.ndarray]) -> Decision:
    """Return random actions, which obey any mask in the observations."""
    space, action = sampler(actions, np.random.randint(2**31)), actions.empty(len(batch[0]))
    for at, obs in enumerate(observations.rows(batch)):
        actions.write(action, at, sample(space, obs.get(MASK) if isinstance(obs, dict) else None))
    return Decision(action, {})
