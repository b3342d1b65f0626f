"""Calling one shared policy, or a dict of policies, for the agents of a multi-agent env."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mprunner import tree
from mprunner.envs.agents import agents_in
from mprunner.envs.inputs import INPUTS
from mprunner.policy import parts
from mprunner.policy.binding import Setting
from mprunner.policy.caller import Caller
from mprunner.policy.calling import Policy, chunks_of, is_named
from mprunner.policy.hidden import StateForm
from mprunner.policy.mixtures import MARK, MixtureCaller, single_caller
from mprunner.policy.outputs import MEMBER, Decision
from mprunner.shm import Columns, Key
from mprunner.spaces.casting import fit
from mprunner.spaces.codec import Codec


def make_caller(policy: Policy, observations: Codec, actions: Codec, setting: Setting) -> Caller:
    agents = agents_in(observations.space)
    if agents is not None:
        given = policy.obj.values() if isinstance(policy.obj, dict) else ()
        if any(chunks_of(one) for one in (policy, *given) if not is_named(one)):
            raise TypeError("with_chunks: expected envs with one agent")
        return AgentsCaller(policy, observations, actions, setting, agents)
    if isinstance(policy.obj, dict):
        raise TypeError("policy: a dict of policies is for the agents of a PettingZoo env; a list is by runner")
    return single_caller(policy, observations, actions, setting)


@dataclass
class _AgentGroup:
    """Agents with one policy and like spaces, which share one call."""

    policy: Any
    observations: Codec
    actions: Codec
    agents: list[Any]
    caller: Caller | None  # None for "random" and "legal", which both obey an agent's mask
    form: StateForm | None = None  # of a recurrent policy's state


class AgentsCaller(parts.CallerOfParts):
    """Calls the policies of an env's agents. A batch holds those that act, agent after agent."""

    def __init__(
        self, policy: Policy, observations: Codec, actions: Codec, setting: Setting, agents: tuple[Any, ...]
    ) -> None:
        given = policy.obj if isinstance(policy.obj, dict) else dict.fromkeys(agents, policy)
        if given.keys() != set(agents):
            raise ValueError(f"policy: expected one for each of the agents {list(agents)}, found {list(given)}")
        super().__init__(actions)
        self._observations = observations
        self._agents = agents
        self._groups: list[_AgentGroup] = []
        for agent in agents:
            codecs = Codec(observations.space["obs"][agent], "obs"), Codec(actions.space[agent], "action")  # type: ignore[index]
            self._add_agent(agent, given[agent], *codecs, setting)
        self._callers = {agent: group.caller for group in self._groups if group.caller for agent in group.agents}
        self.sources = tuple(
            source._replace(agent=agent) for agent, caller in self._callers.items() for source in caller.sources
        )
        is_recurrent = any(caller.initial_state for caller in self._callers.values())
        self.initial_state = self._initial_state if is_recurrent else None
        self._teams: dict[int, list[tuple[Any, MixtureCaller]]] = {}  # the agents that share each mixture
        for agent, caller in self._callers.items():
            if isinstance(caller, MixtureCaller):
                self._teams.setdefault(id(given[agent]), []).append((agent, caller))
        self.has_mixture = bool(self._teams)

    def _add_agent(self, agent: Any, policy: Any, observations: Codec, actions: Codec, setting: Setting) -> None:
        for group in self._groups:
            if group.policy is policy and group.observations == observations and group.actions.space == actions.space:
                group.agents.append(agent)
                return
        caller = None if is_named(policy) else single_caller(policy, observations, actions, setting, agent)
        self._groups.append(_AgentGroup(policy, observations, actions, [agent], caller))

    def _initial_state(self, count: int) -> dict[Any, Any]:
        return {agent: caller.new_state(count) for agent, caller in self._callers.items() if caller.initial_state}

    def begin(self) -> None:
        for group in self._groups:
            if group.caller is not None:
                group.caller.begin()
                group.form = StateForm(group.caller) if group.caller.initial_state else None

    def call(self, obs: list[np.ndarray], state: tuple[Any, ...], inputs: Columns) -> Decision:
        """Return the decision of all agents, whose parts have been checked already."""
        count = len(obs[0])
        joint = self._observations.join(obs)
        decision = Decision(self.actions.zeros(count), {}, *state)
        by_agent = self.actions.join(decision.action)
        for team in self._teams.values():
            _draw_for(team, decision.state)
        for group in self._groups:
            alive = {agent: joint["alive"][:, self._agents.index(agent)] for agent in group.agents}
            if any(rows.any() for rows in alive.values()):
                _spread(group, alive, _decide(group, alive, joint["obs"], inputs, decision.state), by_agent, decision)
            if not group.actions.fixed:
                _fill_in(group, by_agent)
        return decision


def _draw_for(team: list[tuple[Any, MixtureCaller]], state: dict[Any, Any]) -> None:
    """Give the agents that share a mixture the same member in each env."""
    first, chooser = team[0]
    drawn = chooser.choose(state[first])
    for agent, caller in team:
        for name in (MEMBER, MARK):
            state[agent][name][...] = state[first][name]
        caller.start(state[agent], drawn)


def _decide(group: _AgentGroup, alive: dict[Any, np.ndarray], obs: Any, inputs: Columns, state: Any) -> Decision:
    """Return the group's decision for the rows `alive` of each of its agents."""
    own = ([column[rows] for column in tree.leaves(obs[agent])] for agent, rows in alive.items())
    batch = [np.concatenate(same) for same in zip(*own, strict=True)]
    if group.caller is None:
        return parts.at_random(group.observations, group.actions, batch)
    pieces: dict[Key, list[np.ndarray]] = {}
    for agent, rows in alive.items():
        for key, column in inputs.items():
            if key[1] == agent:
                pieces.setdefault((INPUTS, *key[2:]), []).append(column[rows])
    joined, form = {key: np.concatenate(same) for key, same in pieces.items()}, group.form
    leaves = []
    if form is not None:
        chosen = ([leaf[rows] for leaf in parts.envs_first(form, state[agent])] for agent, rows in alive.items())
        leaves = [np.concatenate(same) for same in zip(*chosen, strict=True)]
    return parts.decide(group.caller, form, batch, leaves, joined, sum(map(len, alive.values())))


def _spread(group: _AgentGroup, alive: dict[Any, np.ndarray], own: Decision, action: Any, whole: Decision) -> None:
    """Write a group's actions, extras and new state into those of all agents."""
    start = 0
    for agent, rows in alive.items():
        stop = start + int(rows.sum())
        pairs = list(zip(tree.leaves(action[agent]), own.action, strict=True))
        for key, value in own.extras.items():
            column = whole.extras["extras", agent, *key[1:]] = np.zeros((len(rows), *value.shape[1:]), value.dtype)
            pairs.append((column, value))
        for column, value in pairs:
            column[rows] = value[start:stop]
        if group.form is not None:
            kept, new = parts.envs_first(group.form, whole.state[agent]), parts.envs_first(group.form, own.state)
            for leaf, value in zip(kept, new, strict=True):
                leaf[rows] = fit(value[start:stop], (stop - start, *leaf.shape[1:]), leaf.dtype, "the policy's state")
        start = stop


def _fill_in(group: _AgentGroup, action: Any) -> None:
    """Give agents that do not act some fixed item, since an action of variable size has no zero."""
    blank = group.actions.empty(1)
    group.actions.write(blank, 0, parts.sampler(group.actions, 0).sample())
    for agent in group.agents:
        for column, item in zip(tree.leaves(action[agent]), blank, strict=True):
            if column.dtype == object:
                column[column == 0] = item
