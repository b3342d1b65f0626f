"""The results that the collecting calls return. Every array is a view of the memory that workers wrote."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Self

import numpy as np

from mprunner import tree
from mprunner.formats import old_results
from mprunner.infos.columns import join_infos
from mprunner.results.base import A, Result, first_shape, with_mapped
from mprunner.results.extras import join as join_extras
from mprunner.results.minibatch import Minibatch, checked_index, shuffled_indices
from mprunner.results.stamps import PlainStamp, Stamp
from mprunner.results.turns import Turns
from mprunner.spaces import ragged
from mprunner.spaces.casting import as_array
from mprunner.spaces.ragged import Ragged

if TYPE_CHECKING:
    from torch import Tensor
else:
    __getattr__ = old_results.former_name

_PER_STEP = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "done", "first", "valid")
_OPTIONAL = ("extras", "inputs", "info", "reset_info", "alive")
_STORED = ["_next_obs" if name == "next_obs" else name for name in _PER_STEP + _OPTIONAL]
_STATES = ("initial_state", "final_state")


@functools.singledispatch
def parts_of(data: object) -> Iterable[Any]:
    """Return the results that `data` consists of. `Dataset`, from a higher layer, registers here."""
    return (data,)


def numbers_text(value: Any, digits: int = 6) -> str:
    """Return a number, or a vector of them, as short text."""
    return f"[{', '.join(numbers_text(one, digits) for one in value)}]" if np.ndim(value) else f"{value:.{digits}g}"


class History(Result, tuple[A, A, A, A, A], Generic[A]):
    """Holds the L transitions that `collect` stored, and unpacks as `obs, action, reward, next_obs, done`.

    Spaces, shared memory, pickling and type annotations work as for a `Rollout`. With many agents, each field is a dict
    by agent.

    Attributes:
        terminated: `[L, 1]` bool. True where the episode reached a terminal state.
        truncated: `[L, 1]` bool. True where the episode was cut short, as by a time limit.
        first: `[L, 1]` bool. True where the step begins an episode.
        extras: The policy's outputs other than the action, as a dict of `[L, ...]`.
        inputs: What the policy was given beside `obs`, as a dict of `[L, ...]` by source.
        info: The entries of the steps' infos that `info_keys` names, as a dict of `[L, ...]`. Each entry `key` has a
            mask `_key` of the steps that had the entry.
        reset_info: The same entries from the resets, on the rows where `first` is True.
        alive: With many agents, a dict by agent of `[L, 1]` bool that marks where the agent acted. Otherwise None.
    """

    terminated: A
    truncated: A
    first: A
    extras: dict[str, A]
    inputs: dict[str, Any]
    info: dict[str, Any]
    reset_info: dict[str, Any]
    alive: Any
    _origin: tuple[History, int, int] | None = None  # these are rows start:stop of a larger history
    _stamps: tuple[PlainStamp, ...] = ()  # one for each stretch of rows

    def __new__(cls, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any, **more: Any) -> Self:
        history = super().__new__(cls, (obs, action, reward, next_obs, done))
        vars(history).update({"reset_info": {}, "inputs": {}} | more)
        return history

    @property
    def obs(self) -> A:
        """The observations on which the policy acted, `[L, ...]` in the space's dtype."""
        return self[0]

    @property
    def action(self) -> A:
        """The actions, `[L, ...]` in the space's dtype. A Discrete action is `[L, 1]`."""
        return self[1]

    @property
    def reward(self) -> A:
        """The rewards, `[L, 1]` float64. Vector rewards of k entries are `[L, k]`."""
        return self[2]

    @property
    def next_obs(self) -> A:
        """The observations that the steps led to, `[L, ...]` in the space's dtype."""
        return self[3]

    @property
    def done(self) -> A:
        """The flags of the episodes' ends, `[L, 1]` int64. A flag is 1 after termination or truncation."""
        return self[4]

    if TYPE_CHECKING:

        def torch(self, device: Any = None, dtype: Any = None) -> History[Tensor]: ...

    def _more(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("terminated", "truncated", "first", *_OPTIONAL)}

    def _map(self, function: Callable[[Any], Any]) -> Self:
        more = {name: tree.apply(function, value) for name, value in self._more().items()}
        return type(self)(*[tree.apply(function, value) for value in self], **more, _stamps=self._stamps)

    def __reduce__(self) -> tuple[Any, ...]:
        return History, tuple(self), self._more() | {"_stamps": self._stamps}

    def __repr__(self) -> str:
        return f"History({first_shape(self.reward)[0]} steps)"


