"""`Policy`, and the other things that a call takes as its policy."""

from __future__ import annotations

import copy
import functools
import math
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from mprunner import arguments, libraries
from mprunner.envs.inputs import INFO, checked_source
from mprunner.policy.adapter import PolicyAdapter, adapter_for, parameters_of, target_of
from mprunner.shm import Lease, Segment

RANDOM, LEGAL = "random", "legal"
DETERMINISTIC = "deterministic"


class Policy:
    """Wraps a policy, to say which method to call, with which arguments, and what its outputs mean.

    Args:
        obj: Anything that is a policy by itself, such as a function, a torch module or a dict of policies by agent.
            With `method`, any object that has that method.
        method: The name of the method to call. The kind of `obj` still decides whether the method gets tensors or
            arrays.
        outputs: A name for each part of a returned tuple, with None for a part to drop. Exactly one name must be
            "action". A recurrent policy has "state" too, and the other parts are stored in a result's `extras`.
        **kwargs: Keyword arguments for each call of the policy. With a Stable-Baselines3 model, `vec_normalize` is the
            `VecNormalize` to apply to the observations, or False to apply none.

    Raises:
        TypeError: `obj` cannot act, or has no such method.
        ValueError: `outputs` does not name "action" exactly once.
    """

    inputs: Mapping[str, str] = types.MappingProxyType({})  # the source of each keyword
    chunks: int | None = None  # how many actions of each plan are played
    _traits: Any = None

    def __init__(
        self, obj: Any, method: str | None = None, *, outputs: Sequence[str | None] | None = None, **kwargs: Any
    ) -> None:
        if isinstance(obj, Policy):
            vars(self).update(vars(obj))
            if self.inputs.keys() & kwargs.keys():
                self.inputs = {keyword: source for keyword, source in self.inputs.items() if keyword not in kwargs}
            obj, method, outputs, kwargs = obj.obj, method or obj.method, outputs or obj.outputs, obj.kwargs | kwargs
        for adapter in libraries.adapters(PolicyAdapter):
            if (parts := adapter.take_apart(obj)) is not None:
                obj, self._traits = parts
        passes_to_members = isinstance(obj, Mixture) and (method or outputs or kwargs)
        if passes_to_members and any(isinstance(one, Snapshot) for one in obj.policies):
            raise TypeError("Policy: a Snapshot is frozen, so give each member of the Mixture its arguments")
        if passes_to_members or is_by_agent(obj):  # agents that share a policy still do
            obj = for_each_part(obj, functools.partial(Policy, method=method, outputs=outputs, **kwargs))
            method, outputs, kwargs = None, None, {}
        if outputs is not None and (isinstance(outputs, str) or list(outputs).count("action") != 1):
            raise ValueError(
                f'outputs: expected names with one "action", such as ("action", "value"), found {outputs!r}'
            )
        self.obj: Any = obj
        self.method: str | None = method
        self.outputs: tuple[str | None, ...] | None = None if outputs is None else tuple(outputs)
        self.kwargs: dict[str, Any] = kwargs
        if not (isinstance(obj, dict | Mixture | LiveMembers) or callable(target_of(self)[0])):
            expected = 'a callable, an object with act(), "random" or "legal"'
            expected = f"an object with a method {method!r}" if method else expected
            hint = (
                '. Its act is no method. If that is the policy, pass Policy(obj, "act")' if hasattr(obj, "act") else ""
            )
            if isinstance(obj, Snapshot):
                hint = ". A Snapshot is a call's whole policy, or a member of a Mixture, as in Mixture([snapshot])"
            raise TypeError(f"policy: expected {expected}, found {obj!r:.80}{hint}")

    @property
    def traits(self) -> Any:
        """What an adapter has kept of the object that `obj` was taken from, such as a model's settings, or None."""
        return self._traits

    def with_inputs(self, *sources: str, **keywords: str) -> Policy:
        """Return a policy that gets further inputs as keyword arguments, each batched like the observation.

        `with_inputs("prev_action", mask="action_mask")` gives the call `policy(obs, prev_action=..., mask=...)`.
        Results store what the policy was given in `inputs`, by source. These are the sources:

        - "first" is a bool that says whether the observation begins an episode.
        - "prev_action" and "prev_reward" come from the step before, and are zeros at an episode's start.
        - "env_id" and "episode_step" are the env's index and the number of steps of its episode so far, as int64.
        - "env_state" is what the env's `state()` returns.
        - "agent_id" is the agent's place in `possible_agents`, as int64.
        - "action_mask" is True for each legal action.
        - "info.KEY" is the entry KEY of the info that came with the observation.

        Args:
            *sources: Sources to pass under their own names. The keyword of "info.KEY" is KEY.
            **keywords: Sources to pass under other names, as `keyword="source"`.

        Raises:
            ValueError: A source is unknown, or a keyword is already taken.
            TypeError: The policy has no parameter for a keyword.
        """
        pairs = [(checked_source(source).removeprefix(INFO), source) for source in sources]
        pairs += [(keyword, checked_source(source)) for keyword, source in keywords.items()]
        extended = copy.copy(self)
        if is_by_agent(self.obj) or isinstance(self.obj, Mixture):
            extended.obj = for_each_part(self.obj, lambda part: Policy(part).with_inputs(*sources, **keywords))
            return extended
        extended.inputs = dict(self.inputs)
        for keyword, source in pairs:
            if keyword in self.kwargs or extended.inputs.setdefault(keyword, source) != source:
                raise ValueError(f"with_inputs: the keyword {keyword!r} is taken, so name another for {source!r}")
        _require_parameters(eager(self), [keyword for keyword, _ in pairs])
        return extended

    def with_chunks(self, length: int) -> Policy:
        """Return a policy that plans several actions at once, and is asked again only when an env needs a new plan.

        The wrapped policy must return actions of `[B, H, ...]`, where B counts the envs that need a plan. A reset drops
        the rest of a plan. The policy's other outputs are stored with each action of their plan, and
        `extras["plan_step"]` counts these actions from 0.

        Args:
            length: How many actions of each plan are played, at most H.

        Raises:
            TypeError: The policy is a `Mixture`.
        """
        if isinstance(self.obj, Mixture):
            raise TypeError("with_chunks: a Mixture cannot have chunks")
        planning = copy.copy(self)
        planning.chunks = arguments.integer("with_chunks", length)
        return planning

    def __repr__(self) -> str:
        return f"Policy({type(self.obj).__name__}, {self.method!r})"


