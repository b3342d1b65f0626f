"""`mprunner replay`, which runs a stored episode again and checks it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from mprunner.cli import extras, options
from mprunner.cli.output import Printout, reporting

if TYPE_CHECKING:
    from mprunner.datasets import Dataset
    from mprunner.results import Episode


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
    from mprunner.cli.video import Video

    video = None if output is None else Video(output, "--output")
    stored = datasets.load(dataset, root)
    episode = stored[index]
    if episode.seed is None:
        raise ValueError(f"episode {index} of {dataset!r} was stored without a seed, so it cannot be run again")
    with contextlib.ExitStack() as stack:
        made = stack.enter_context(
            _make(stored, env, wrappers, env_kwargs | ({"render_mode": "rgb_array"} if video else {}))
        )
        add_frame = None if video is None else stack.enter_context(video.of(made, fps))
        mismatch = _mismatch(made, stored, episode, add_frame or (lambda: None))
    data = {"dataset": dataset, "episode": index, "seed": episode.seed, "steps": len(episode)}
    data |= {"return": episode.total_reward, "matches": mismatch is None, "mismatch": mismatch, "output": output}
    verdict = "matches" if mismatch is None else "does not match"
    text = f"episode {index} {verdict}: {len(episode):,} steps, return {episode.total_reward:.5g}"
    failure = mismatch and f"episode {index} has another {mismatch['field']} at step {mismatch['step']}"
    return Printout(data, text if output is None else f"{text}, written to {output}", failure or None)


def _make(dataset: Dataset, env: str | None, wrappers: tuple[str, ...], kwargs: dict[str, Any]) -> Any:
    """Make the env that --env names, or else the dataset's own."""
    from mprunner.cli import envs
    from mprunner.envs.compatibility import adapt

    if env is not None:
        return adapt(envs.maker(env, kwargs, wrappers)())
    if wrappers:
        raise ValueError("--wrapper: the dataset's own env has its wrappers already; name the bare env with --env")
    if dataset.metadata.get("env_spec") is None:
        raise ValueError(f"dataset {dataset.id!r} has no env spec; name its env with --env")
    return dataset.recover_environment(**kwargs)


def _mismatch(env: Any, dataset: Dataset, episode: Episode, add_frame: Callable[[], None]) -> dict[str, Any] | None:
    """Step the env through `episode`, and return the first step and field in which it differs, if any."""
    import numpy as np

    from mprunner import tree
    from mprunner.spaces.casting import as_reward
    from mprunner.spaces.codec import Codec

    def row(field: Any, step: int) -> Any:
        return tree.apply(lambda rows: rows[step], field)

    same_obs, actions = _obs_check(dataset), Codec(dataset.action_space, "action")
    obs, _ = env.reset(seed=episode.seed, options=episode.options)
    add_frame()
    if not same_obs(obs, row(episode.obs, 0)):
        return {"step": 0, "field": "obs"}
    for step, action in enumerate(actions.rows(actions.fit(episode.action, len(episode)))):
        obs, reward, terminated, truncated, _ = env.step(action)
        add_frame()
        same = {
            "next_obs": same_obs(obs, row(episode.obs, step + 1)),
            "reward": np.array_equal(as_reward(reward), episode.reward[step], equal_nan=True),
            "terminated": bool(terminated) == episode.terminated[step],
            # A recorder marks the last step as truncated if it stopped there for reasons of its own.
            "truncated": episode.truncated[step] or not truncated,
        }
        if not all(same.values()):
            return {"step": step, "field": next(field for field in same if not same[field])}
    return None


def _obs_check(dataset: Dataset) -> Callable[[Any, Any], bool]:
    """Return a function that tells whether an env's observation is a stored one. It skips JPEG images."""
    import numpy as np
    from minari.dataset.minari_storage import is_image_space

    from mprunner.datasets.metadata import may_have_jpeg
    from mprunner.spaces.codec import Codec

    codec = Codec(dataset.observation_space, "obs")
    jpeg = may_have_jpeg(dataset.metadata)
    exact = [not (jpeg and is_image_space(space)) for space in codec.split(_nested(dataset.observation_space))]

    def same(found: Any, stored: Any) -> bool:
        parts = zip(codec.leaves, codec.split(found), codec.split(stored), exact, strict=True)
        return all(
            one == other if isinstance(other, str) else np.array_equal(leaf.store(one), leaf.store(other), True)
            for leaf, one, other, checked in parts
            if checked
        )

    return same


def _nested(space: Any) -> Any:
    """Return Dict and Tuple spaces as dicts and tuples of their leaves."""
    from gymnasium import spaces  # here, so that --help is quick

    if isinstance(space, spaces.Dict):
        return {key: _nested(part) for key, part in space.spaces.items()}
    return tuple(map(_nested, space.spaces)) if isinstance(space, spaces.Tuple) else space
