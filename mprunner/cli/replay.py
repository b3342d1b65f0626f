"""`mprunner replay`, which runs a stored episode again and checks it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from mprunner.cli import extras, options
from mprunner.cli.output import Printout, reporting

if TYPE_CHECKING:
    from mprunner.datasets import Dataset
    from mprunner.results import Episode


class Difference(NamedTuple):
    """The two values that lie furthest apart where an env's output differs from a stored one."""

    size: float | None  # None unless both are numbers
    stored: Any
    found: Any

    def __str__(self) -> str:
        values = f"{self.found!r:.80} where {self.stored!r:.80} is stored"
        return values if self.size is None else f"off by up to {self.size:.3g}, with {values}"


class Mismatch(NamedTuple):
    """The first step and field in which an env differs from a stored episode."""

    step: int
    field: str
    difference: Difference


@click.command(short_help="Run a stored episode again, check it, and make a video.", epilog=options.ENV_HELP)
@click.argument("dataset")
@click.option("--episode", "index", type=int, default=0, help="Which one. -1 is the last.")
@click.option("--output", "--video", "-o", "output", metavar="FILE", help="Write it as an .mp4 or a .gif.")
@click.option("--fps", type=options.ABOVE_ZERO, help="Frames per second.  [default: the env's]")
@click.option("--env", metavar="ENV", help="An env to use instead of the dataset's env.")
@options.making
@options.root
@reporting
def replay(
    dataset: str,
    index: int,
    output: str | None,
    fps: float | None,
    env: str | None,
    env_kwargs: dict[str, Any],
    wrappers: tuple[str, ...],
    root: str | None,
) -> Printout:
    """Run an episode of DATASET again from its seed and actions, and fail unless it matches."""
    extras.require(env, datasets=True, video=output is not None)
    from mprunner import datasets
    from mprunner import video as videos
    from mprunner.results import numbers_text

    video = None if output is None else videos.checked_path(output, "--output")
    stored = datasets.load(dataset, root)
    if stored.agents is not None:
        raise ValueError(f"expected a dataset of one agent, found {dataset!r} with the agents {list(stored.agents)}")
    episode = stored[index]
    if episode.seed is None:
        raise ValueError(f"episode {index} of {dataset!r} was stored without a seed, so it cannot be run again")
    with contextlib.ExitStack() as stack:
        made = stack.enter_context(
            _make(stored, env, wrappers, env_kwargs | ({"render_mode": "rgb_array"} if video else {}))
        )
        if video is None:
            mismatch = _mismatch(made, stored, episode, lambda: None)
        else:
            write = stack.enter_context(videos.writing(video, fps or made.metadata.get("render_fps") or 30, "--output"))
            mismatch = _mismatch(made, stored, episode, lambda: write(videos.rendered(made)))
    data = {"dataset": dataset, "episode": index, "seed": episode.seed, "steps": len(episode)}
    data |= {"return": episode.total_reward, "matches": mismatch is None, "output": output}
    data["mismatch"] = mismatch and {"step": mismatch.step, "field": mismatch.field}
    data["difference"] = mismatch and mismatch.difference._asdict()
    verdict = "matches" if mismatch is None else "does not match"
    text = f"episode {index} {verdict}: {len(episode):,} steps, return {numbers_text(episode.total_reward, 5)}"
    failure = (
        mismatch and f"episode {index} has another {mismatch.field} at step {mismatch.step}: {mismatch.difference}"
    )
    return Printout(data, text if output is None else f"{text}, written to {output}", failure or None)


def _make(dataset: Dataset, env: str | None, wrappers: tuple[str, ...], kwargs: dict[str, Any]) -> Any:
    """Make the env that --env names, or else the dataset's own."""
    from gymnasium.envs.registration import EnvSpec

    from mprunner.cli import envs
    from mprunner.envs.compatibility import adapt

    if env is not None:
        return adapt(envs.maker(env, kwargs, wrappers)())
    if wrappers:
        raise ValueError("--wrapper: the dataset's own env has its wrappers already; name the bare env with --env")
    if dataset.metadata.get("env_spec") is None:
        raise ValueError(f"dataset {dataset.id!r} has no env spec; name its env with --env")
    spec = EnvSpec.from_json(dataset.metadata["env_spec"])
    return dataset.recover_environment(**envs.arguments(spec, kwargs))