class Mixture:
    """A policy that draws one of its members for each env when an episode begins.

    A result's `extras["member"]` has the index of the member that acted. By itself a mixture is a population. In a dict
    by agent it is a pool of opponents, and agents that share a mixture share each draw.

    Both arguments are kept as attributes, which you may change between calls. A running episode keeps its member as
    long as that member is still in the list.

    Args:
        policies: The members. Each member is a policy, a `Snapshot`, "random" or "legal". Adding a snapshot later costs
            the least.
        weights: How likely each member is, relative to the other members. By default all are equally likely.

    Raises:
        ValueError: There is no member, or the weights are not one finite number of at least 0 for each member, or all
            weights are 0.
    """

    def __init__(self, policies: Iterable[Any], weights: Iterable[float] | None = None) -> None:
        if isinstance(policies, str | Mapping) or not isinstance(policies, Iterable):
            raise TypeError(f"policies: expected a list of policies, found {policies!r:.80}")
        self.policies: Any = list(policies)
        self.weights: Any = None if weights is None else list(weights)
        self.checked_weights()

    def checked_weights(self) -> tuple[float, ...]:
        """Return a weight for each member, or raise `ValueError` if no member can be drawn with these weights."""
        weights = tuple(map(float, [1] * len(self.policies) if self.weights is None else self.weights))
        if not self.policies:
            raise ValueError("Mixture: expected at least one policy")
        if len(weights) != len(self.policies):
            raise ValueError(
                f"weights: expected one for each of the {len(self.policies)} policies, found {len(weights)}"
            )
        if min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise ValueError(f"weights: expected finite numbers of at least 0, and not all 0, found {weights!r:.80}")
        return weights

    def __repr__(self) -> str:
        return f"Mixture({len(self.policies)} policies)"


@dataclass(eq=False)
class LiveMembers:
    """Stands for a `Mixture` in a published policy. `pools` explains that."""

    policies: tuple[Policy, ...]
    pool: int  # its number among the policy's


class Contents(NamedTuple):
    """Where a snapshot lies. `shipping` explains the columns of its lease."""

    structure_id: int  # the same for snapshots that differ only in their weights
    lease: Lease
    segment: Segment  # that of the lease, which another runner's workers would have to be sent


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A policy that `MultiEpisodeRunner.publish` has frozen.

    Pass a snapshot as a call's policy, or as a member of a `Mixture`. The runner then need not check the policy for
    changes on each call. A snapshot lives in this process's shared memory, so it cannot be pickled.

    Attributes:
        version: The number of changes of policy that the runner had seen when it made the snapshot.
    """

    version: int
    _contents: Contents = field(repr=False)
    _pools: tuple[Any, ...] = field(default=(), repr=False)  # of its mixtures
    _without_pools: Snapshot | None = field(default=None, repr=False)  # which keeps its memory from being used again

    def __reduce__(self) -> Any:
        raise TypeError("a Snapshot lives in this process's shared memory; pickle the policy instead")


def contents_of(snapshot: Snapshot) -> Contents:
    """Return where a snapshot lies."""
    return snapshot._contents


def pools_of(snapshot: Snapshot) -> tuple[Any, ...]:
    """Return the `Pool` of each of a snapshot's mixtures."""
    return snapshot._pools


class StandIn:
    """The base of what `accelerate` returns, which acts in the place of `policy`."""

    adapter: ClassVar[PolicyAdapter]  # which calls it
    policy: Policy
    is_copy: bool  # whether it is a worker's, which draws its noise from a generator of its own


def stand_in(policy: Policy) -> StandIn | None:
    """Return the accelerated object through which `policy` acts, if it has one."""
    return policy.obj if isinstance(policy.obj, StandIn) and policy.method is None else None


