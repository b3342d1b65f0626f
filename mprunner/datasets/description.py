"""The metadata with which a dataset starts, and the checks that Minari can hold its env."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import string
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import minari
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from minari.serialization import serialize_space

from mprunner import __version__, arguments, handlers
from mprunner.core.config import RunnerConfig
from mprunner.datasets import encoding
from mprunner.datasets.dataset import Dataset
from mprunner.envs import wrappers
from mprunner.envs.agents import agents_in
from mprunner.errors import SpaceMismatch
from mprunner.multi import MultiEpisodeRunner, collector_of
from mprunner.runner import DEFAULT_MAX_STEPS, EpisodeRunner
from mprunner.serialize import pickling
from mprunner.spaces import forms

_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text)
_LOOSE_TEXT_LENGTH = 1024  # only declared; longer strings are stored whole
_LISTS = ("author", "author_email", "requirements")  # Minari would take a string letter by letter
_OF_ONE_DATASET = ("combined_datasets", "env_spec")


@dataclasses.dataclass(frozen=True)
class EnvDescription:
    """The env that a dataset comes from. `spec` is an `EnvSpec`, or the reason why there is none."""

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    spec: EnvSpec | str
    max_steps: int

    @classmethod
    def of(cls, source: Any, name: str) -> EnvDescription:
        """Of a runner or an env, given as the argument `name`. Refuses what Minari cannot hold."""
        if isinstance(source, MultiEpisodeRunner):
            env, agents, spec = source, collector_of(source).schema.agents, _common_spec(source)
        else:
            env = source.env if isinstance(source, EpisodeRunner) else source
            if not hasattr(env, "observation_space"):
                raise TypeError(f"{name}: expected a runner or an env, found {source!r:.80}")
            agents = (
                getattr(env, "possible_agents", ()) if wrappers.has_agents(env) else agents_in(env.observation_space)
            )
            spec = getattr(env, "spec", None)
        if agents is not None:
            raise TypeError(f"{name}: a Minari dataset holds one agent, found a multi-agent env with {agents!r:.80}")
        limit = source.max_steps if isinstance(source, MultiEpisodeRunner | EpisodeRunner) else DEFAULT_MAX_STEPS
        spec = spec if isinstance(spec, EnvSpec | str) else "it has none, as gymnasium.make did not make it"
        return cls(_storable(env.observation_space, "obs"), _storable(env.action_space, "action"), spec, limit)


def made_alike(config: RunnerConfig) -> bool:
    """Whether every env was made the same way, and given the same values by `set_attr`."""
    values = {key: assignment.value for key, assignment in config.assignments.items()}
    envs, names = range(config.n_envs), {key[1:] for key in values}
    same_values = all(values.get((env, *name)) == values.get((0, *name)) for name in names for env in envs)
    return same_values and all(source is config.sources[0] for source in config.sources)


def _spec_of_native(runner: MultiEpisodeRunner) -> EnvSpec | str:
    config = collector_of(runner).config
    source = config.sources[0]
    if not (isinstance(source, EnvSpec) and made_alike(config)):
        return "it is a native env, which has a spec only if it is made from an id"
    with contextlib.closing(gymnasium.make(source)) as single:
        is_alike = single.observation_space.shape == runner.observation_space.shape
    return source if is_alike else "the native env's observations are not those of the single env"


def _common_spec(runner: MultiEpisodeRunner) -> Any:
    collector = collector_of(runner)
    if collector.config.assignments:
        return f"set_attr has changed its {next(iter(collector.config.assignments.values())).name!r}"
    if collector.config.native:
        return _spec_of_native(runner)
    if collector.spec is None:
        return None
    spec = pickling.loads(collector.spec)
    if not made_alike(collector.config) and any(repr(other) != repr(spec) for other in runner.get_attr("spec")):
        return "the runner's envs have different specs"
    return spec


def _storable(space: spaces.Space[Any], name: str) -> spaces.Space[Any]:
    """`space` as Minari can declare it."""
    if isinstance(space, spaces.Dict):
        for key in space.spaces:
            if not isinstance(key, str) or key in ("", ".") or "/" in key or not key.isprintable():
                raise ValueError(f'{name}: Minari needs Dict keys that are printable text without "/", found {key!r}')
        return spaces.Dict([(key, _storable(part, f"{name}[{key!r}]")) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_storable(part, f"{name}[{at}]") for at, part in enumerate(space.spaces))
    if isinstance(space, _LEAVES):
        return space
    if isinstance(forms.form_of(space)[0], forms.TextForm):  # such as MiniGrid's missions
        return spaces.Text(_LOOSE_TEXT_LENGTH, min_length=0, charset=string.printable)
    raise TypeError(
        f"{name}: a Minari dataset cannot hold a {type(space).__name__} space. Expected Box, Discrete, "
        "MultiDiscrete, MultiBinary, Text, or a Dict or Tuple of them; wrap the env to convert or drop it"
    )


def describe(dataset_id: str, described: EnvDescription, given: Any) -> dict[str, Any]:
    """The metadata of an empty dataset. Warns if its env cannot be recovered."""
    metadata = _without_env(dataset_id, described, given)
    try:
        metadata["env_spec"] = _spec_json(described)
    except Exception as error:  # whatever the env raises when it is rebuilt
        handlers.pass_on(error)
        _warn_of_no_spec(dataset_id, error)
    return metadata


def describe_copy(dataset_id: str, sources: Sequence[Dataset], given: Any) -> tuple[EnvDescription, dict[str, Any]]:
    """The same for the episodes of other datasets. It keeps the entries on which they agree, and all their authors."""
    first = sources[0]
    for other in sources:
        require_same_spaces(first, other.observation_space, other.action_space, f"those of {other.id!r}")
    described = EnvDescription(first.observation_space, first.action_space, "", DEFAULT_MAX_STEPS)
    metadata = _without_env(dataset_id, described, given)
    for key, value in first.metadata.items():
        if key not in (*metadata, *_LISTS, *_OF_ONE_DATASET) and all(one.metadata.get(key) == value for one in sources):
            metadata[key] = value
    for key in _LISTS:
        if found := sorted({name for one in sources for name in one.metadata.get(key) or ()}):
            metadata.setdefault(key, found)
    if any(
        one.metadata.get("jpeg_encoding", True) or one.metadata.get("mprunner", {}).get("had_jpeg") for one in sources
    ):
        metadata["mprunner"]["had_jpeg"] = True  # so its images may not be the env's own
    specs = [json.loads(one.metadata.get("env_spec") or "null") for one in sources]
    if any(spec != specs[0] for spec in specs):
        _warn_of_no_spec(dataset_id, "the datasets have different env specs")
    elif specs[0] is not None:
        metadata["env_spec"] = first.metadata["env_spec"]
    return described, metadata


def require_same_spaces(dataset: Dataset, observations: Any, actions: Any, whose: str) -> None:
    for expected, found in ((dataset.observation_space, observations), (dataset.action_space, actions)):
        if expected != found:
            raise SpaceMismatch(f"expected the spaces of {dataset.id!r} to be {whose}, found {expected} and {found}")


def _warn_of_no_spec(dataset_id: str, reason: object) -> None:
    arguments.warn(
        f"dataset {dataset_id!r}: this env cannot be rebuilt from its spec, so recover_environment() will not "
        f"work: {reason}"
    )


def _without_env(dataset_id: str, described: EnvDescription, given: Any) -> dict[str, Any]:
    metadata = {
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
    return metadata | own_metadata(given, [*metadata, "env_spec"])


def own_metadata(given: Any, reserved: list[str]) -> dict[str, Any]:
    """The user's entries, as JSON would give them back."""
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
    if isinstance(value, EnvSpec):
        return value.to_json()
    raise TypeError(f"found {type(value).__name__}")


