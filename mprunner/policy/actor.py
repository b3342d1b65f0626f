"""Actors: where the stepping loop gets its actions. `engine.central_actor` has the one that asks the parent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from mprunner.envs.agents import MASK
from mprunner.envs.inputs import INPUTS, Source, nested
from mprunner.policy.caller import NO_INPUTS, Caller, Decide, Decision
from mprunner.policy.hidden import HiddenState
from mprunner.policy.hints import blame_policy
from mprunner.shm import Columns
from mprunner.spaces.codec import Codec


class Actor(Protocol):
    """Chooses the actions of a batch of envs.

    Asking and answering are two steps, so that several actors can ask before any of them waits.
    """

    sources: tuple[Source, ...]  # what it needs beside the observations

    def ask(self, obs: list[np.ndarray], starting: Any, inputs: Columns) -> None:
        """`obs` and `inputs` are the batch's columns, and `starting` the indices of the rows that begin an episode."""

    def answer(self) -> Decision:
        """The decision for the last `ask`. Its arrays are valid until the next."""


class RandomActor:
    """Ignores the observations. `sample` gives the columns of a batch of actions."""

    sources: tuple[Source, ...] = ()

    def __init__(self, sample: Callable[[], list[np.ndarray]]) -> None:
        self._sample = sample
        self._decision = Decision([], {})

    def ask(self, obs: list[np.ndarray], starting: Any, inputs: Columns) -> None:
        pass

    def answer(self) -> Decision:
        self._decision.action = self._sample()
        return self._decision


class LegalActor:
    """Like `RandomActor`, with a `sample` that takes a batch of masks."""

    sources: tuple[Source, ...] = (Source(MASK),)

    def __init__(self, sample: Callable[[Any], list[np.ndarray]], actions: Codec) -> None:
        self._sample, self._actions = sample, actions
        self._inputs = NO_INPUTS

    def ask(self, obs: list[np.ndarray], starting: Any, inputs: Columns) -> None:
        self._inputs = inputs

    def answer(self) -> Decision:
        return Decision(self._sample(nested(self._inputs, (INPUTS,), self._actions)[MASK]), {})


class LocalActor:
    """Calls a policy in this process on batches of `count` envs, whose hidden state it keeps from call to call."""

    def __init__(self, count: int, name: str) -> None:
        """`name` says in the policy's exceptions which envs these are."""
        self.hidden = HiddenState(count)
        self.idle: Any = ()  # the envs that do not really act. Their hidden state stays as it is
        self.sources: tuple[Source, ...] = ()
        self.plain_caller: Caller | None = None  # the call's policy, if it needs neither a state nor other inputs
        self._name = name
        self._question: tuple[list[np.ndarray], Any, Columns] = ([], (), NO_INPUTS)
        self._caller: Caller | None = None
        self._decide: Decide | None = None

    def use(self, caller: Caller, starting: Any) -> None:
        """Begin a call of `caller`. The envs in `starting` get its initial state."""
        self._caller = caller
        self._decide = None
        self.sources = caller.sources
        self.plain_caller = None if caller.initial_state or caller.sources else caller
        caller.begin()
        if caller.initial_state is not None:
            self.hidden.begin(caller, starting)
        elif self.hidden.nesting is not None:
            self.hidden.forget()

    def end(self) -> None:
        """Let go of the call's policy, whose weights may be large."""
        self._caller = self._decide = self.plain_caller = None
        if self.hidden.nesting is not None:
            self.hidden.settle()

    def ask(self, obs: list[np.ndarray], starting: Any, inputs: Columns) -> None:
        self._question = obs, starting, inputs

    def answer(self) -> Decision:
        caller, (obs, starting, inputs) = self._caller, self._question
        self._question = ([], (), NO_INPUTS)  # it may have views of a result, whose memory must not be kept
        assert caller is not None
        try:
            if self.plain_caller is not None:
                self._decide = self._decide or caller.for_batches_of(self.hidden.count)
                return self._decide(obs)
            if caller.initial_state is None:
                return caller(obs, self.hidden.count, inputs)
            return self.hidden.decide(caller, obs, starting, inputs, self.idle)
        except Exception as error:
            blame_policy(error, self._name)
            raise