def _mismatch(env: Any, dataset: Dataset, episode: Episode, add_frame: Callable[[], None]) -> Mismatch | None:
    """Step the env through `episode`, and return the first step and field in which it differs, if any."""
    from mprunner import tree
    from mprunner.spaces.casting import as_rewards
    from mprunner.spaces.codec import Codec

    def row(field: Any, step: int) -> Any:
        return tree.apply(lambda rows: rows[step], field)

    obs_difference, actions = _obs_check(dataset), Codec(dataset.action_space, "action")
    obs, _ = env.reset(seed=episode.seed, options=episode.options)
    add_frame()
    if difference := obs_difference(obs, row(episode.obs, 0)):
        return Mismatch(0, "obs", difference)
    for step, action in enumerate(actions.rows(actions.fit(episode.action, len(episode)))):
        obs, reward, terminated, truncated, _ = env.step(action)
        add_frame()
        differences = {
            "next_obs": obs_difference(obs, row(episode.obs, step + 1)),
            "reward": _difference(as_rewards(reward), episode.reward[step]),
            "terminated": _difference(bool(terminated), episode.terminated[step]),
            # A recorder marks the last step as truncated if it stopped there for reasons of its own.
            "truncated": _difference(True, episode.truncated[step]) if truncated else None,
        }
        for field, difference in differences.items():
            if difference is not None:
                return Mismatch(step, field, difference)
    return None


def _difference(found: Any, stored: Any) -> Difference | None:
    """Compare two texts, numbers or arrays. NaN equals NaN."""
    import numpy as np

    if isinstance(stored, str):
        return None if found == stored else Difference(None, str(stored), str(found))
    found, stored = np.asarray(found), np.asarray(stored)
    if found.shape != stored.shape:
        return Difference(None, f"shape {stored.shape}", f"shape {found.shape}")
    differs = (found != stored) & ~(np.isnan(found) & np.isnan(stored))
    if not differs.any():
        return None
    found, stored = found[differs], stored[differs]
    sizes = np.abs(found.astype(object) - stored.astype(object)).astype(float)  # Python's integers do not wrap around
    at = int(sizes.argmax())
    return Difference(None if stored.dtype == bool else float(sizes[at]), stored[at].item(), found[at].item())


def _obs_check(dataset: Dataset) -> Callable[[Any, Any], Difference | None]:
    """Return a function that compares an env's observation with a stored one. It skips JPEG images."""
    from minari.dataset.minari_storage import is_image_space

    from mprunner.datasets.metadata import may_have_jpeg
    from mprunner.spaces.codec import Codec

    codec = Codec(dataset.observation_space, "obs")
    jpeg = may_have_jpeg(dataset.metadata)
    exact = [not (jpeg and is_image_space(space)) for space in codec.split(_nested(dataset.observation_space))]

    def largest(found: Any, stored: Any) -> Difference | None:
        parts = zip(codec.leaves, codec.split(found), codec.split(stored), exact, strict=True)
        differences = [
            _difference(one, other) if isinstance(other, str) else _difference(leaf.store(one), leaf.store(other))
            for leaf, one, other, checked in parts
            if checked
        ]
        return max(filter(None, differences), key=lambda one: one.size or 0, default=None)

    return largest


def _nested(space: Any) -> Any:
    """Return Dict and Tuple spaces as dicts and tuples of their leaves."""
    from gymnasium import spaces  # here, so that --help is quick

    if isinstance(space, spaces.Dict):
        return {key: _nested(part) for key, part in space.spaces.items()}
    return tuple(map(_nested, space.spaces)) if isinstance(space, spaces.Tuple) else space
