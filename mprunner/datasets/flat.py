"""`from_arrays`, which stores D4RL's flat arrays as a dataset."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces

from mprunner import arguments, tree
from mprunner.choices import Compression
from mprunner.datasets import copies
from mprunner.datasets.columns import differing_rows
from mprunner.datasets.compression import AUTO
from mprunner.datasets.dataset import Dataset
from mprunner.datasets.description import EnvDescription, loose_text
from mprunner.datasets.locations import Target, path_and_id
from mprunner.datasets.metadata import metadata_for
from mprunner.datasets.optional import by_path
from mprunner.results import Episode
from mprunner.spaces.casting import as_array, describe, fit
from mprunner.spaces.codec import MAX_DEPTH, Codec

STAND_IN = "next_obs_is_stand_in"
_NEEDED = ("observations", "actions", "rewards", "terminals")
_OWN = (*_NEEDED, "timeouts", "next_observations", "extras", "inputs")
_OTHER_NAMES = {  # which must not pass for infos
    **dict.fromkeys(("next_obs", "next_observation", "next_states", "next_state"), "next_observations"),
    **dict.fromkeys(("truncations", "truncated", "timeout"), "timeouts"),
}
_BYTES_AT_ONCE = 1 << 26


def from_arrays(
    source: Any,
    arrays: Mapping[str, Any],
    dataset_id: Target,
    *,
    root: str | os.PathLike[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
    compression: Compression | None = AUTO,
    max_steps: int | None = None,
) -> Dataset:
    """Write steps that lie end to end under D4RL's names as a new Minari dataset.

    An episode ends at a terminal, at a timeout, and wherever a next observation is not the following row's observation.
    Without "next_observations", a truncated episode loses its last step, whose outcome is unknown. A terminated episode
    then repeats its last observation, and the info "next_obs_is_stand_in" marks that step.

    Args:
        source: The runner, env or `Dataset` that gives the spaces, or the pair `(observation_space, action_space)`.
            With None, each space is the widest Box of its array's dtype.
        arrays: A dict, an open HDF5 file or a loaded `.npz`, with arrays of `[steps, ...]`. It needs "observations",
            "actions", "rewards" and "terminals". It may have "timeouts", "next_observations", "infos/KEY", "extras/KEY"
            and "inputs/SOURCE".
        dataset_id: The new dataset's id, or its folder as a `Path`.
        root: As for `record`.
        metadata: As for `record`.
        compression: As for `record`.
        max_steps: The env's time limit, which is needed if the data has neither "timeouts" nor "next_observations".

    Returns:
        The opened `Dataset`.

    Raises:
        FileExistsError: The dataset exists.
        ValueError: An array is missing or has another length, or `max_steps` is needed.
        SpaceMismatch: The observations or actions do not have the shapes of their spaces.
    """
    path, dataset_id = path_and_id(dataset_id, root)
    steps = _FlatSteps(arrays, None if max_steps is None else arguments.integer("max_steps", max_steps))
    if source is None or isinstance(source, tuple | list):
        source = EnvDescription.of_spaces(source or [_space_of(steps.columns[name]) for name in _NEEDED[:2]], "source")
    described, fresh = metadata_for(dataset_id, source, metadata)
    if_none = "arrays: expected at least one step whose outcome is known, found none"
    observations, actions = Codec(described.observation_space, "obs"), Codec(described.action_space, "action")
    episodes = (
        dataclasses.replace(one, obs=_as_declared(observations, one.obs), action=_as_declared(actions, one.action))
        for one in steps.episodes()
    )
    return copies.write(described, episodes, len(steps.stops), fresh, path, compression, if_none)


class _FlatSteps:
    """Checked arrays, and where their episodes end. Those in an HDF5 file are read an episode at a time."""

    def __init__(self, arrays: Any, max_steps: int | None) -> None:
        if not isinstance(arrays, Mapping):
            raise TypeError(
                f"arrays: expected a dict of arrays, h5py.File(path) or numpy.load(path), found {describe(arrays)}"
            )
        given = _nested({key: arrays[key] for key in arrays if str(key).partition("/")[0] != "metadata"}, 0)
        if missing := [name for name in _NEEDED if name not in given]:
            raise ValueError(f"arrays: expected {missing[0]!r} among D4RL's names, found {list(given)}")
        for name, usual in _OTHER_NAMES.items():
            if name in given and usual not in given:
                raise ValueError(f"arrays: expected D4RL's name {usual!r}, found {name!r}. Rename it")
        if max_steps is None and "timeouts" not in given and "next_observations" not in given:
            raise ValueError(
                "arrays: without 'timeouts' or 'next_observations', an episode that a time limit ended would run on "
                "into the next. Pass max_steps=, the env's limit, or add 'timeouts' that are all False if it had none"
            )
        self._terminals = _flags(given["terminals"], "terminals")
        count = len(self._terminals)
        _require_steps(given, count)
        self.columns = {name: given.pop(name) for name in _OWN if name in given}
        infos = given.pop("infos", {})
        if twice := infos.keys() & given.keys():
            raise ValueError(f"arrays: {min(twice)!r} and 'infos/{min(twice)}' would be the same info. Rename one")
        self.columns["infos"] = infos | given  # any other array counts as an info
        self._timeouts = _flags(self.columns.get("timeouts", np.zeros(count, bool)), "timeouts")
        ends = self._terminals | self._timeouts
        ends[:-1] |= self._jumps(count)
        ends[-1:] = True
        self.stops: list[int] = (np.flatnonzero(ends) + 1).tolist()
        if max_steps is not None:
            pairs = itertools.pairwise([0, *self.stops])
            self.stops = [at for start, stop in pairs for at in (*range(start + max_steps, stop, max_steps), stop)]

    def _jumps(self, count: int) -> np.ndarray:
        """Tell for each row but the last whether the following row starts somewhere else than it has led to."""
        jumps = np.zeros(max(0, count - 1), bool)
        if "next_observations" not in self.columns:
            return jumps
        obs, next_obs = self.columns["observations"], self.columns["next_observations"]
        if (shapes := tree.apply(np.shape, obs)) != (found := tree.apply(np.shape, next_obs)):
            raise ValueError(f"next_observations: expected the shape {shapes} of 'observations', found {found}")

        def compare(before: Any, after: Any) -> None:
            rows = max(1, _BYTES_AT_ONCE // max(1, before[:1].nbytes))
            for start in range(0, len(jumps), rows):
                stop = min(start + rows, len(jumps))
                jumps[start:stop] |= differing_rows(*_rounded_alike(before[start + 1 : stop + 1], after[start:stop]))

        tree.apply(compare, obs, next_obs)
        return jumps

    def episodes(self) -> Iterator[Episode]:
        for start, stop in itertools.pairwise([0, *self.stops]):
            rows = tree.apply(lambda column: _texts(column[start:stop]), self.columns)  # noqa: B023
            obs, next_obs = rows["observations"], rows.get("next_observations", rows["observations"])
            terminated, truncated = self._terminals[start:stop], self._timeouts[start:stop]
            reward = np.asarray(rows["rewards"], np.float64)
            more = {"extras": rows.get("extras", {}), "inputs": rows.get("inputs", {}), "info": rows["infos"]}
            episode = copies.episode_of(obs, next_obs, rows["actions"], reward, terminated, truncated, **more)
            if "next_observations" in rows:
                yield episode
            elif terminated[-1]:
                yield dataclasses.replace(episode, info=episode.info | {STAND_IN: terminated})
            elif stop - start > 1:
                yield _without_last_step(episode)


def _require_steps(given: dict[str, Any], count: int) -> None:
    """Raise unless every array has a row of numbers or text for each step, and name the array that does not."""
    for path, node in by_path(given):
        name = "/".join(path)
        if node.shape[:1] != (count,):
            raise ValueError(f"{name}: expected {count} rows, as 'terminals' has, found shape {node.shape}")
        if name in ("infos", "extras", "inputs") or (count and node.dtype == object and isinstance(node[0], dict)):
            raise ValueError(f"{name}: expected an array for each of its entries, under names such as '{name}/KEY'")


def _rounded_alike(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two arrays that are equal wherever one had the other's value in a narrower type of float."""
    if one.dtype.kind == other.dtype.kind == "f":
        narrow = min(one.dtype, other.dtype, np.dtype(np.float32), key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            return np.where((one.astype(narrow) == other) | (one == other.astype(narrow)), other, one), other
    return one, other


def _as_declared(codec: Codec, field: Any) -> Any:
    """Give a space of whole numbers its dtype and shape. Flat data often has a Discrete as floats, or as a column."""
    columns = []
    for leaf, column in zip(codec.leaves, codec.split(field), strict=True):
        if leaf.dtype.kind in "iu":
            column = column[:, 0] if column.shape[1:] == (1,) and not leaf.shape else column
            column = fit(column, (len(column), *leaf.shape), leaf.dtype, leaf.name)
        columns.append(column)
    return codec.join(columns)


def _without_last_step(episode: Episode) -> Episode:
    """Leave out a step whose outcome is unknown. Its reward still counts towards `total_reward`."""
    names = ("obs", "action", "reward", "terminated", "extras", "inputs", "info")
    fields = {name: tree.apply(lambda column: column[:-1], getattr(episode, name)) for name in names}
    fields["info"][STAND_IN] = fields["terminated"]
    return dataclasses.replace(episode, truncated=episode.truncated[1:], **fields)


def _nested(node: Any, depth: int) -> Any:
    """Return nested dicts and tuples of arrays. A "/" in a key nests, as it does in HDF5."""
    if depth > MAX_DEPTH:
        raise ValueError(f"arrays: expected them nested at most {MAX_DEPTH} deep")
    if isinstance(node, Mapping):
        parts = {tuple(str(key).split("/")) if depth == 0 else (key,): node[key] for key in node}
        return tree.from_paths((path, _nested(part, depth + 1)) for path, part in parts.items())
    if isinstance(node, tuple):
        return tuple(_nested(part, depth + 1) for part in node)
    return node if isinstance(node, h5py.Dataset) else as_array(node)


def _texts(rows: np.ndarray) -> np.ndarray:
    """Return strings as an array of `str` objects, and any other array as it is. HDF5 gives them as bytes."""
    if rows.dtype.kind == "S" or (rows.dtype == object and all(type(item) is bytes for item in rows.flat)):
        rows = np.char.decode(rows.astype("S"))
    return rows.astype(object) if rows.dtype.kind == "U" else rows


def _flags(column: Any, name: str) -> np.ndarray:
    flags = np.asarray(column)
    if flags.shape[1:] not in ((), (1,)) or not flags.ndim or not np.isin(flags, (0, 1)).all():
        raise ValueError(f"{name}: expected 0 or 1 for each row, found {describe(flags)} with other values or axes")
    return flags.reshape(-1).astype(bool)


def _space_of(node: Any) -> spaces.Space[Any]:
    """Return the widest space of an array's rows, since its values cannot show the true bounds."""
    if isinstance(node, dict):
        return spaces.Dict([(key, _space_of(part)) for key, part in node.items()])
    if isinstance(node, tuple):
        return spaces.Tuple(map(_space_of, node))
    kind, shape = node.dtype.kind, node.shape[1:]
    if kind in "OSU":
        return loose_text()
    if kind in "iu":
        return spaces.Box(np.iinfo(node.dtype).min, np.iinfo(node.dtype).max, shape, node.dtype.type)
    low, high = (0, 1) if kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, shape, node.dtype.type)