def _spec_json(described: EnvDescription) -> str:
    """The spec as Minari stores it, with the runner's time limit. Raises if it would not give this env."""
    if isinstance(described.spec, str):
        raise ValueError(described.spec)
    spec = dataclasses.replace(described.spec, entry_point=_importable(described.spec.entry_point))
    if callable(spec.vector_entry_point):
        spec.vector_entry_point = None
    for wrapper in spec.additional_wrappers:
        _importable(wrapper.entry_point)
        if wrapper.kwargs is None:
            raise ValueError(f"its wrapper {wrapper.name} does not use gymnasium.utils.RecordConstructorArgs")
    if described.max_steps != DEFAULT_MAX_STEPS:
        if spec.additional_wrappers:  # they may skip frames, and the runner counts outside them
            limit = WrapperSpec("TimeLimit", "gymnasium.wrappers:TimeLimit", {"max_episode_steps": described.max_steps})
            spec.additional_wrappers += (limit,)
        else:
            spec.max_episode_steps = min(described.max_steps, spec.max_episode_steps or described.max_steps)
    text = spec.to_json()
    if EnvSpec.from_json(text) != spec:  # tuples come back as lists, which only some envs take
        gymnasium.make(EnvSpec.from_json(text)).close()
    return text


def _importable(entry_point: Any) -> str:
    if not isinstance(entry_point, str):
        if not (hasattr(entry_point, "__qualname__") and pickling.by_reference(entry_point)):
            raise ValueError(f"another process cannot import {entry_point!r:.80}")
        entry_point = f"{entry_point.__module__}:{entry_point.__qualname__}"
    module, _, name = entry_point.partition(":")
    if module in ("__main__", "__mp_main__") or "." in name:
        raise ValueError(f"another process cannot import {entry_point}")
    return str(entry_point)