def rows_of(history: History, start: int, stop: int, stamps: tuple[PlainStamp, ...] = ()) -> History:
    """Return views of the rows `start:stop`. They remember `history`, so that `merge` can join them without a copy."""
    rows = history._map(lambda array: array[start:stop])
    rows._origin, rows._stamps = (history, start, stop), stamps
    return rows


def set_stamp(history: History, stamp: Stamp) -> None:
    """Say where all of a history's rows come from."""
    history._stamps = (stamp[:],)


def stamps_of(result: History | Rollout) -> list[Stamp]:
    """Return a stamp for each run of consecutive steps. A result that was made or cut by hand has no known origin."""
    stamps, steps = list(map(Stamp._make, result._stamps)), first_shape(result.reward)[0]
    return stamps if stamps and sum(stamp.steps for stamp in stamps) == steps else [Stamp.unknown(steps)]


def merge(make_empty: Callable[[], History], sources: Sequence[Any]) -> History:
    """Join histories end to end. The result is a view if they lie side by side in memory, and otherwise a copy."""
    for at, source in enumerate(sources):
        if not isinstance(source, tuple | list) or len(source) != 5:
            hint = "; pass store=True to collect" if source is None else "; pass a list of histories as *histories"
            raise TypeError(
                f"sources[{at}]: expected (obs, action, reward, next_obs, done), found {type(source).__name__}{hint}"
            )
    filled = [source for source in sources if isinstance(source[2], dict) or len(source[2])]
    if not filled:
        return make_empty()
    origins = [source._origin for source in filled if isinstance(source, History) and source._origin]
    if len(origins) == len(filled) and all(a[0] is b[0] and a[2] == b[1] for a, b in itertools.pairwise(origins)):
        return rows_of(origins[0][0], origins[0][1], origins[-1][2], _joined_stamps(filled))
    empty = make_empty()
    histories = [source if isinstance(source, History) else _from_plain(empty, source) for source in filled]
    more = {}
    for name in empty._more():
        values = [getattr(history, name) for history in histories]
        if name in ("extras", "inputs", "info", "reset_info"):
            join = join_extras if name in ("extras", "inputs") else join_infos
            more[name] = join(values, [first_shape(history.reward)[0] for history in histories])
        else:
            more[name] = tree.apply(ragged.join, *values)
    fields = [tree.apply(ragged.join, *same) for same in zip(*histories, strict=True)]
    return History(*fields, **more, _stamps=_joined_stamps(histories))


def _joined_stamps(histories: Sequence[History]) -> tuple[PlainStamp, ...]:
    return tuple(stamp for history in histories for stamp in history._stamps or [stamps_of(history)[0][:]])


