"""Finds the policy that the text of --policy names. Loading one runs its code, as importing it would."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from gymnasium.vector.utils import batch_space

from mprunner import libraries, signatures
from mprunner.acceleration import accelerated
from mprunner.cli import envs, sources
from mprunner.cli.options import POLICY_HELP
from mprunner.policy import files, hints
from mprunner.policy.calling import DETERMINISTIC, is_named, with_keyword


def load(
    text: str, spaces: tuple[Any, Any], vecnormalize: str | None, deterministic: bool, accelerate: bool = False
) -> Any:
    """Return the policy that `text` names. `spaces` are the env's observation and action spaces."""
    policy = _named(text, spaces, vecnormalize)
    if deterministic:
        policy, takes_it = with_keyword(policy, DETERMINISTIC, True)
        if not takes_it:
            raise ValueError(f"--deterministic: the policy {text} has no parameter named deterministic. Leave that out")
    return accelerated.accelerate(policy) if accelerate and not is_named(policy) else policy


def is_sb3(text: str) -> bool:
    """Tell whether `text` names a file that Stable-Baselines3 saved."""
    return not is_named(text.lower()) and files.is_sb3_archive(_file(text))


def _file(text: str) -> Path:
    """Return the file that `text` names. For Stable-Baselines3 it may leave out ".zip", or be the model's folder."""
    path = Path(text).expanduser()
    if not path.is_file() and Path(f"{path}.zip").is_file():
        return Path(f"{path}.zip")
    return files.model_in(path) if text and path.is_dir() else path


def _adapter(text: str) -> files.PolicyFileAdapter:
    libraries.load("stable_baselines3" if is_sb3(text) else "torch")
    return files.adapter_for(_file(text))


def env_options(
    texts: Sequence[str], vecnormalize: str | None, env: str, env_kwargs: dict[str, Any], wrappers: Any, **_: Any
) -> dict[str, Any]:
    """Return `env_kwargs` and `wrappers`, with those that were saved with the policies. All play in that one env."""
    if vecnormalize is not None and not any(map(is_sb3, texts)):
        raise ValueError(f"--vecnormalize: expected an SB3 .zip as --policy, found {', '.join(texts)}")
    saved = {text: one for text in filter(is_sb3, texts) if (one := _adapter(text).training_env(_file(text)))}
    first = next(iter(saved.values()), files.TrainingEnv({}, None))
    if others := [text for text, one in saved.items() if one != first]:
        raise ValueError(
            f"--policy: {next(iter(saved))} and {others[0]} were trained with different env arguments, wrappers or "
            "frame stacks, so they cannot play in one env. Run the command for each, with the same --seed"
        )
    return {
        "env_kwargs": first.kwargs | env_kwargs if first.kwargs and envs.is_id(env) else env_kwargs,
        "wrappers": (*wrappers, first.wrap) if first.wrap else wrappers,
    }


@contextlib.contextmanager
def explaining_batches(policies: Iterable[Any], space: Any) -> Iterator[None]:
    """Add a note to the error of a policy that was written for one observation."""
    try:
        yield
    except Exception as error:
        notes = getattr(error, "__notes__", ())
        if hints.BATCHES in notes or any(_takes_only_one(policy, space) for policy in policies):
            shape = "" if not space.shape else f" of shape [envs, {', '.join(map(str, space.shape))}]"
            error.__notes__ = [note for note in notes if note != hints.BATCHES]
            error.add_note(f"a policy gets a batch of observations{shape}, and returns an action for each")
        raise


def _takes_only_one(policy: Any, space: Any) -> bool:
    """Tell whether a policy works on a single observation but fails on a batch."""

    def works(obs: Any) -> bool:
        try:
            policy(obs)
        except Exception:
            return False
        return True

    return works(space.sample()) and not all(works(batch_space(space, rows).sample()) for rows in (1, 7))


def _named(text: str, spaces: tuple[Any, Any], vecnormalize: str | None) -> Any:
    if is_named(text.lower()):
        return text.lower()
    path = _file(text)
    if path.suffix == ".py":
        raise ValueError(f"--policy: expected the policy's name after the file, as in {text}:policy")
    if path.is_file():
        return _adapter(text).load(files.PolicyFile(path, *spaces, vecnormalize))
    where, _, attribute = text.rpartition(":")
    if not (where and attribute):
        raise FileNotFoundError(f"--policy: there is no file {text!r}. Expected {POLICY_HELP}")
    found = sources.attribute_of(sources.module_at(where, "--policy"), where, attribute, "--policy")
    return _instance(found, spaces) if isinstance(found, type) else found


def _instance(kind: type, spaces: tuple[Any, Any]) -> Any:
    """Build a policy's class from the env's spaces, as a `BaseLearner` is built, or from nothing."""
    parameters = signatures.of(kind).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if needed and not (len(needed) == 2 and all("space" in name for name in needed)):
        raise TypeError(
            f"--policy: the class {kind.__name__} needs {', '.join(needed)}. Expected an instance, or a class that "
            "takes nothing or (observation_space, action_space)"
        )
    return kind(*spaces) if needed else kind()
