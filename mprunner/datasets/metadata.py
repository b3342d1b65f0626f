"""Builds the metadata with which a dataset starts."""

from __future__ import annotations

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import minari
import numpy as np
from gymnasium.envs.registration import EnvSpec
from minari.serialization import serialize_space

from mprunner import __version__, arguments, interrupts
from mprunner.datasets import encoding
from mprunner.datasets.dataset import Dataset
from mprunner.datasets.description import EnvDescription, spec_json
from mprunner.errors import SpaceMismatch

_LISTS = ("author", "author_email", "requirements")  # Minari would take a string letter by letter
_OF_ONE_DATASET = ("combined_datasets", "env_spec")


def new_metadata(dataset_id: str, described: EnvDescription, given: Any) -> dict[str, Any]:
    """Return the metadata of an empty dataset. Warns if its env should have a spec, and cannot be recovered."""
    metadata: dict[str, Any] = {
        "dataset_id": dataset_id,
        "total_episodes": 0,
        "total_steps": 0,
        "dataset_size": 0.0,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": minari.__version__,
        "observation_space": serialize_space(described.observation_space),
        "action_space": serialize_space(described.action_space),
        "mprunner": {"format": encoding.FORMAT, "version": __version__, "complete": False, "bytes": 0},
    }
    metadata["mprunner"]["key"] = secrets.token_hex(8)  # by which a reader knows that it is still the same dataset
    if described.agents is not None:
        metadata["mprunner"]["agents"] = list(described.agents)
    metadata |= checked_entries(given, [*metadata, "env_spec"])
    if described.spec is not None:
        with interrupts.held(but_ctrl_c=True):
            try:
                metadata["env_spec"] = spec_json(described.spec, described.max_steps)
            except Exception as error:  # whatever the env raises when it is rebuilt
                _warn_of_no_spec(dataset_id, error)
    return metadata


def metadata_for(dataset_id: str, source: Any, given: Any) -> tuple[EnvDescription, dict[str, Any]]:
    """Return the env and the metadata of an empty dataset for the episodes of a dataset, runner, env or description."""
    if isinstance(source, Dataset):
        return metadata_for_copy(dataset_id, [source], given)
    described = source if isinstance(source, EnvDescription) else EnvDescription.of(source, "source")
    return described, new_metadata(dataset_id, described, given)


def metadata_for_copy(dataset_id: str, sources: Sequence[Dataset], given: Any) -> tuple[EnvDescription, dict[str, Any]]:
    """Return the env and the metadata of an empty dataset for the episodes of `sources`.

    It keeps the entries on which they agree, and all their authors.
    """
    first = sources[0]
    for other in sources:
        require_same_spaces(first, other.observation_space, other.action_space, f"those of {other.id!r}")
    described = EnvDescription(first.observation_space, first.action_space, agents=first.agents)
    metadata = new_metadata(dataset_id, described, given)
    for key, value in first.metadata.items():
        if key not in (*metadata, *_LISTS, *_OF_ONE_DATASET) and all(one.metadata.get(key) == value for one in sources):
            metadata[key] = value
    for key in _LISTS:
        if found := sorted({name for one in sources for name in one.metadata.get(key) or ()}):
            metadata.setdefault(key, found)
    if any(may_have_jpeg(one.metadata) for one in sources):
        metadata["mprunner"]["had_jpeg"] = True  # so its images may not be the env's own
    specs = [json.loads(one.metadata.get("env_spec") or "null") for one in sources]
    if any(spec != specs[0] for spec in specs):
        _warn_of_no_spec(dataset_id, "the datasets have different env specs")
    elif specs[0] is not None:
        metadata["env_spec"] = first.metadata["env_spec"]
    return described, metadata


def may_have_jpeg(metadata: Mapping[str, Any]) -> bool:
    """Tell whether a dataset's images were stored as JPEG, there or in a dataset from which they were copied."""
    return bool(metadata.get("jpeg_encoding", True) or metadata.get("mprunner", {}).get("had_jpeg"))


def require_same_spaces(dataset: Dataset, observations: Any, actions: Any, whose: str) -> None:
    """Raise `SpaceMismatch` unless `dataset` has these spaces. `whose` names them in the message."""
    for expected, found in ((dataset.observation_space, observations), (dataset.action_space, actions)):
        if expected != found:
            raise SpaceMismatch(f"expected the spaces of {dataset.id!r} to be {whose}, found {expected} and {found}")


def _warn_of_no_spec(dataset_id: str, reason: object) -> None:
    arguments.warn(
        f"dataset {dataset_id!r}: this env cannot be rebuilt from its spec, so recover_environment() will not "
        f"work: {reason}"
    )


def checked_entries(given: Any, reserved: list[str]) -> dict[str, Any]:
    """Return the user's entries as JSON would give them back. Raises for a `reserved` key or a wrong type."""
    if not (given is None or isinstance(given, Mapping)):
        raise TypeError(f'metadata: expected a dict, such as {{"algorithm_name": "PPO"}}, found {given!r:.80}')
    entries = {}
    for key, value in (given or {}).items():
        if key in reserved or not isinstance(key, str):
            raise ValueError(f"metadata: expected text keys other than the dataset's own, found {key!r}")
        try:
            entries[key] = json.loads(
                json.dumps([value] if key in _LISTS and isinstance(value, str) else value, default=_plain)
            )
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(f"metadata[{key!r}]: expected what JSON can hold: {error}") from None
        if key in _LISTS and not (isinstance(entries[key], list) and all(isinstance(x, str) for x in entries[key])):
            raise TypeError(f"metadata[{key!r}]: expected a string or a list of them, found {value!r:.80}")
        if key == "eval_env_spec" and not isinstance(entries[key], str):
            raise TypeError(f"metadata[{key!r}]: expected an EnvSpec or its JSON text, found {value!r:.80}")
    return entries


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return list(value)
    if isinstance(value, EnvSpec):
        return value.to_json()
    raise TypeError(f"found {type(value).__name__}")
