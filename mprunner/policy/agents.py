"""Calling one shared policy, or a dict of policies, for the agents of a multi-agent env."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from mprunner import tree
from mprunner.envs.agents import MASK, agents_in, sample
from mprunner.envs.casting import as_array
from mprunner.envs.spaces import Codec
from mprunner.policy.calling import Caller, Decide, Decision, Policy, is_random
from mprunner.policy.hidden import batch_axes
from mprunner.shm import Columns


def make_caller(policy: Policy, observations: Codec, actions: Codec) -> Caller:
    agents = agents_in(observations.space)
    if agents is not None:
        return AgentsCaller(policy, observations, actions, agents)
    if isinstance(policy.obj, dict):
        raise TypeError("policy: a dict of policies is for the agents of a PettingZoo env; a list is by runner")
    return Caller(policy, observations, actions)


@dataclass
class _Squad:
    """Agents with one policy and like spaces, which share one call."""

    policy: Any
    observations: Codec
    actions: Codec
    agents: list[Any]
    caller: Caller | None  # None for "random"
    axes: Any = None  # of a recurrent policy's state


class AgentsCaller(Caller):
    """A batch holds the agents that act: the first agent's envs, then the second's, and so on."""

    def __init__(self, policy: Policy, observations: Codec, actions: Codec, agents: tuple[Any, ...]) -> None:
        given = policy.obj if isinstance(policy.obj, dict) else dict.fromkeys(agents, policy)
        if given.keys() != set(agents):
            raise ValueError(f"policy: expected one for each of the agents {list(agents)}, found {list(given)}")
        self._observations, self._actions, self._agents = observations, actions, agents
        self._squads: list[_Squad] = []
        for agent in agents:
            codecs = Codec(observations.space["obs"][agent], "obs"), Codec(actions.space[agent], "action")  # type: ignore[index]
            self._enlist(agent, given[agent], *codecs)
        self.to_input = lambda array: array
        self.initial_state = self._initial_state if any(squad.axes is not None for squad in self._squads) else None

    def _enlist(self, agent: Any, policy: Any, observations: Codec, actions: Codec) -> None:
        for squad in self._squads:
            if squad.policy is policy and squad.observations == observations and squad.actions.space == actions.space:
                squad.agents.append(agent)
                return
        caller = None if is_random(policy) else Caller(policy, observations, actions)
        axes = None if caller is None or caller.initial_state is None else batch_axes(caller)
        self._squads.append(_Squad(policy, observations, actions, [agent], caller, axes))

    def _initial_state(self, count: int) -> dict[Any, Any]:
        makers = {a: s.caller.initial_state for s in self._squads if s.caller for a in s.agents}
        return {agent: make(count) for agent, make in makers.items() if make is not None}

    def for_batches_of(self, count: int) -> Decide:
        return functools.partial(self, count=count)

    def __call__(self, obs: list[np.ndarray], count: int, *state: Any) -> Decision:
        joint = self._observations.join(obs)
        action = [np.zeros((count, *leaf.shape), leaf.dtype) for leaf in self._actions.leaves]
        by_agent, extras = self._actions.join(action), Columns()
        for squad in self._squads:
            alive = {agent: joint["alive"][:, self._agents.index(agent)] for agent in squad.agents}
            if any(rows.any() for rows in alive.values()):
                self._decide(squad, alive, joint["obs"], by_agent, extras, *state)
            if not squad.actions.fixed:
                _fill_in(squad, by_agent)
        return Decision(action, extras, *state)

    def _decide(
        self, squad: _Squad, alive: dict[Any, np.ndarray], obs: Any, action: Any, extras: Columns, state: Any = None
    ) -> None:
        """Write the squad's actions, extras and new state into those of all agents."""
        own = ([column[rows] for column in tree.leaves(obs[agent])] for agent, rows in alive.items())
        batch = [np.concatenate(same) for same in zip(*own, strict=True)]
        count, kept = len(batch[0]), {}
        if squad.caller is None:
            decision = _random(squad, batch)
        elif squad.axes is None:
            decision = squad.caller(batch, count)
        else:
            kept = {agent: _envs_first(squad.axes, state[agent]) for agent in alive}
            chosen = [tree.apply(lambda leaf, rows=rows: leaf[rows], kept[agent]) for agent, rows in alive.items()]
            joined = tree.apply(
                lambda axis, *same: np.moveaxis(np.concatenate(same), 0, axis).copy(), squad.axes, *chosen
            )
            decision = squad.caller(batch, count, tree.apply(squad.caller.to_input, joined))
        start = 0
        for agent, rows in alive.items():
            pairs = list(zip(tree.leaves(action[agent]), decision.action, strict=True))
            if kept:
                pairs += zip(
                    tree.leaves(kept[agent]), tree.leaves(_envs_first(squad.axes, decision.state)), strict=True
                )
            for key, value in decision.extras.items():
                column = extras["extras", agent, *key[1:]] = np.zeros((len(rows), *value.shape[1:]), value.dtype)
                pairs.append((column, value))
            stop = start + int(rows.sum())
            for column, value in pairs:
                column[rows] = value[start:stop]
            start = stop


def _envs_first(axes: Any, state: Any) -> Any:
    return tree.apply(lambda axis, leaf: np.moveaxis(as_array(leaf), axis, 0), axes, state)


def _sampler(squad: _Squad, seed: int) -> Any:
    space = copy.deepcopy(squad.actions.space)
    space.seed(seed)
    return space


def _random(squad: _Squad, batch: list[np.ndarray]) -> Decision:
    space, action = _sampler(squad, np.random.randint(2**31)), squad.actions.empty(len(batch[0]))
    for at, obs in enumerate(squad.observations.rows(batch)):
        squad.actions.write(action, at, sample(space, obs.get(MASK) if isinstance(obs, dict) else None))
    return Decision(action, {})


def _fill_in(squad: _Squad, action: Any) -> None:
    """A variable-size action has no zero, so agents that do not act get some fixed item."""
    blank = squad.actions.empty(1)
    squad.actions.write(blank, 0, _sampler(squad, 0).sample())
    for agent in squad.agents:
        for column, item in zip(tree.leaves(action[agent]), blank, strict=True):
            if column.dtype == object:
                column[column == 0] = item
