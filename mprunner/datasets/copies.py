"""`from_episodes` and `combine`: new datasets from episodes that exist already."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np

from mprunner import tree
from mprunner.choices import Compression
from mprunner.datasets import description, origins, progress, twins
from mprunner.datasets.columns import rows_as_array
from mprunner.datasets.compression import AUTO, checked
from mprunner.datasets.dataset import Dataset, attributes_for_copy, load
from mprunner.datasets.folder import Folder
from mprunner.datasets.locations import Target, path_and_id
from mprunner.datasets.metadata import metadata_for, metadata_for_copy
from mprunner.datasets.writer import Writer
from mprunner.errors import SpaceMismatch
from mprunner.results import Episode
from mprunner.spaces.casting import describe, fit
from mprunner.spaces.codec import Codec

_BOOL, _FLOAT64 = np.dtype(bool), np.dtype(np.float64)


def from_episodes(
    source: Any,
    episodes: Iterable[Episode],
    dataset_id: Target,
    *,
    root: str | os.PathLike[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
    compression: Compression | None = AUTO,
) -> Dataset:
    """Write episodes as a new Minari dataset, bit for bit.

    Args:
        source: The runner, the env or the `Dataset` that the episodes came from.
        episodes: An iterable of `Episode` objects, such as a view of a dataset.
        dataset_id: The new dataset's id, or its folder as a `Path`.
        root: As for `record`.
        metadata: As for `record`.
        compression: As for `record`.

    Returns:
        The opened `Dataset`.

    Raises:
        FileExistsError: The dataset exists.
        SpaceMismatch: An episode does not fit the spaces of `source`.
        ValueError: There is no episode.
    """
    path, dataset_id = path_and_id(dataset_id, root)
    if isinstance(episodes, Episode):
        episodes = [episodes]
    if not isinstance(episodes, Iterable) or isinstance(episodes, str):
        raise TypeError(f"episodes: expected a Dataset or an iterable of Episodes, found {describe(episodes)}")
    described, fresh = metadata_for(dataset_id, source, metadata)
    return write(described, episodes, len(episodes) if isinstance(episodes, Sized) else None, fresh, path, compression)


def combine(
    datasets: Iterable[Dataset | str | os.PathLike[str]],
    dataset_id: Target,
    *,
    root: str | os.PathLike[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
    compression: Compression | None = AUTO,
) -> Dataset:
    """Write the episodes of several datasets as a new dataset, bit for bit.

    Args:
        datasets: The datasets to join. Each is a `Dataset`, a view of a dataset, an id in `root` or a folder.
        dataset_id: The new dataset's id, or its folder as a `Path`.
        root: As for `record`.
        metadata: As for `record`.
        compression: As for `record`.

    Returns:
        The opened `Dataset`.

    Raises:
        FileExistsError: The new dataset exists.
        SpaceMismatch: The datasets have different spaces.
        ValueError: `datasets` is empty, or two recordings played the same episodes from the same seeds.
    """
    path, dataset_id = path_and_id(dataset_id, root)
    if not isinstance(datasets, Iterable) or isinstance(datasets, str | Dataset):
        raise TypeError(f"datasets: expected a list of datasets or of their ids, found {datasets!r:.80}")
    opened = [one if isinstance(one, Dataset) else load(one, root) for one in datasets]
    if not opened:
        raise ValueError("datasets: expected at least one, found none")
    described, fresh = metadata_for_copy(dataset_id, opened, metadata)
    twins.require_no_twins(opened)
    fresh["combined_datasets"] = [one.id for one in opened]
    episodes = (episode for one in opened for episode in one)
    return write(described, episodes, sum(map(len, opened)), fresh, path, compression)


def write(
    described: description.EnvDescription,
    episodes: Iterable[Any],
    count: int | None,
    metadata: dict[str, Any],
    path: Path,
    compression: str | None,
    if_none: str = "episodes: expected at least one, found none",
) -> Dataset:
    """Write `count` episodes, or an unknown number, as a new dataset that starts with `metadata`, and open it."""
    dataset_id, compression = metadata["dataset_id"], checked(compression)
    codecs = Codec(described.observation_space, "obs"), Codec(described.action_space, "action")
    with contextlib.closing(Folder(dataset_id, path)) as folder:
        folder.require_absent()
        with Writer(folder, metadata, compression) as writer:
            for at, episode in enumerate(progress.shown(episodes, dataset_id, count)):
                source = origins.source_of(episode) if isinstance(episode, Episode) else None
                if source is not None and episode.alive is None and not len(episode.terminated):
                    continue  # the side of an agent that never acted, which Minari cannot hold
                storable = _storable(episode, at, *codecs, described.agents)
                writer.add(storable, {} if source is None else attributes_for_copy(source))
            if not writer.episodes:
                raise ValueError(if_none)
    return Dataset(folder.path)


def episode_of(
    obs: Any, next_obs: Any, action: Any, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, **more: Any
) -> Episode:
    """Return consecutive transitions as an episode without a seed, which is truncated if it has not ended."""
    obs = tree.apply(lambda seen, following: np.concatenate([seen, following[-1:]]), obs, next_obs)
    reward = reward[:, 0] if reward.shape[1:] == (1,) else reward
    truncated = truncated.copy()
    truncated[-1] |= not terminated[-1]
    return Episode(obs, action, reward, terminated, truncated, None, None, reward.sum(0), **more)


def _storable(episode: Any, at: int, observations: Codec, actions: Codec, agents: tuple[str, ...] | None) -> Episode:
    """Return an episode with arrays of the right shapes, or raise.

    Observations and actions keep their dtypes, which may not be the spaces'.
    """
    if not isinstance(episode, Episode):
        raise TypeError(f"episodes: expected Episodes, found {episode!r:.80}. For histories there is from_histories")
    try:
        if set(episode.alive or ()) != set(agents or ()):
            found = list(episode.alive) if episode.alive else "one agent"
            raise SpaceMismatch(f"expected the steps of {list(agents) if agents else 'one agent'}, found {found}")
        if not (steps := len(episode.reward) if agents is None else len(episode)):
            raise SpaceMismatch("expected at least one step, found none")
        optional = {name: getattr(episode, name) for name in ("extras", "inputs", "info", "reset_info")}
        optional = tree.apply(rows_as_array, optional)
        for name, rows in {"extras": steps, "inputs": steps, "info": steps, "reset_info": 1}.items():
            if name == "info" and origins.source_of(episode) is not None:
                continue  # Minari lets a stored episode's infos have any shape
            for leaf in tree.leaves(optional[name]):
                if leaf.shape[:1] != (rows,):
                    raise SpaceMismatch(f"{name}: expected arrays of {rows} rows, found {describe(leaf)}")
        return dataclasses.replace(
            episode,
            obs=_in_space(observations, episode.obs, steps + 1),
            action=_in_space(actions, episode.action, steps),
            reward=_of_steps(episode.reward, steps, "reward"),
            terminated=_of_steps(episode.terminated, steps, "terminated"),
            truncated=_of_steps(episode.truncated, steps, "truncated"),
            alive=episode.alive and _of_steps(episode.alive, steps, "alive"),
            seed=None if episode.seed is None else int(episode.seed),
            **optional,
        )
    except SpaceMismatch as error:
        raise SpaceMismatch(f"episode {at}: {error}") from None


def _of_steps(field: Any, steps: int, name: str) -> Any:
    """Return rewards or flags as a checked array, or as a dict of those by agent."""
    if isinstance(field, dict):
        return {agent: _of_steps(own, steps, name) for agent, own in field.items()}
    if name == "reward":
        return fit(field, (steps, *np.shape(field)[1:2]), _FLOAT64, name)
    return fit(field, (steps,), _BOOL, name)


def _in_space(codec: Codec, field: Any, rows: int) -> Any:
    """Return observations or actions as arrays, after checking that they have `rows` rows of the space's shapes."""
    columns = []
    for leaf, part in zip(codec.leaves, codec.split(field), strict=True):
        column = rows_as_array(part)
        if leaf.dtype == object:
            column = column.astype(object)
            fits = column.shape == (rows,) and all(isinstance(text, str) for text in column)
        else:
            fits = column.shape == (rows, *leaf.shape) and column.dtype.kind in "biuf"
        if not fits:
            expected = f"{rows} texts" if leaf.dtype == object else f"numbers of shape {(rows, *leaf.shape)}"
            raise SpaceMismatch(f"{leaf.name}: expected {expected}, found {describe(column)}")
        columns.append(column)
    return codec.join(columns)
