"""`load` and `Dataset`, which read any Minari dataset as episodes, transitions, windows or flat arrays."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, SupportsIndex, overload

import gymnasium
import minari
import numpy as np
from minari.dataset.minari_storage import MinariStorage

from mprunner import arguments, tree
from mprunner.datasets import encoding, locations, origins, progress
from mprunner.datasets.columns import positions
from mprunner.datasets.lazy import LazyTransitions, LazyWindows
from mprunner.datasets.steps import StoredSteps
from mprunner.datasets.storage import Storage
from mprunner.datasets.transitions import Transitions, as_d4rl
from mprunner.datasets.windows import Windows, WindowsInMemory
from mprunner.formats import old_results
from mprunner.results import Episode, parts_of

_EPISODES_AT_ONCE, _BYTES_AT_ONCE = 64, 1 << 22  # that are read before the files are closed again
_LONGEST_WINDOW = 1 << 24
_SPACES = ("observation_space", "action_space")


def load(dataset_id: str | os.PathLike[str], root: str | os.PathLike[str] | None = None) -> Dataset:
    """Open a local Minari dataset, whichever library wrote it. No code that the dataset names is run.

    Args:
        dataset_id: The dataset's id, such as "cartpole/random-v0", or its folder.
        root: The folder of all datasets. The default is `$MINARI_DATASETS_PATH`, or else `~/.minari/datasets`.

    Returns:
        A `Dataset` of the episodes that are stored now.

    Raises:
        FileNotFoundError: There is no such dataset.
        ValueError: The dataset's metadata is damaged, lacks a space, or is of a later format.
    """
    return Dataset(locations.find(dataset_id, root))


class Dataset:
    """Reads the episodes that a Minari dataset had when it was opened. `load` and `record` return a dataset.

    `len(dataset)` counts the episodes, and an index gives one `Episode`. A slice, a mask or several indices give a
    `Dataset` that is a view of the chosen episodes. Text comes as arrays of `str` objects. No file is kept open.

    Attributes:
        id: The dataset's id. A view has the `id`, `path` and `metadata` of the whole dataset.
        path: The dataset's folder.
        metadata: Minari's metadata, as a dict.
        observation_space: The observation space of one env.
        action_space: The action space of one env.
    """

    _agent: str | None = None  # whose side this is a view of

    __setstate__ = old_results.set_dataset_state

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            _require_spaces(MinariStorage.read_raw_metadata(path / "data"))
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
        self._storage = Storage(path / "data", self._minari.storage, self.observation_space, self.action_space)
        self._numbers = np.arange(self.metadata["total_episodes"])  # of its episodes in the files
        self._steps: int | None = self.metadata["total_steps"]

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Episode[np.ndarray]: ...

    @overload
    def __getitem__(self, index: slice | Sequence[SupportsIndex] | np.ndarray) -> Dataset: ...

    def __getitem__(self, index: Any) -> Episode | Dataset:
        chosen = positions(int(index) if isinstance(index, bool) else index, len(self), "episode")
        if chosen.ndim > 1:
            raise IndexError(f"episode: expected indices along one axis, found shape {chosen.shape}")
        if chosen.ndim == 0:
            return self._some([self._numbers[chosen]])[0]
        view = copy.copy(self)
        view._numbers, view._steps = self._numbers[chosen], None
        if "_scores" in vars(self):
            view._scores = self._scores[0][chosen], self._scores[1][chosen]
        vars(view).pop("origins", None)
        return view

    def __iter__(self) -> Iterator[Episode[np.ndarray]]:
        return self.episodes()

    def __repr__(self) -> str:
        return f"Dataset({self.id!r}, {len(self)} episodes, {self.total_steps} steps)"

    @property
    def agents(self) -> tuple[str, ...] | None:
        """The names of the agents of a multi-agent dataset, and otherwise None."""
        names = self.metadata.get("mprunner", {}).get("agents")
        return None if names is None or self._agent is not None else tuple(names)

    def agent(self, name: str) -> Dataset:
        """Return a view of one agent's side, which has that agent's spaces and `episode.agent(name)` for each episode.

        Args:
            name: The agent's name.

        Raises:
            KeyError: The dataset has no such agent.
        """
        if name not in (self.agents or ()):
            raise KeyError(f"name: expected one of the agents {list(self.agents or ())}, found {name!r}")
        view = self[:]
        view._agent = name
        vars(view).update({key: getattr(self, key)[name] for key in _SPACES})
        vars(view).pop("_scores", None)
        return view

    def episodes(self, indices: Iterable[int] | None = None) -> Iterator[Episode[np.ndarray]]:
        """Iterate over episodes, which are read from the files a few at a time.

        Args:
            indices: The episodes to read, or None for all episodes.

        Yields:
            An `Episode` for each index.

        Raises:
            IndexError: An index is negative or too large.
        """
        return self._view(indices)._read()

    def transitions(self, indices: Iterable[int] | None = None, *, lazy: bool = False) -> Transitions:
        """Return the steps of some episodes as `Transitions`, for a torch `DataLoader`.

        Args:
            indices: The episodes to use, or None for all episodes.
            lazy: Whether to read each batch from the files on demand. Otherwise all steps are held in memory.

        Raises:
            MemoryError: The steps do not fit in memory, and `lazy` is False.
            TypeError: The dataset has several agents. Use `agent(name)` first.
            ValueError: There is no episode, or `lazy` is set for the view of one agent.
        """
        view = self._view(indices)._with_steps()
        if lazy:
            return LazyTransitions(view._stored_steps())
        return Transitions(with_progress(view), len(view), view.total_steps)

    def windows(self, length: int, *, lazy: bool = False) -> Windows:
        """Return `Windows` for a torch `DataLoader`, which have for each step the `length` steps that begin there.

        The errors are the same as for `transitions`.

        Args:
            length: The number of steps in each window.
            lazy: Whether to read each batch from the files on demand. Otherwise all steps are held in memory.
        """
        if (length := arguments.integer("length", length)) > _LONGEST_WINDOW:
            raise ValueError(f"length: expected at most {_LONGEST_WINDOW}, found {length}")
        if lazy:
            return LazyWindows(self._with_steps()._stored_steps(), length)
        return WindowsInMemory(with_progress(self._with_steps()), self.total_steps, length)

    def arrays(self, indices: Iterable[int] | None = None) -> dict[str, Any]:
        """Return the steps of some episodes end to end, under D4RL's names.

        The errors are the same as for `transitions`.

        Args:
            indices: The episodes to use, or None for all episodes.

        Returns:
            A dict of `[steps, ...]` with the keys "observations", "actions", "next_observations", "rewards",
            "terminals" and "timeouts". It also has "infos/KEY", "extras/KEY" and "inputs/SOURCE" for whatever else has
            a row for each step.
        """
        return as_d4rl(self.transitions(indices))

    @property
    def total_steps(self) -> int:
        """The number of steps of all episodes together."""
        return int(self.lengths.sum()) if self._steps is None else self._steps

    @property
    def returns(self) -> np.ndarray:
        """Each episode's `total_reward`, as `[episodes]` float64, or as `[episodes, k]` for vector rewards."""
        return self._scores[0]

    @property
    def lengths(self) -> np.ndarray:
        """Each episode's number of steps, as `[episodes]` int64."""
        return self._scores[1]

    @functools.cached_property
    def origins(self) -> list[dict[str, Any]]:
        """A dict for each episode that says where the episode came from.

        "dataset" and "episode" give the dataset in which it was first stored, and its index there. "recording" says
        which call of `record` on that dataset made it, counted from 0, and "algorithm_name" is from that call's
        metadata. "via" lists the `[dataset, episode]` of each copy between that dataset and this dataset.
        """
        with self._storage.opened() as files:
            numbers = progress.shown(self._numbers.tolist(), self.id)
            return [origins.of(self.metadata, k, files.episode(k).attributes([origins.ATTRIBUTE])) for k in numbers]

    def recover_environment(self, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """Make the dataset's env. This imports the modules that the dataset names, so trust its source.

        Args:
            **kwargs: Arguments for `gymnasium.make`.

        Raises:
            ValueError: The dataset has no env spec.
        """
        if self._minari.env_spec is None:
            raise ValueError(f"dataset {self.id!r} has no env spec, so its env cannot be rebuilt")
        return self._minari.recover_environment(**kwargs)  # type: ignore[no-any-return]

    @functools.cached_property
    def _scores(self) -> tuple[np.ndarray, np.ndarray]:
        returns, lengths = np.empty(len(self)), np.empty(len(self), np.int64)
        with self._storage.opened() as files:
            if len(self) and (first := files.episode(int(self._numbers[0])).read(("rewards",), slice(1))).size > 1:
                returns = np.empty((len(self), *first.shape[1:]))
            for at, number in enumerate(progress.shown(self._numbers, self.id)):
                returns[at], lengths[at] = encoding.score(files.episode(int(number)), returns.ndim > 1, self._agent)
        return returns, lengths

    def _view(self, indices: Iterable[int] | None) -> Dataset:
        return self if indices is None else self[[arguments.index("episode", k, len(self)) for k in indices]]

    def _with_steps(self) -> Dataset:
        """Return this dataset, or raise unless it has transitions of one agent."""
        if self.agents is not None:
            raise TypeError(f"expected the steps of one agent, found {list(self.agents)}; use dataset.agent(name)")
        if not len(self):
            raise ValueError(f"expected at least one episode of {self.id!r}, found none")
        return self

    def _stored_steps(self) -> StoredSteps:
        if self._agent is not None:
            raise ValueError(
                "lazy: one agent's steps do not lie together in the files. "
                "Write them as a dataset first, with datasets.combine([dataset.agent(name)], new_id)"
            )
        return StoredSteps(self._storage, self._numbers, self.lengths, self._ours, self.id)

    def _read(self) -> Iterator[Episode]:
        done = 0
        while done < len(self):
            some = self._some(self._numbers[done : done + _EPISODES_AT_ONCE])
            done += len(some)
            while some:
                yield some.pop(0)

    def _some(self, numbers: Iterable[Any]) -> list[Episode]:
        """Read the first of these episodes, and more of them while they are small."""
        found, nbytes = [], 0
        with self._storage.opened() as files:
            for number in map(int, numbers):
                episode = encoding.decode(files.episode(number), self._ours)
                found.append(episode := episode if self._agent is None else episode.agent(self._agent))
                origins.note(episode, origins.StoredAt(self, number))
                nbytes += sum(leaf.nbytes for leaf in tree.leaves((episode.obs, episode.info, episode.extras)))
                if nbytes > _BYTES_AT_ONCE:
                    break
        return found


@parts_of.register(Dataset)
def with_progress(dataset: Dataset) -> Iterator[Episode]:
    """Yield a dataset's episodes, with a progress bar if that takes long."""
    return progress.shown(dataset.episodes(), dataset.id, len(dataset))


def attributes_for_copy(source: origins.StoredAt) -> dict[str, Any]:
    """Return the attributes for a copy of a stored episode: its origin, and any of the user's own."""
    dataset: Dataset = source.dataset
    with dataset._storage.opened() as files:
        attributes = encoding.users_attributes(files.episode(source.number))
    return attributes | origins.for_copy(dataset.metadata, source.number, attributes)


def seeds_of(dataset: Dataset) -> list[tuple[int | None, bool]]:
    """Return each episode's seed, and whether it has been copied from another dataset."""
    with dataset._storage.opened() as files:
        found = [files.episode(number).attributes(["seed", origins.ATTRIBUTE]) for number in dataset._numbers.tolist()]
    return [(None if one.get("seed") is None else int(one["seed"]), origins.ATTRIBUTE in one) for one in found]


def _require_spaces(metadata: dict[str, Any]) -> None:
    """Raise if a space is missing, for which Minari would call whatever the env's spec names."""
    if missing := [name for name in _SPACES if name not in metadata]:
        raise ValueError(
            f"it has no {missing[0]}, and making its env would run code that it names. If you trust it, open the copy "
            "that minari.combine_datasets([minari.load_dataset(id)], new_id) writes"
        )
