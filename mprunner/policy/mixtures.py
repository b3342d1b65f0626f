"""`MixtureCaller`: draws a member of a `Mixture` for each episode, and has each member answer for its own envs.

The choice is a part of the recurrent state, so it lasts across calls and lies in checkpoints. Members whose states
have the same shapes share one entry of that state.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import random
from typing import Any

import numpy as np

from mprunner.envs import masks
from mprunner.envs.agents import MASK
from mprunner.envs.inputs import INPUTS, Source, nested, rows_of
from mprunner.errors import SpaceMismatch
from mprunner.policy import parts
from mprunner.policy.binding import Setting
from mprunner.policy.caller import Caller
from mprunner.policy.calling import LEGAL, LiveMembers, Mixture, Policy, chunks_of
from mprunner.policy.hidden import StateForm
from mprunner.policy.outputs import MEMBER, Decision
from mprunner.policy.pools import FrozenMember, Pool, divide
from mprunner.results.extras import EXTRAS, GIVEN
from mprunner.shm import Columns
from mprunner.spaces.casting import fit
from mprunner.spaces.codec import Codec

MARK = "mark"


def single_caller(policy: Policy, observations: Codec, actions: Codec, setting: Setting, agent: Any = None) -> Caller:
    """Return the caller of one policy or one mixture, for an env or for an `agent` and those like it."""
    if isinstance(policy.obj, LiveMembers):
        pool, live = setting.pools[policy.obj.pool], list(policy.obj.policies)
    elif isinstance(policy.obj, Mixture):
        given, pool = divide(policy.obj)
        pool, live = setting.load_pool(pool), list(map(Policy, given))
    else:
        if setting.callers is None:
            return Caller(policy, observations, actions, setting)
        if (id(policy), agent) not in setting.callers:
            setting.callers[id(policy), agent] = policy, Caller(policy, observations, actions, setting)
        return setting.callers[id(policy), agent][1]  # type: ignore[no-any-return]
    if setting.callers is None or isinstance(policy.obj, Mixture):
        setting = setting._replace(callers={})
    members = [
        _Member(live[one] if type(one) is int else one, observations, actions, setting, agent) for one in pool.members
    ]
    return MixtureCaller(pool, members, actions)


class _Member:
    """One member, bound to the spaces of an env or an agent."""

    def __init__(self, policy: Any, observations: Codec, actions: Codec, setting: Setting, agent: Any) -> None:
        self._observations, self._actions = observations, actions
        self._frozen = policy if isinstance(policy, FrozenMember) else None
        self._in_place = contextlib.nullcontext if self._frozen is None else self._frozen.in_place
        self._obeys_obs = agent is not None  # as an agent's random actions do
        self._has_begun = False
        self.caller: Caller | None = None
        self.form: StateForm | None = None
        self.entry = ""  # of the mixture's state
        self.sources: tuple[Source, ...] = (Source(MASK),) if policy == LEGAL and agent is None else ()
        if isinstance(policy, str):
            return
        if self._frozen is not None:
            loaded, callers = self._frozen.replica.loaded, self._frozen.callers
            assert loaded is not None
            policy, setting = loaded.policy, Setting(self._frozen.replica.interaction, loaded=loaded, callers=callers)
        assert setting.callers is not None
        if (key := (id(policy), agent, "member")) not in setting.callers:
            with self._in_place():
                setting.callers[key] = _bound(policy, observations, actions, setting, agent)
        self.caller, self.form, self.entry = setting.callers[key]
        assert self.caller is not None
        self.sources = self.caller.sources

    def begin(self) -> None:
        self._has_begun = False

    def initial_leaves(self, count: int) -> list[np.ndarray]:
        """Return the initial state of a recurrent member, with the envs first."""
        assert self.caller is not None and self.form is not None
        with self._in_place():
            return [leaf.copy() for leaf in parts.envs_first(self.form, self.caller.new_state(count))]

    def decide(self, obs: list[np.ndarray], state: list[np.ndarray], inputs: Columns, most: int) -> Decision:
        if self.caller is None and self._obeys_obs:
            return parts.at_random(self._observations, self._actions, obs)
        if self.caller is None:
            return self._sample(obs, inputs)
        if self._frozen is not None:
            self._frozen.draw_seeds()
        with self._in_place():
            if not self._has_begun:
                self._has_begun = True
                self.caller.begin()
            return parts.decide(self.caller, self.form, obs, state, inputs, most)

    def _sample(self, obs: list[np.ndarray], inputs: Columns) -> Decision:
        count, space = len(obs[0]), parts.sampler(self._actions, np.random.randint(2**31))
        legal = rows_of(nested(inputs, (INPUTS,), self._actions)[MASK], count) if self.sources else None
        action = self._actions.empty(count)
        for at in range(count):
            self._actions.write(action, at, space.sample() if legal is None else masks.sample(space, legal[at]))
        return Decision(action, {})


def _bound(policy: Policy, observations: Codec, actions: Codec, setting: Setting, agent: Any) -> tuple[Any, ...]:
    """Return a member's caller, the form of its state, and the name of that in the mixture's."""
    if isinstance(policy.obj, dict | Mixture | LiveMembers) or chunks_of(policy):
        raise TypeError("Mixture: expected members that are no dict by agent and no Mixture, and have no chunks")
    caller = single_caller(policy, observations, actions, setting, agent)
    if caller.initial_state is None:
        return caller, None, ""
    form = StateForm(caller)
    leaves = parts.envs_first(form, caller.new_state(2))
    return caller, form, " ".join(f"{leaf.dtype}{list(leaf.shape[1:])}" for leaf in leaves)


class MixtureCaller(parts.CallerOfParts):
    """Calls the members of one pool. Its state has each env's `member`, which is -1 until that has been drawn."""

    has_mixture = True

    def __init__(self, pool: Pool, members: list[_Member], actions: Codec) -> None:
        super().__init__(actions)
        self._members = members
        self._bounds = list(itertools.accumulate(pool.weights))
        self._marks = np.array([*pool.marks, 0])  # the last is for -1
        self._most_rows = 0
        self.initial_state = self._initial_state
        self.sources = tuple({source.name: source for member in members for source in member.sources}.values())
        self._examples = {member.entry: member for member in reversed(members) if member.form is not None}
        self._blanks: dict[str, list[np.ndarray]] = {}

    def _initial_state(self, count: int) -> dict[str, Any]:
        state: dict[str, Any] = {MEMBER: np.full(count, -1), MARK: np.zeros(count, np.int64)}
        for entry in sorted(self._examples):
            if entry not in self._blanks:
                self._blanks[entry] = self._examples[entry].initial_leaves(1)
            state[entry] = tuple(np.zeros((count, *leaf.shape[1:]), leaf.dtype) for leaf in self._blanks[entry])
        return state

    def begin(self) -> None:
        for member in self._members:
            member.begin()

    def pad_to(self, rows: int, state_axes: list[int]) -> None:
        self._most_rows = rows

    def choose(self, state: dict[str, Any]) -> list[int]:
        """Give each env its member in `state`, and return the envs for which that is a new draw.

        An episode follows its member to another place in the list. If that has left, the one in its place takes over.
        """
        chosen, marks, count, drawn = state[MEMBER], state[MARK], len(self._members), []
        for env in ((chosen < 0) | (chosen >= count) | (self._marks[np.minimum(chosen, count)] != marks)).nonzero()[0]:
            places = (self._marks[:count] == marks[env]).nonzero()[0]
            if chosen[env] >= 0 and len(places):
                chosen[env] = places[0]
            elif not 0 <= chosen[env] < count:
                chosen[env] = bisect.bisect(self._bounds, random.random() * self._bounds[-1], hi=count - 1)
                drawn.append(env)
            marks[env] = self._marks[chosen[env]]
        return drawn

    def start(self, state: dict[str, Any], envs: list[int]) -> None:
        """Give `envs` the initial states of the members that they have drawn."""
        for env in envs:
            if (member := self._members[state[MEMBER][env]]).form is not None:
                for leaf, initial in zip(state[member.entry], member.initial_leaves(1), strict=True):
                    leaf[env] = initial[0]

    def call(self, obs: list[np.ndarray], state: tuple[Any, ...], inputs: Columns) -> Decision:
        """Return the decision of all members, whose parts have been checked already."""
        (own,), count = state, len(obs[0])
        self.start(own, self.choose(own))
        chosen = own[MEMBER]
        whole = Decision(self.actions.empty(count), {(EXTRAS, MEMBER): chosen.copy()}, own)
        for index in sorted(set(chosen.tolist())):
            member, rows = self._members[index], (chosen == index).nonzero()[0]
            kept = own.get(member.entry, ())
            some = [column[rows] for column in obs], [leaf[rows] for leaf in kept]
            part = member.decide(*some, {key: column[rows] for key, column in inputs.items()}, self._most_rows or count)
            _spread(part, rows, whole)
            if member.form is not None:
                for leaf, new in zip(kept, parts.envs_first(member.form, part.state), strict=True):
                    leaf[rows] = fit(new, (len(rows), *leaf.shape[1:]), leaf.dtype, "the policy's state")
        return whole


def _spread(part: Decision, rows: np.ndarray, whole: Decision) -> None:
    """Write one member's actions and extras into those of all, and note which rows have each extra."""
    for column, values in zip(whole.action, part.action, strict=True):
        column[rows] = values
    if (EXTRAS, MEMBER) in part.extras:
        raise SpaceMismatch(f"policy: in a Mixture the output {MEMBER!r} is taken, so give yours another name")
    for key, values in part.extras.items():
        if key not in whole.extras:
            whole.extras[key] = np.zeros((len(whole.action[0]), *values.shape[1:]), values.dtype)
            whole.extras[(*key, GIVEN)] = np.zeros(len(whole.action[0]), bool)
        whole.extras[(*key, GIVEN)][rows] = True
        column = whole.extras[key]
        if (column.dtype, column.shape[1:]) != (values.dtype, values.shape[1:]):
            kinds = [f"{one.dtype}{one.shape[1:]}" for one in (column, values)]
            raise SpaceMismatch(f"the output {key[-1]!r}: expected one dtype and shape from all members, found {kinds}")
        column[rows] = values
