"""`load`: any Minari dataset, as episodes, transitions or flat arrays."""

from __future__ import annotations

import contextlib
import difflib
import functools
import operator
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import minari
import numpy as np

from mprunner import arguments
from mprunner.datasets import encoding, folder
from mprunner.datasets.transitions import Transitions, as_d4rl
from mprunner.results import Episode


def load(dataset_id: str, root: str | os.PathLike[str] | None = None) -> Dataset:
    """Open a local Minari dataset, whoever wrote it. `root` is by default Minari's folder."""
    path = folder.locate(dataset_id, root)
    if not (path / "data").is_dir():
        top = folder.root_of(root)
        found = (data for depth in range(1, 4) for data in top.glob("*/" * depth + f"data/{folder.METADATA}"))
        close = difflib.get_close_matches(dataset_id, [data.parents[1].relative_to(top).as_posix() for data in found])
        raise FileNotFoundError(
            f"dataset_id: there is no dataset {dataset_id!r} in {top}"
            + f". Close ids: {', '.join(close)}" * bool(close)
        )
    return Dataset(path)


class Dataset:
    """The episodes that were committed when it was opened. It keeps no file open.

    `len` counts episodes, and an index gives one `Episode`. Text comes as arrays of `str` objects.
    `metadata` is Minari's, and `path` the dataset's folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._minari = minari.MinariDataset(path / "data")
            self.metadata: dict[str, Any] = self._minari.storage.metadata
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a readable Minari dataset: {error!r}") from error
        self._ours = "mprunner" in self.metadata
        if self._ours and self.metadata["mprunner"]["format"] != encoding.FORMAT:
            raise ValueError(
                f"{path}: expected format {encoding.FORMAT}, found {self.metadata['mprunner']['format']!r}; "
                "update mprunner"
            )
        self.id: str = self._minari.id
        self.observation_space: gymnasium.Space[Any] = self._minari.observation_space
        self.action_space: gymnasium.Space[Any] = self._minari.action_space
        self._count: int = self.metadata["total_episodes"]
        self.total_steps: int = self.metadata["total_steps"]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Episode:
        index = operator.index(index)
        (episode,) = self.episodes([index + len(self) if -len(self) <= index < 0 else index])
        return episode

    def __iter__(self) -> Iterator[Episode]:
        return self.episodes()

    def __repr__(self) -> str:
        return f"Dataset({self.id!r}, {len(self)} episodes, {self.total_steps} steps)"

    def episodes(self, indices: Iterable[int] | None = None) -> Iterator[Episode]:
        """Read all episodes, or those at `indices`, one at a time."""
        return self._read(self._chosen(indices))

    def transitions(self, indices: Iterable[int] | None = None) -> Transitions:
        """The steps of these episodes, in memory, for a torch `DataLoader`."""
        chosen = self._chosen(indices)
        if not chosen:
            raise ValueError(f"expected at least one episode of {self.id!r}, found none")
        steps = self.total_steps if indices is None else sum(int(one["total_steps"]) for one in self._notes(chosen))
        return Transitions(self._read(chosen), len(chosen), steps)

    def arrays(self, indices: Iterable[int] | None = None) -> dict[str, Any]:
        """The steps of these episodes end to end, under D4RL's names.

        The keys are "observations", "actions", "next_observations", "rewards", "terminals" and
        "timeouts", and "infos/KEY", "extras/KEY" and "inputs/SOURCE" for what has a row for each step.
        """
        return as_d4rl(self.transitions(indices))

    @property
    def returns(self) -> np.ndarray:
        """Each episode's `total_reward`."""
        return self._scores[0]

    @property
    def lengths(self) -> np.ndarray:
        return self._scores[1]

    def recover_environment(self, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """Make the dataset's env, with `kwargs` for `gymnasium.make`. This imports the modules that it names."""
        if self._minari.env_spec is None:
            raise ValueError(f"dataset {self.id!r} has no env spec, so its env cannot be rebuilt")
        return self._minari.recover_environment(**kwargs)  # type: ignore[no-any-return]

    @functools.cached_property
    def _scores(self) -> tuple[np.ndarray, np.ndarray]:
        returns, lengths = np.empty(len(self)), np.empty(len(self), np.int64)
        for k, noted in enumerate(self._notes(range(len(self)))):
            total = noted.get("total_reward", noted.get("rewards_sum"))
            returns[k], lengths[k] = self[k].total_reward if total is None else total, noted["total_steps"]
        return returns, lengths

    def _chosen(self, indices: Iterable[int] | None) -> range | list[int]:
        return range(len(self)) if indices is None else [arguments.index("episode", k, len(self)) for k in indices]

    def _notes(self, chosen: range | list[int]) -> Iterator[dict[str, Any]]:
        with self._reading():
            yield from self._minari.storage.get_episode_metadata(chosen)

    def _read(self, chosen: range | list[int]) -> Iterator[Episode]:
        with self._reading():
            for stored, noted in zip(self._minari.storage.get_episodes(chosen), self._notes(chosen), strict=True):
                yield encoding.decode(stored, noted, self._ours)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except KeyError as error:  # how h5py reports a link to a missing or damaged file
            raise OSError(f"{self.path} is damaged or was not copied whole: {error}") from error