def eager(policy: Policy) -> Policy:
    """Return the policy that an accelerated one stands for, with the arguments of both. Any other stays as it is."""
    if (outer := stand_in(policy)) is None:
        return policy
    if not (policy.kwargs or policy.inputs or policy.outputs):
        return outer.policy
    return Policy(outer.policy, outputs=policy.outputs, **policy.kwargs).with_inputs(**policy.inputs)


def chunks_of(policy: Policy) -> int | None:
    """Return what `with_chunks` was given, before `accelerate` or after it."""
    outer = stand_in(policy)
    return policy.chunks or (None if outer is None else outer.policy.chunks)


def is_by_runner(policy: Any) -> bool:
    """Tell whether `policy` is a list with a policy for each runner. A sequence that can act is one policy."""
    return arguments.is_list(policy) and not (callable(policy) or hasattr(type(policy), "act"))


def is_by_agent(obj: Any) -> bool:
    """Tell whether `obj` is a dict with a policy for each agent. A dict that can be called is one policy."""
    return isinstance(obj, dict) and not callable(obj)


def is_wholly_accelerated(policy: Policy) -> bool:
    """Tell whether `policy` is accelerated, or for a dict whether all of its parts are."""
    if is_by_agent(policy.obj):
        return all(is_named(one) or is_wholly_accelerated(one) for one in policy.obj.values())
    if isinstance(policy.obj, LiveMembers):
        return all(map(is_wholly_accelerated, policy.obj.policies))
    return stand_in(policy) is not None


def with_traits(policy: Policy, traits: Any) -> Policy:
    """Return a copy of `policy` with these `traits`, for a policy that has been loaded without its model."""
    changed = Policy(policy)
    changed._traits = traits
    return changed


def name_of(policy: Policy) -> str:
    """Return the name of a policy's class or function."""
    obj = policy.obj
    while type(obj) is functools.partial:
        obj = obj.func
    if isinstance(obj, LiveMembers):
        return Mixture.__name__
    if type(obj) is dict:
        return "/".join(sorted({name_of(one) for one in obj.values() if isinstance(one, Policy)}))
    return obj.__qualname__ if isinstance(obj, types.FunctionType | types.MethodType) else type(obj).__qualname__


def is_named(policy: Any) -> bool:
    """Tell whether `policy` is "random" or "legal", which sample the action space."""
    return isinstance(policy, str) and policy in (RANDOM, LEGAL)


def for_each_part(policies: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each policy of a list or dict. Named ones stay, and those that share a policy still do.

    Of a `Mixture` it changes the members that are no snapshots.
    """
    if isinstance(policies, Mixture):
        members = for_each_part(
            list(policies.policies), lambda one: one if isinstance(one, Snapshot) else function(one)
        )
        return Mixture(members, policies.weights)
    parts = policies.values() if isinstance(policies, dict) else policies
    distinct = {id(one): one for one in parts}
    changed = {key: one if is_named(one) else function(one) for key, one in distinct.items()}
    if isinstance(policies, dict):
        return {agent: changed[id(one)] for agent, one in policies.items()}
    return [changed[id(one)] for one in policies]


def with_keyword(policy: Any, keyword: str, value: Any) -> tuple[Any, bool]:
    """Return `policy` with `keyword=value` for each part that has such a parameter, and whether all parts have."""
    if isinstance(policy, list | tuple | dict):
        parts = policy.values() if isinstance(policy, dict) else policy
        distinct = {id(one): with_keyword(one, keyword, value) for one in parts}
        changed = [distinct[id(one)][0] for one in parts]
        everywhere = all(takes_it for _, takes_it in distinct.values())
        return dict(zip(policy, changed, strict=True)) if isinstance(policy, dict) else changed, everywhere
    if is_named(policy) or isinstance(policy, Snapshot):
        return policy, False
    if isinstance(mixture := policy.obj if isinstance(policy, Policy) else policy, Mixture):
        return for_each_part(mixture, lambda member: with_keyword(member, keyword, value)[0]), False
    if isinstance(policy, Policy) and isinstance(policy.obj, dict):
        return with_keyword(policy.obj, keyword, value)
    if isinstance(mixture, LiveMembers):
        members = tuple(Policy(with_keyword(member, keyword, value)[0]) for member in mixture.policies)
        return Policy(LiveMembers(members, mixture.pool)), False
    inner = eager(Policy(policy))
    takes_it = keyword in inner.kwargs or adapter_for(inner).takes_keyword(inner, keyword)
    return Policy(policy, **{keyword: value}) if takes_it else policy, takes_it


def _require_parameters(policy: Policy, keywords: list[str]) -> None:
    known = parameters_of(adapter_for(policy).signature_of(policy))
    if known is None or hasattr(target_of(policy)[0], "__wrapped__"):
        return
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        return
    for keyword in keywords:
        if keyword not in known:
            raise TypeError(
                f"with_inputs: expected one of the policy's parameters {list(known)}, found {keyword!r}. "
                'Name the parameter, as in with_inputs(mask="action_mask")'
            )
