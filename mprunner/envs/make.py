"""Turns what a user names as an env into a function that makes it in a worker."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from mprunner.envs import compatibility, native_seeds, wrappers
from mprunner.envs.adapter import first_answer

EnvSource = EnvSpec | Callable[..., Any]


def resolve(env_id: Any, name: str = "env_id") -> EnvSource:
    """Return a spec or a function for the argument `name`. An id is looked up here, since workers may lack it."""
    if isinstance(env_id, str):
        return _look_up(env_id, name)
    if isinstance(env_id, EnvSpec) or (callable(env_id) and not wrappers.is_env(env_id)):
        return env_id  # type: ignore[no-any-return]
    hint = "; pass a function that makes one, such as lambda: MyEnv()" if wrappers.is_env(env_id) else ""
    raise TypeError(f"{name}: expected an id, an EnvSpec or a function that makes an env, found {env_id!r}{hint}")


def _look_up(env_id: str, name: str) -> EnvSource:
    """Ask each library's registry for an id, which may begin with a module to import, as in `package:Id`."""
    module, _, plain_id = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    source: EnvSource | None = first_answer(lambda adapter: adapter.find_env(plain_id))
    if source is not None:
        return source
    try:
        return gymnasium.spec(plain_id)  # which raises, and says what is wrong with the id
    except gymnasium.error.Error as error:
        close = _close_ids(plain_id)
        raise ValueError(
            f"{name}: no env is registered as {env_id!r} ({error}). "
            + (f"Close ids: {', '.join(close)}. " if close else "")
            + 'If a package registers it, import that first or write "package:Id".'
        ) from None


def _close_ids(env_id: str) -> list[str]:
    """Return the registered ids that look like `env_id`. Neither letter case nor a missing namespace counts."""
    by_name: dict[str, list[str]] = {}
    for known in gymnasium.registry:
        by_name.setdefault(known.rpartition("/")[2].lower(), []).append(known)
    close = difflib.get_close_matches(env_id.rpartition("/")[2].lower(), list(by_name), 3)
    return [known for name in close for known in by_name[name]]


def make(source: EnvSource) -> Any:
    """Make an env, and give it Gymnasium's interface if it has another."""
    return compatibility.adapt(make_unadapted(source))


def make_unadapted(source: EnvSource) -> Any:
    """Make an env, with whichever interface it has."""
    return gymnasium.make(source) if isinstance(source, EnvSpec) else source()


def make_native(
    source: EnvSource, num_envs: int, max_steps: int | None, seed: int
) -> gymnasium.vector.VectorEnv[Any, Any, Any]:
    """Make a natively vectorised env. Only its own time limit can truncate single episodes."""
    if not isinstance(source, EnvSpec):
        env = source(num_envs, **native_seeds.keywords_for(source, seed))
    else:
        limit = source.max_episode_steps
        kwargs: dict[str, Any] = {"max_episode_steps": min(limit, max_steps)} if limit and max_steps else {}
        env = gymnasium.make_vec(source, num_envs, vectorization_mode="vector_entry_point", **kwargs)
    if not isinstance(env, gymnasium.vector.VectorEnv) or env.num_envs != num_envs:
        raise TypeError(f"env_id: with native=True, expected a VectorEnv of {num_envs} envs, found {env!r}")
    return env


def check_native(source: EnvSource, max_steps: int | None) -> None:
    """Raise ValueError if `make_native` could not make this env with this limit."""
    if isinstance(source, EnvSpec) and source.vector_entry_point is None:
        raise ValueError(f"native=True: {source.id} has no vector entry point; pass a function num_envs -> VectorEnv")
    if max_steps is not None and not getattr(source, "max_episode_steps", None):
        raise ValueError("max_steps: a native env resets itself, so give it a time limit of its own instead")
