"""Makes the env and the runner that a command line names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from mprunner import signatures
from mprunner.cli import literals, parameters, sources, values
from mprunner.envs import make
from mprunner.multi import MultiEpisodeRunner
from mprunner.runner import DEFAULT_MAX_STEPS
from mprunner.workers.system import available_cores

_WRAPPER_FORMS = "a name in gymnasium.wrappers, module:name or file.py:name, with any arguments as in 'Name(4, key=1)'"

Wrappers = Sequence[str | Callable[[Any], Any]]
"""The texts of --wrapper, and functions that wrap an env."""


@dataclass(frozen=True)
class Maker:
    """Makes the env, with any further keywords for it."""

    source: make.EnvSource
    kwargs: dict[str, Any]
    wrappers: list[Callable[[Any], Any]]

    def __call__(self, **more: Any) -> Any:
        make_one = functools.partial(gymnasium.make, self.source) if isinstance(self.source, EnvSpec) else self.source
        try:
            env = make_one(**self.kwargs | more)
        except TypeError as error:
            if more and "render_mode" in str(error):
                error.add_note("for a video, ENV must take render_mode")
            elif self.kwargs or "required" in str(error):
                error.add_note("see --env-kwargs")
            raise
        try:
            return functools.reduce(lambda inner, wrap: wrap(inner), self.wrappers, env)
        except Exception as error:
            error.add_note("see --wrapper")
            raise


def maker(env: str, kwargs: dict[str, Any], wrappers: Wrappers = ()) -> Maker:
    """Return the `Maker` for the texts of ENV and --wrapper, and the entries of --env-kwargs."""
    named = _named(env)
    return Maker(named, arguments(named, kwargs), [_wrapper(one) if isinstance(one, str) else one for one in wrappers])


def arguments(source: make.EnvSource, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of --env-kwargs as the values that this env's parameters take."""
    functions: list[Any] = [source]
    if kwargs and isinstance(source, EnvSpec):
        functions = [gymnasium.make, _creator(source)]
    defaults = source.kwargs if isinstance(source, EnvSpec) else {}
    return values.for_parameters(kwargs, lambda name: parameters.find(name, functions, defaults))


def source(env: str, kwargs: dict[str, Any], wrappers: Wrappers = ()) -> Any:
    """Return what a runner takes as `env_id`: a `Maker`, or the bare spec or function if that is enough."""
    made = maker(env, kwargs, wrappers)
    return made if kwargs or wrappers else made.source


def is_id(env: str) -> bool:
    """Tell whether ENV names a registered env, and not a function."""
    return isinstance(_named(env), EnvSpec)


def takes_render_mode(env: str) -> bool:
    """Tell whether the env that ENV names has a parameter `render_mode`."""
    function = _creator(_named(env))
    return function is not None and "render_mode" in signatures.of(function).parameters


def _creator(source: make.EnvSource) -> Any:
    """Return the function or class that makes the env, or None for a spec that has none."""
    entry = source.entry_point if isinstance(source, EnvSpec) else source
    return load_env_creator(entry) if isinstance(entry, str) else entry


def _named(env: str) -> make.EnvSource:
    """Find the spec or the function that ENV names. A registered id comes before a function or class of that name."""
    if env.endswith(".py"):
        raise ValueError(f"ENV: expected a function or an id after the file, as in {env}:make_env")
    where, _, name = env.rpartition(":")
    if not where:
        return make.resolve(env, "ENV")
    module = sources.module_at(where, "ENV")
    try:
        return make.resolve(name, "ENV")
    except ValueError:
        if not all(map(str.isidentifier, name.split("."))):
            raise
    return make.resolve(sources.attribute_of(module, where, name, "ENV"), "ENV")


def _wrapper(text: str) -> Callable[[Any], Any]:
    """Return a function that puts the wrapper which `text` names around an env."""
    path, opening, rest = text.strip().partition("(") if text.rstrip().endswith(")") else (text.strip(), "", "")
    try:
        args, kwargs = literals.arguments(opening + rest or "()")
    except ValueError:
        raise ValueError(f"--wrapper: expected {_WRAPPER_FORMS}, found {text!r:.80}") from None
    if path.endswith(".py"):
        raise ValueError(f"--wrapper: expected the wrapper's name after the file, as in {path}:MyWrapper")
    where, _, name = path.rpartition(":" if ":" in path else ".")
    where = {"": "gymnasium.wrappers", "gym.wrappers": "gymnasium.wrappers"}.get(where, where)
    wrap = sources.attribute_of(sources.module_at(where, "--wrapper"), where, name, "--wrapper")
    return lambda env: wrap(env, *args, **kwargs)


def start(
    env: str,
    env_kwargs: dict[str, Any],
    runners: int | None,
    envs_per_runner: int,
    max_steps: int | None = None,
    wrappers: Wrappers = (),
    **more: Any,
) -> MultiEpisodeRunner:
    """Start a runner, by default with one worker for each core."""
    return MultiEpisodeRunner(
        source(env, env_kwargs, wrappers),
        max_steps or DEFAULT_MAX_STEPS,
        runners or available_cores(),
        envs_per_runner=envs_per_runner,
        **more,
    )
