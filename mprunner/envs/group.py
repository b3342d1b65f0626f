"""`EnvGroup`: a runner's envs, stepped together into arrays."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode

from mprunner.infos.entries import Picked
from mprunner.shm import Key
from mprunner.spaces.casting import blame
from mprunner.spaces.codec import Codec

T = TypeVar("T")


@dataclass(frozen=True)
class EpisodeConfig:
    """What every group of a runner goes by."""

    max_steps: int
    info_paths: tuple[Key, ...] = ()


class Recorder(Protocol):
    """Takes all that ordinary envs give in one step, apart from the observations to go on from.

    `at` is an env's place in its group. An env may reuse any object that it has returned, and so
    may its neighbours, so a recorder copies at once whatever it keeps.
    """

    rewards: list[float]  # gets one for each env that is stepped
    wants_infos: bool
    wants_episodes: bool  # False spares the counting of returns and lengths, and so ignores `max_steps`

    def add_info(self, at: int, info: Any) -> None:
        """Called only if `wants_infos`, and only for an info that is not empty."""

    def add_end(self, at: int, terminated: bool, truncated: bool) -> None: ...

    def add_episode(self, at: int, total: float, length: int) -> None:
        """The return and length of an episode that has ended. Called only if `wants_episodes`, after its reset."""

    def add_final(self, at: int, obs: Any, columns: list[np.ndarray]) -> None:
        """An episode's last observation, as the env gave it and as row `at` of `columns`. A reset follows."""

    def add_reset(self, at: int, info: Any) -> None: ...


class BatchRecorder(Recorder, Protocol):
    """Also takes the steps of a native env, which come as arrays with a row for each env."""

    info_paths: tuple[Key, ...]  # the entries that `add_picked` wants

    def add_batch(self, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, idle: np.ndarray) -> None:
        """`idle` lists the envs that spent this step on a reset."""

    def add_picked(self, envs: np.ndarray | int, picked: Picked) -> None:
        """Entries of one env's info, or of several envs' with a row of each value for each."""

    def add_episodes(self, envs: np.ndarray, totals: np.ndarray, lengths: np.ndarray) -> None: ...

    def add_finals(self, envs: np.ndarray, columns: list[np.ndarray], replaced: bool) -> None:
        """The last observations of `envs`, as those rows of `columns`. `replaced` says that this step resets them."""


class EnvGroup(abc.ABC):
    """Envs `offset` to `offset + width - 1`. It alone knows which of them are done or need a reset."""

    # Checkpoints store these attributes by name, so they cannot be renamed.
    STORED: ClassVar[tuple[str, ...]] = (
        *("obs", "done", "starting", "returns", "lengths", "reported"),
        *("reset_infos", "last_action", "last_reward"),
    )

    returns: Any  # of each env's running or just ended episode
    lengths: Any

    def __init__(
        self, envs: list[Any], span: range, rules: EpisodeConfig, observations: Space[Any], actions: Space[Any]
    ) -> None:
        self.envs, self.rules = envs, rules
        self.offset, self.width = span.start, len(span)
        self.span = slice(span.start, span.stop)
        self.name = f"env {span[0]}" if len(span) == 1 else f"envs {span[0]}-{span[-1]}"
        self.observations, self.actions = Codec(observations, "obs"), Codec(actions, "action")
        self.obs = self.observations.empty(self.width)  # what each env shows, unless the group is `needs_reset`
        self.done = [False] * self.width  # ended, and not reset yet
        self.starting: Any = []  # the envs whose next step begins an episode
        self.reported: list[tuple[float, int] | None] = [None] * self.width  # by a monitor, for an ended episode
        self.reset_infos: list[Picked] = [[] for _ in span]  # the chosen entries from each env's last reset
        self.last_action, self.last_reward = self.actions.zeros(self.width), np.zeros(self.width)
        self.plays_whole_games = False  # whether an episode goes on through the resets that its monitor does not see
        self.copies_infos = False  # whether a policy asks for some, which an env or its neighbour may overwrite
        # Whoever moves the envs sets this first, and clears it once `obs` is right and the steps are safe.
        # So any failure in between leaves it set, and then all envs must be reset.
        self.needs_reset = False

    @abc.abstractmethod
    def reset(self, which: Sequence[int], seeds: Sequence[int] | None, options: Sequence[Any]) -> None:
        """Start new episodes in the envs `which`, with one seed and one options for each."""

    @abc.abstractmethod
    def step(
        self, action: list[np.ndarray], out: list[np.ndarray], recorder: BatchRecorder, mode: AutoresetMode
    ) -> None:
        """Step every env, and write the observations to go on from into `out`. A native env resets in any mode."""

    @abc.abstractmethod
    def sample(self) -> list[np.ndarray]:
        """Random actions."""

    @abc.abstractmethod
    def restart_unsaved(self, envs: Sequence[int], seeds: Sequence[int]) -> None:
        """Start new episodes in those of `self.envs` that a checkpoint could not hold. `seeds` are for all."""

    @abc.abstractmethod
    def sample_legal(self, legal: Any) -> list[np.ndarray]:
        """Random actions that obey a batch of masks."""

    @abc.abstractmethod
    def idle(self) -> Sequence[int]:
        """This and the next three make a group an `inputs.Situation`."""

    @abc.abstractmethod
    def info_values(self, key: str) -> Any: ...

    @abc.abstractmethod
    def called_masks(self) -> Any: ...

    def numbers(self) -> Sequence[int]:
        return range(self.offset, self.offset + self.width)

    def may_have_lost(self, key: str) -> bool:
        """Whether one env may have overwritten this entry of another's last info, before `copies_infos` was set."""
        return False

    def ended(self) -> list[int]:
        """The envs that are done, numbered among all of the runner's."""
        return [env for env, done in enumerate(self.done, self.offset) if done]

    def totals(self, at: int) -> tuple[float, int]:
        """The return and length of env `at`'s running or just ended episode."""
        return self.reported[at] or (float(self.returns[at]), int(self.lengths[at]))

    def game_totals(self, at: int) -> tuple[float, int]:
        """`totals` after `plays_whole_games`."""
        return self.totals(at)

    def mixes_games(self, at: int) -> bool:
        """Whether an unknown monitor has reported on several of env `at`'s episodes at once."""
        return False

    def episode_steps(self) -> list[int]:
        """For each env a count that grows with its steps until it is done."""
        return list(self.lengths)

    def episode_ends(self) -> list[np.ndarray] | None:
        """The last observations of the envs that are done, unless they still show them."""
        return None

    def state(self) -> dict[str, Any]:
        """All that the group knows of its envs, without the envs."""
        return {name: getattr(self, name) for name in self.STORED}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Call this once the envs have been loaded."""
        for name in self.STORED:
            setattr(self, name, state[name])
        self.needs_reset = False

    def close(self, after_each: Callable[[], None] = lambda: None) -> None:
        """Close every env once, also when some of them raise."""
        envs, self.envs = self.envs, []
        with contextlib.ExitStack() as stack:
            for at in reversed(range(len(envs))):
                stack.callback(after_each)
                stack.callback(self.on_env, at, getattr(envs[at], "close", lambda: None))

    def on_env(self, at: int, function: Callable[..., T], /, *args: Any) -> T:
        """Call `function`. If it raises, the exception names env `at`."""
        try:
            return function(*args)
        except Exception as error:
            blame(error, f"env {self.offset + at}")
            raise