def _from_plain(empty: History, source: Sequence[Any]) -> History:
    """Make a `History` of a plain tuple. That has no flag for truncation, so `done` counts as termination."""
    rows, likes = len(source[2]), list(empty)
    likes[2] = np.empty((0, np.size(source[2]) // rows))  # a reward may be a vector

    def shaped(like: Any, value: Any) -> Any:
        return value if isinstance(like, Ragged) else np.asarray(value, like.dtype).reshape(rows, *like.shape[1:])

    fields = [tree.apply(shaped, like, value) for like, value in zip(likes, source, strict=True)]
    never = np.zeros((rows, 1), bool)
    return History(*fields, terminated=fields[4] != 0, truncated=never, first=never, extras={}, info={}, alive=None)


@dataclass(eq=False, repr=False)
class Rollout(Result, Generic[A]):
    """Holds T steps of each of N envs, as C-contiguous arrays of `[T, N, ...]`.

    Observations and actions keep their space's dtype. Dict and Tuple spaces give dicts and tuples of arrays, and spaces
    of variable size give a `Ragged`. With many agents, each per-step field is a dict by agent.

    The arrays are views of the shared memory that the workers wrote. They stay valid for as long as you hold them, and
    any slice keeps the whole rollout in memory, so `copy` what you keep for long. A rollout pickles by value.

    To a type checker the fields of a `Rollout[np.ndarray]` are arrays, and tensors after `torch`. Where the fields are
    dicts, tuples or `Ragged`, annotate the result as a bare `Rollout`, whose fields may be anything.

    Attributes:
        obs: `[T, N, ...]`. The observations on which the policy acted.
        action: `[T, N, ...]`. The actions.
        reward: `[T, N]` float32, or `[T, N, k]` for vector rewards of k entries.
        terminated: `[T, N]` bool. True where the episode reached a terminal state.
        truncated: `[T, N]` bool. True where the episode was cut short, as by a time limit.
        done: `[T, N]` bool. True where `terminated` or `truncated` is True.
        first: `[T, N]` bool. True where the step begins an episode.
        valid: `[T, N]` bool. False on a row that a native env spent on a reset, and on a step that failed.
        extras: The policy's outputs other than the action, as a dict of `[T, N, ...]`.
        inputs: What the policy was given beside `obs`, as a dict of `[T, N, ...]` by source.
        info: The entries of the steps' infos that `info_keys` names, as a dict of `[T, N, ...]`. Each entry `key` has a
            mask `_key` of the steps that had the entry.
        reset_info: The same entries from the resets, on the rows where `first` is True.
        alive: With many agents, a dict by agent of `[T, N]` bool that marks where the agent acted. Otherwise None.
        version: The version of the policy that acted. It counts the changes of policy that the runner has seen.
        episode_returns: `[E]` float64, or `[E, k]` for vector rewards. The returns of the E episodes that ended in this
            rollout, ordered by step and then by env.
        episode_lengths: `[E]` int64. The lengths of these episodes, with their steps in earlier rollouts.
        episode_envs: `[E]` int64. The env in which each episode ran.
        episode_steps: `[E]` int64. The step of this rollout on which each episode ended.
        initial_state: A recurrent policy's state before the first step, or None.
        final_state: A recurrent policy's state after the last step, or None. The state goes with the last row of
            `next_obs`, also where an episode has ended there.
        last_obs: With `next_obs=False`, the observations that follow the last step, `[N, ...]`. Otherwise None.
        final_obs: With `next_obs=False`, the true last observation for each True of `done`, in row-major order.
            Otherwise None.
    """

    obs: A
    action: A
    reward: A
    _next_obs: Any
    terminated: A
    truncated: A
    done: A
    first: A
    valid: A
    extras: dict[str, A]
    info: dict[str, Any]
    version: int
    episode_returns: A
    episode_lengths: A
    episode_envs: A
    episode_steps: A
    initial_state: Any = None
    last_obs: Any = None
    final_obs: Any = None
    alive: Any = None
    reset_info: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    final_state: Any = None
    _is_bfloat16: Any = None  # for each leaf of the state. numpy lacks that type, so such an array is float32
    _stamps: tuple[PlainStamp, ...] = ()  # at most one
    _returns_by_agent: Any = None  # like `episode_returns`
    _turns: Any = None  # in a turn-based game: the arguments of `Turns.of` after the first, by agent
    _agent: Any = None  # whose side this is

    _NOT_MAPPED = ("version", "_is_bfloat16", "_stamps", "_agent", *_STATES)
    __setstate__ = old_results.set_rollout_state

    @property
    def next_obs(self) -> A:
        """The observations that the steps led to, `[T, N, ...]`.

        At an episode's end this is the episode's true last observation. After `rollout(..., next_obs=False)`, the first
        read builds a private copy from `obs`, `last_obs` and `final_obs`.
        """
        if self._next_obs is None:
            self._next_obs = tree.apply(self._following, self.obs, self.last_obs, self.final_obs)
        return self._next_obs  # type: ignore[no-any-return]

    def _following(self, obs: Any, last: Any, final: Any) -> Any:
        """Build one leaf of `next_obs` from `obs`, `last_obs` and `final_obs`."""
        following = np.empty_like(obs) if isinstance(obs, np.ndarray) else obs.new_empty(obs.shape)
        shape = (math.prod(first_shape(self.done)) // len(last), *last.shape)  # also after flat()
        steps, shifted = obs.reshape(shape), following.reshape(shape)
        shifted[:-1], shifted[-1] = steps[1:], last
        ended: Any = self.done
        following[ended] = final
        return following

    def agent(self, name: Any) -> Rollout[A]:
        """Return one agent's side of a multi-agent rollout.

        In a turn-based game, a valid row is the transition from the agent's move to its next turn. The row has all that
        the agent earned until then, any end that came first, and the `next_obs` and `info` of that moment. These fields
        are then copies, and all other fields are views.

        Args:
            name: The agent's name.

        Returns:
            A `Rollout` in which `valid` is False where the agent did not act. Its `episode_returns` are the agent's
            own, while the other `episode_*` arrays describe the env.

        Raises:
            KeyError: The rollout has no such agent.
        """
        _require_agent(name, self.alive)
        own = {field: getattr(self, field).get(name, {}) for field in _STORED if field != "alive"}
        own |= {field: (getattr(self, field) or {}).get(name) for field in (*_STATES, "_is_bfloat16", "_turns")}
        own["episode_returns"] = (self._returns_by_agent or {}).get(name, self.episode_returns)
        side = dataclasses.replace(self, **own, alive=None, _returns_by_agent=None, _agent=name)
        if (turns := turns_of(side)) is not None:
            side = with_mapped(side, ["reward", "terminated", "truncated", "done"], turns.summed)
            side._next_obs, side.info = turns.outcomes((side.next_obs, side.info), len(first_shape(side.done)) == 1)
        return side

    def flat(self) -> Rollout[A]:
        """Return a rollout of views in which the per-step fields have steps and envs on one axis, `[T * N, ...]`."""
        shape = first_shape(self.done)
        if len(shape) == 1:
            return self
        return with_mapped(self, _STORED, lambda array: array.reshape(shape[0] * shape[1], *array.shape[2:]))

    def __getitem__(self, index: Any) -> Minibatch[A]:
        """Return some rows as a `Minibatch`, as in `batch[:32]`, `batch[:, 0]` or `batch[batch.valid]`.

        Args:
            index: Whatever numpy takes as an index of the axes `[T, N]`, or of the one axis after `flat()`.
        """
        index = checked_index(index, first_shape(self.done))
        fields = {name: tree.apply(operator.itemgetter(index), getattr(self, name)) for name in _STORED}
        return Minibatch(**fields, index=index)

    __iter__ = None  # or `__getitem__` would let a rollout of five steps unpack as if it were a `History`

    def minibatches(
        self, size: int, rng: np.random.Generator | None = None, *, whole_envs: bool = False
    ) -> Iterator[Minibatch[A]]:
        """Shuffle the valid rows, and yield each of them once, in the fewest minibatches of at most `size` rows.

        The sizes differ by at most one. `part.index` selects a minibatch's rows from your own `[T, N]` arrays.

        Args:
            size: The most rows in a minibatch, or with `whole_envs` the most envs.
            rng: The generator that shuffles. By default numpy's global one does, which `numpy.random.seed` seeds.
            whole_envs: Shuffle envs and keep all of their rows in order, valid or not, for a recurrent policy.
                `part.index[1]` then has the envs, by which to index `initial_state`.

        Yields:
            A `Minibatch` whose arrays are `[B, ...]`, or `[T, B, ...]` with `whole_envs`.

        Raises:
            TypeError: The rollout has several agents and `whole_envs` is not set. Take one with `agent(name)`.
        """
        return map(self.__getitem__, shuffled_indices(self.valid, size, rng, whole_envs))

    def _map(self, function: Callable[[Any], Any]) -> Self:
        mapped = super()._map(function)
        for name in _STATES:
            setattr(mapped, name, tree.apply_with_lists(function, getattr(self, name)))
        return mapped

    def torch(self, device: Any = None, dtype: Any = None) -> Rollout[Tensor]:
        """Return the same rollout with torch tensors in the place of arrays.

        On the CPU the tensors share the arrays' memory, unless they are cast. Arrays of text or objects stay arrays.

        Args:
            device: The device to move the tensors to, or None to leave them where they are. On a device without
                float64, such as "mps", float64 becomes float32.
            dtype: A floating type of torch to cast all floats to. With None, a bfloat16 recurrent state, which the
                arrays hold as float32, becomes bfloat16 again.

        Raises:
            TypeError: `dtype` is not one of torch's floating types.
        """
        tensors: Rollout[Tensor] = super().torch(device, dtype)
        if self._is_bfloat16 is not None and dtype is None:
            for name in _STATES:
                setattr(tensors, name, tree.apply_with_lists(_narrowed, getattr(tensors, name), self._is_bfloat16))
        return tensors

    def __repr__(self) -> str:
        shape = " x ".join(map(str, first_shape(self.done)))
        return f"Rollout({shape} steps, {first_shape(self.episode_returns)[0]} episodes ended, version {self.version})"


def _require_agent(name: Any, by_agent: Any) -> None:
    if by_agent is None or name not in by_agent:
        raise KeyError(f"name: expected one of the agents {list(by_agent or ())}, found {name!r}")


def _narrowed(tensor: Any, is_bfloat16: bool) -> Any:
    return tensor.bfloat16() if is_bfloat16 else tensor


def turns_of(side: Rollout) -> Turns | None:
    """Return where an agent's transitions lie, or None unless `side` is an uncut side of a turn-based game."""
    if side._turns is None or math.prod(side.valid.shape) != math.prod(shape := side._turns[0].shape):
        return None
    return Turns.of(side.valid.reshape(shape), *side._turns)


def agent_of(side: Rollout) -> Any:
    """Return the name that `agent` was given for this rollout, or None."""
    return side._agent


def stores_next_obs(rollout: Rollout) -> bool:
    """Tell whether a rollout holds `next_obs`, so that reading it costs nothing."""
    return rollout._next_obs is not None


@dataclass(frozen=True)
class EpisodeStats:
    """Lists the E episodes that ended during a `fill`, by step and then by env.

    Attributes:
        episode_returns: `[E]` float64, or `[E, k]` for vector rewards of k entries.
        episode_lengths: `[E]` int64. The episodes' lengths, with their steps in earlier calls.
        episode_envs: `[E]` int64. The env in which each episode ran.
        episode_steps: `[E]` int64. The step of this call on which each episode ended.
        index: The places in the buffer of the transitions that were written, as a flat int64 array ordered by step and
            then by env. With many agents this is a dict by agent. In a turn-based game each agent's places are ordered
            by env and then by move.
    """

    episode_returns: np.ndarray
    episode_lengths: np.ndarray
    episode_envs: np.ndarray
    episode_steps: np.ndarray
    index: Any
    _returns_by_agent: Any = field(default=None, repr=False)

    __setstate__ = old_results.set_state

    def agent(self, name: Any) -> EpisodeStats:
        """Return the same episodes with one agent's `episode_returns` and `index`.

        Args:
            name: The agent's name.

        Raises:
            KeyError: The env has no such agent.
        """
        _require_agent(name, self._returns_by_agent)
        own = {"episode_returns": self._returns_by_agent[name], "index": self.index.get(name, np.zeros(0, np.int64))}
        return dataclasses.replace(self, **own, _returns_by_agent=None)


@dataclass(eq=False, repr=False)
class Episode(Result, Generic[A]):
    """Holds one whole episode of L steps, where L is `len(episode)`.

    Spaces, shared memory, pickling and type annotations work as for a `Rollout`. With many agents, each per-step field
    is a dict by agent.

    Attributes:
        obs: `[L + 1, ...]`. The observation of the reset, and then the observation after each step.
        action: `[L, ...]`. Row t is the action for row t of `obs`.
        reward: `[L]` float64, or `[L, k]` for vector rewards of k entries.
        terminated: `[L]` bool. True where the episode reached a terminal state.
        truncated: `[L]` bool. True where the episode was cut short, as by a time limit.
        seed: The seed of the reset. `env.reset(seed=seed, options=options)` starts the episode again.
        options: The options of the reset, or None.
        total_reward: The return that a monitor such as `RecordEpisodeStatistics` reported, or else the sum of `reward`.
        extras: The policy's outputs other than the action, as a dict of `[L, ...]`.
        inputs: What the policy was given beside each row of `obs`, as a dict of `[L, ...]` by source.
        info: The entries of the steps' infos that `info_keys` names, as a dict of `[L, ...]`. Each entry `key` has a
            mask `_key` of the steps that had the entry.
        reset_info: The same entries from the reset, as a dict of `[1, ...]`.
        alive: With many agents, a dict by agent of `[L]` bool that marks where the agent acted. Otherwise None.
    """

    obs: A
    action: A
    reward: A
    terminated: A
    truncated: A
    seed: int | None
    options: dict[str, Any] | None
    total_reward: Any
    extras: dict[str, A] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    alive: Any = None
    reset_info: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)

    _NOT_MAPPED = ("seed", "options", "total_reward")
    __setstate__ = old_results.set_state

    if TYPE_CHECKING:

        def torch(self, device: Any = None, dtype: Any = None) -> Episode[Tensor]: ...

    def __len__(self) -> int:
        return first_shape(self.reward)[0]

    def agent(self: Episode[Any], name: Any) -> Episode[A]:
        """Return a copy of one agent's side of a multi-agent episode.

        In a turn-based game a step runs from the agent's move to its next turn, as in `Rollout.agent`.

        Args:
            name: The agent's name.

        Returns:
            An `Episode` with a step for each time that the agent acted, which may be never. Its `total_reward` includes
            what the agent earned before its first move.

        Raises:
            KeyError: The episode has no such agent.
            ValueError: The agent ended and came back, so its steps are not one episode.
        """
        _require_agent(name, self.alive)
        turns = Turns.of_episode(self.alive[name], self.terminated[name] | self.truncated[name])
        moves = np.flatnonzero(as_array(self.alive[name]))
        ends = turns.ends[moves, 0]
        own = {key: turns.summed(getattr(self, key)[name])[moves] for key in ("reward", "terminated", "truncated")}
        if (own["terminated"] | own["truncated"])[:-1].any():
            raise ValueError(f"agent {name!r} has ended and come back, so its steps are not one episode")
        shown = np.append(moves, ends[-1] + 1 if len(moves) else len(self))
        rows = {"obs": shown, "action": moves, "extras": moves, "inputs": moves, "info": ends, "reset_info": [0]}
        for key, index in rows.items():
            own[key] = tree.apply(operator.itemgetter(index), getattr(self, key).get(name, {}))
        return dataclasses.replace(self, **own, total_reward=float(self.reward[name].sum()), alive=None)

    def __repr__(self) -> str:
        return f"Episode({len(self)} steps, total_reward={numbers_text(self.total_reward)}, seed={self.seed})"
