"""Whole episodes from remote envs, with one policy call for all that are ready."""

from __future__ import annotations

import contextlib
import copy
import heapq
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mprunner import seeds, tree
from mprunner.calls.episodes import Plan
from mprunner.envs.casting import as_reward
from mprunner.errors import SpaceMismatch
from mprunner.policy.calling import Caller, Decision, Policy, is_random
from mprunner.policy.memory import Memory
from mprunner.remote import wire
from mprunner.remote.carrier import Carrier
from mprunner.remote.env_protocol import CLOSED, RemoteStep
from mprunner.remote.router import Router
from mprunner.results import Episode
from mprunner.shm import Columns

_AHEAD = 64  # episodes for each client that may wait, finished, behind a slow one


def reset_command(seed: int | None, options: Any) -> list[bytes]:
    arrays: list[bytes] = []
    try:
        return wire.pack(["reset", wire.plain(seed, arrays), wire.plain(options, arrays)], *arrays)
    except TypeError as error:
        raise TypeError(f"seed and options: {error}") from None


@dataclass
class _Running:
    """An episode so far. `answers` starts with its reset."""

    index: int
    answers: list[RemoteStep] = field(default_factory=list)
    actions: list[list[np.ndarray]] = field(default_factory=list)
    extras: list[Columns] = field(default_factory=list)
    state: list[np.ndarray] = field(default_factory=list)


class Episodes:
    """Exactly `n` episodes are started, so short ones are not favoured."""

    def __init__(
        self, router: Router, policy: Any, n: int, seed: seeds.Seed, options: Any, timeout: float | None
    ) -> None:
        self._router, self._timeout, self._seeded = router, timeout, seed is not None
        self._plan = Plan.checked(n, seed, options, seeds.root_of(None, "seed"))
        self.count = self._plan.stop
        self._policy = None if is_random(policy) else Policy(policy)
        self._caller: Caller | None = None
        self._memories: dict[int, Memory] = {}  # by batch size
        self._samplers: dict[int, Any] = {}
        self._running: dict[int, _Running] = {}  # by client
        self._finished: dict[int, Episode] = {}
        self._abandoned: list[int] = []
        self._started = 0

    def wait_for(self, index: int) -> Episode:
        while index not in self._finished:
            if len(self._running) < len(self._router.peers):
                self._start(index)
            answers = self._router.collect(self._timeout)
            if not answers:
                raise TimeoutError(
                    f"episodes: no answer for {self._timeout:g} s from {len(self._router.peers)} connected clients, "
                    f"after {index} of {self.count} episodes"
                )
            self._act([client for client, answer in answers.items() if self._note(client, answer)])
        return self._finished.pop(index)

    def _start(self, awaited: int) -> None:
        router, fresh = self._router, []
        for client in [client for client in router.peers if client not in self._running and router.is_idle(client)]:
            if self._abandoned:
                index = heapq.heappop(self._abandoned)
            elif self._started < min(self.count, awaited + _AHEAD * len(router.peers)):
                index, self._started = self._started, self._started + 1
            else:
                break
            running, last = _Running(index), router.peers[client].last
            self._running[client] = running
            seed, options = self._reset_of(index)
            if last is not None and last.first and seed is None and options is None:
                running.answers.append(last)  # a real robot's reset is worth keeping
                fresh.append(client)
            else:
                router.command(client, "reset", reset_command(seed, options))
        self._act(fresh)

    def _reset_of(self, index: int) -> tuple[int | None, Any]:
        return self._plan.seed(index) if self._seeded else None, self._plan.options_of(index)

    def _note(self, client: int, answer: RemoteStep) -> bool:
        """Record an answer. Returns whether its episode needs an action."""
        running = self._running.get(client)
        if running is None:
            return False
        running.answers.append(answer)
        if answer.terminated or answer.truncated:
            self._finished[running.index] = self._finish(running)
        elif answer.state == CLOSED:
            heapq.heappush(self._abandoned, running.index)
        else:
            return True
        del self._running[client]
        self._samplers.pop(running.index, None)
        return False

    def _carriers(self) -> tuple[Carrier, Carrier]:
        observations, actions = self._router.carriers
        assert observations is not None and actions is not None
        return observations, actions

    def _act(self, clients: list[int]) -> None:
        if not clients:
            return
        batch = [self._running[client] for client in clients]
        decision, actions = self._sample(batch) if self._policy is None else self._decide(batch), self._carriers()[1]
        for row, (client, running) in enumerate(zip(clients, batch, strict=True)):
            action = [column[row : row + 1].copy() for column in decision.action]
            self._router.command(client, "step", wire.pack(["step"], *actions.write(action)))
            running.actions.append(action)
            running.extras.append({key: value[row].copy() for key, value in decision.extras.items()})

    def _sample(self, batch: list[_Running]) -> Decision:
        codec = self._carriers()[1].codec
        columns = codec.empty(len(batch))
        for row, running in enumerate(batch):
            if not running.actions:
                self._samplers[running.index] = copy.deepcopy(codec.space)
                self._samplers[running.index].seed(seeds.for_actions(self._plan.seed(running.index)))
            codec.write(columns, row, self._samplers[running.index].sample())
        return Decision(columns, {})

    def _decide(self, batch: list[_Running]) -> Decision:
        if self._caller is None:
            assert self._policy is not None
            self._caller = Caller(self._policy, *(carrier.codec for carrier in self._carriers()))
        obs = batch[0].answers[-1].obs
        if len(batch) > 1:
            obs = [np.concatenate(same) for same in zip(*(running.answers[-1].obs for running in batch), strict=True)]
        if self._caller.initial_state is None:
            return self._caller(obs, len(batch))
        if (memory := self._memories.get(len(batch))) is None:
            memory = self._memories[len(batch)] = Memory(len(batch))
            memory.begin(self._caller, [])
        for row, running in enumerate(batch):
            for leaf, kept in zip(memory.leaves, running.state, strict=False):
                leaf[row] = kept
        decision = memory.decide(self._caller, obs, [row for row, running in enumerate(batch) if not running.actions])
        for row, running in enumerate(batch):
            running.state = [leaf[row].copy() for leaf in memory.leaves]
        return decision

    def _finish(self, running: _Running) -> Episode:
        observations, actions = self._carriers()
        steps = running.answers[1:]
        total = sum(step.reward for step in steps)
        reported = steps[-1].info.get("episode")
        if isinstance(reported, dict) and "l" in reported and isinstance(reported.get("r"), int | float | np.ndarray):
            with contextlib.suppress(SpaceMismatch):
                total = as_reward(reported["r"])
        return Episode(
            observations.field([answer.obs for answer in running.answers]),
            actions.field(running.actions),
            np.array([step.reward for step in steps]),
            np.array([step.terminated for step in steps]),
            np.array([step.truncated for step in steps]),
            *self._reset_of(running.index),
            total,
            _stacked(running.extras),
        )


def _stacked(extras: list[Columns]) -> dict[str, Any]:
    kinds = [{key[1:]: (value.dtype, value.shape) for key, value in step.items()} for step in extras]
    for kind in kinds:
        if kind != kinds[0]:
            raise SpaceMismatch(f"the policy's extras: expected {kinds[0]} as on the first step, found {kind}")
    return tree.from_paths((key[1:], np.stack([step[key] for step in extras])) for key in extras[0])
