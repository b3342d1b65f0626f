"""`mprunner collect`."""

from __future__ import annotations

import time
from typing import Any

import click
from click.core import ParameterSource

from mprunner.cli import options


@click.command(short_help="Record episodes into a Minari dataset.")
@options.env
@click.option("--dataset", required=True, metavar="ID", help="Its id, such as cartpole/random-v0.")
@click.option("--episodes", type=click.IntRange(1), help="How many episodes to store.")
@click.option("--steps", type=click.IntRange(1), help="Or whole episodes with at least this many steps.")
@options.policy
@options.accelerating
@options.layout
@click.option("--info-key", "info_keys", multiple=True, metavar="KEY", help="An info to store. May be repeated.")
@click.option(
    "--compression",
    type=click.Choice(["auto", "gzip", "lzf", "none"], case_sensitive=False),
    default="auto",
    help="All are lossless. auto compresses images.",
)
@options.entries("--metadata", "More entries for the dataset's metadata. May be repeated.")
@click.option("--resume", is_flag=True, help="Go on with the dataset if it exists.")
@click.option("--append", is_flag=True, help="Add a further recording to the dataset if it exists.")
@options.root
@options.reporting
def collect(
    policy: str, vecnormalize: str | None, deterministic: bool, accelerate: bool, dataset: str, **given: Any
) -> options.Printout:
    """Record episodes of ENV, an id or module:Id, into a Minari dataset."""
    if (given["episodes"] is None) == (given["steps"] is None):
        raise click.UsageError("expected either --episodes or --steps", click.get_current_context())
    from mprunner import datasets
    from mprunner.cli import envs, policies
    from mprunner.datasets import folder

    recording = {
        key: given.pop(key) for key in ("episodes", "steps", "seed", "root", "resume", "append", "compression")
    }
    is_seed_given = click.get_current_context().get_parameter_source("seed") is not ParameterSource.DEFAULT
    if (recording["resume"] or recording["append"]) and not is_seed_given:
        exists = (folder.locate(dataset, recording["root"]) / "data").exists()
        recording["seed"] = None if exists else recording["seed"]
    metadata, began = {"algorithm_name": policy} | given.pop("metadata"), time.perf_counter()
    policies.require_sb3([policy], vecnormalize)
    with envs.start(**given) as runner:
        spaces = (runner.observation_space, runner.action_space)
        actor = policies.load(policy, spaces, vecnormalize, deterministic, accelerate)
        stored = datasets.record(runner, actor, dataset, metadata=metadata, **recording)
    seconds = time.perf_counter() - began
    data = {"dataset": stored.id, "path": str(stored.path), "episodes": len(stored), "steps": stored.total_steps}
    text = f"{stored.id}: {len(stored):,} episodes, {stored.total_steps:,} steps, {seconds:.1f} s, in {stored.path}"
    return options.Printout(data | {"seconds": seconds}, text)
