"""Describes a dataset's env, and checks that Minari can hold its spaces and rebuild it from its spec."""

from __future__ import annotations

import contextlib
import dataclasses
import string
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from mprunner.envs import wrappers
from mprunner.envs.agents import agents_in
from mprunner.jobs.plan import made_alike
from mprunner.multi import MultiEpisodeRunner, collector_of
from mprunner.runner import DEFAULT_MAX_STEPS, EpisodeRunner
from mprunner.serialize import pickling
from mprunner.spaces import forms

_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text)
_LOOSE_TEXT_LENGTH = 1024  # only declared; longer strings are stored whole
_ONLY_WATCHING = ("stable_baselines3.common.monitor:Monitor",)  # wrappers that change no step, and note no arguments


@dataclasses.dataclass(frozen=True)
class EnvDescription:
    """The env that a dataset comes from.

    `spec` is an `EnvSpec`, or the reason why the env has none, or None where no spec is expected.
    """

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    spec: EnvSpec | str | None = None
    max_steps: int = DEFAULT_MAX_STEPS
    agents: tuple[str, ...] | None = None  # by which both spaces are Dicts

    @classmethod
    def of(cls, source: Any, name: str) -> EnvDescription:
        """Describe a runner or an env, which was given as the argument `name`. Refuses what Minari cannot hold."""
        if isinstance(source, MultiEpisodeRunner):
            env, agents, spec = source, collector_of(source).schema.agents, _common_spec(source)
        else:
            env = source.env if isinstance(source, EpisodeRunner) else source
            if not hasattr(env, "observation_space"):
                raise TypeError(f"{name}: expected a runner or an env, found {source!r:.80}")
            if wrappers.has_agents(env) or agents_in(env.observation_space) is not None:
                raise TypeError(f"{name}: expected the MultiEpisodeRunner of a multi-agent env, found {source!r:.80}")
            agents, spec = None, getattr(env, "spec", None)
        limit = source.max_steps if isinstance(source, MultiEpisodeRunner | EpisodeRunner) else DEFAULT_MAX_STEPS
        spec = spec if isinstance(spec, EnvSpec | str) else "it has none, as gymnasium.make did not make it"
        if agents is not None:  # Minari can rebuild only Gymnasium's envs
            spec = None
        return cls(_storable(env.observation_space, "obs"), _storable(env.action_space, "action"), spec, limit, agents)

    @classmethod
    def of_spaces(cls, pair: Any, name: str) -> EnvDescription:
        """Describe an env of which only the two spaces are known."""
        if len(pair) != 2 or not all(isinstance(space, spaces.Space) for space in pair):
            raise TypeError(f"{name}: expected (observation_space, action_space), found {pair!r:.80}")
        return cls(_storable(pair[0], "obs"), _storable(pair[1], "action"))


def _spec_of_native(runner: MultiEpisodeRunner) -> EnvSpec | str:
    """Return the spec of one env of a native runner, or the reason why there is none."""
    config = collector_of(runner).config
    source = config.sources[0]
    if not (isinstance(source, EnvSpec) and made_alike(config)):
        return "it is a native env, which has a spec only if it is made from an id"
    with contextlib.closing(gymnasium.make(source)) as single:
        is_alike = single.observation_space.shape == runner.observation_space.shape
    return source if is_alike else "the native env's observations are not those of the single env"


def _common_spec(runner: MultiEpisodeRunner) -> Any:
    """Return the spec that all of a runner's envs share, or the reason why they share none, or None."""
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


def loose_text() -> spaces.Text:
    """Return the space that a dataset declares for strings whose own space is unknown or cannot be stored."""
    return spaces.Text(_LOOSE_TEXT_LENGTH, min_length=0, charset=string.printable)


def _storable(space: spaces.Space[Any], name: str) -> spaces.Space[Any]:
    """Return `space` as Minari can declare it."""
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
        return loose_text()
    raise TypeError(
        f"{name}: a Minari dataset cannot hold a {type(space).__name__} space. Expected Box, Discrete, "
        "MultiDiscrete, MultiBinary, Text, or a Dict or Tuple of them; wrap the env to convert or drop it"
    )


def spec_json(spec: EnvSpec | str, max_steps: int) -> str:
    """Return a spec as Minari stores it, with the runner's time limit. Raises if it would not give this env."""
    if isinstance(spec, str):
        raise ValueError(spec)
    spec = dataclasses.replace(spec, entry_point=_importable(spec.entry_point))
    if callable(spec.vector_entry_point):
        spec.vector_entry_point = None
    spec.additional_wrappers = tuple(one for one in spec.additional_wrappers if one.entry_point not in _ONLY_WATCHING)
    for wrapper in spec.additional_wrappers:
        _importable(wrapper.entry_point)
        if wrapper.kwargs is None:
            raise ValueError(f"its wrapper {wrapper.name} does not use gymnasium.utils.RecordConstructorArgs")
    if max_steps != DEFAULT_MAX_STEPS:
        if spec.additional_wrappers:  # they may skip frames, and the runner counts outside them
            limit = WrapperSpec("TimeLimit", "gymnasium.wrappers:TimeLimit", {"max_episode_steps": max_steps})
            spec.additional_wrappers += (limit,)
        else:
            spec.max_episode_steps = min(max_steps, spec.max_episode_steps or max_steps)
    text = spec.to_json()
    if EnvSpec.from_json(text) != spec:  # tuples come back as lists, which only some envs take
        gymnasium.make(EnvSpec.from_json(text)).close()
    return text


def _importable(entry_point: Any) -> str:
    """Return an entry point as `module:name`. Raises if another process could not import it."""
    if not isinstance(entry_point, str):
        if not (hasattr(entry_point, "__qualname__") and pickling.by_reference(entry_point)):
            raise ValueError(f"another process cannot import {entry_point!r:.80}")
        entry_point = f"{entry_point.__module__}:{entry_point.__qualname__}"
    module, _, name = entry_point.partition(":")
    if module in ("__main__", "__mp_main__") or "." in name:
        raise ValueError(f"another process cannot import {entry_point}")
    return str(entry_point)
