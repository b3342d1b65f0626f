"""Actors: where the stepping loop gets its actions. `engine.central` has the one that asks the parent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from mprunner.envs.casting import blame
from mprunner.policy.calling import Caller, Decide, Decision
from mprunner.policy.hidden import HiddenState


class Actor(Protocol):
    """Chooses the actions of a batch of envs.

    Asking and answering are two steps, so that several actors can ask before any of them waits.
    """

    def ask(self, obs: list[np.ndarray], starting: Any) -> None:
        """`obs` are the batch's columns, and `starting` the indices of the rows that begin an episode."""

    def answer(self) -> Decision:
        """The decision for the last `ask`. Its arrays are valid until the next."""


class RandomActor:
    """Ignores the observations. `sample` gives the columns of a batch of actions."""

    def __init__(self, sample: Callable[[], list[np.ndarray]]) -> None:
        self._sample = sample
        self._decision = Decision([], {})

    def ask(self, obs: list[np.ndarray], starting: Any) -> None:
        pass

    def answer(self) -> Decision:
        self._decision.action = self._sample()
        return self._decision


class LocalActor:
    """Calls a policy in this process on batches of `count` envs, whose hidden state it keeps from call to call."""

    _decide: Decide

    def __init__(self, count: int, name: str) -> None:
        """`name` says in the policy's exceptions which envs these are."""
        self.hidden = HiddenState(count)
        self.rows: Any = ...  # the envs that really act. The hidden state of the others stays as it is
        self._name = name
        self._obs: list[np.ndarray] = []
        self._starting: Any = []
        self._caller: Caller | None = None
        self.stateless_caller: Caller | None = None  # the same, unless the policy is recurrent

    def use(self, caller: Caller, starting: Any) -> None:
        """Act with `caller` from now on. The envs in `starting` get its initial state."""
        self.hidden.begin(caller, starting)
        if caller is not self._caller:
            self._decide = caller.for_batches_of(self.hidden.count)
            self.stateless_caller = caller if caller.initial_state is None else None
            self._caller = caller

    def forget(self) -> None:
        """Drop the hidden state, because another kind of actor is about to move the envs."""
        self.hidden.begin(None, [])

    def ask(self, obs: list[np.ndarray], starting: Any) -> None:
        self._obs = obs
        self._starting = starting

    def answer(self) -> Decision:
        obs, self._obs = self._obs, []  # they may be views of a result, whose memory must not be kept
        try:
            if self.stateless_caller is not None:
                return self._decide(obs)
            assert self._caller is not None
            return self.hidden.decide(self._caller, obs, self._starting, self.rows)
        except Exception as error:
            blame(error, self._name)
            raise
