"""`mprunner collect`, which records a dataset."""

from __future__ import annotations

import time
from typing import Any

import click
from click.core import ParameterSource

from mprunner.cli import extras, options, values
from mprunner.cli.output import Printout, reporting


@click.command(short_help="Record episodes into a Minari dataset.", epilog=options.ENV_HELP)
@options.env
@options.target
@click.option("--episodes", type=options.COUNT, help="How many episodes to store.")
@click.option("--steps", type=options.COUNT, help="Or whole episodes with at least this many steps.")
@options.policy
@options.accelerating
@options.layout
@options.starts
@click.option("--info-key", "info_keys", multiple=True, metavar="KEY", help="An info to store. May be repeated.")
@options.compression
@options.metadata
@click.option("--resume", is_flag=True, help="Go on with the dataset if it exists, by default with its own seed.")
@click.option("--append", is_flag=True, help="Add a further recording to it, by default with a new seed.")
@options.root
@reporting
def collect(
    policy: str, vecnormalize: str | None, deterministic: bool, accelerate: bool, dataset: str, **given: Any
) -> Printout:
    """Record episodes of ENV into a Minari dataset."""
    context = click.get_current_context()
    if given["steps"] is None:
        given["options"], given["episodes"] = values.for_starts(given["options"], given["episodes"])
    if (given["episodes"] is None) == (given["steps"] is None):
        raise click.UsageError("expected either --episodes or --steps", context)
    extras.require(given["env"], [policy], datasets=True, accelerate=accelerate)
    from mprunner import datasets
    from mprunner.cli import envs, policies
    from mprunner.datasets import locations

    names = ("episodes", "steps", "seed", "options", "repeats", "policy_seed", "ordered")
    recording = {key: given.pop(key) for key in (*names, "root", "resume", "append", "compression")}
    target = locations.id_or_path(dataset, recording["root"])
    exists = (locations.locate(target, recording["root"]) / "data").exists()
    if exists and context.get_parameter_source("seed") is ParameterSource.DEFAULT:
        recording["seed"] = None
    metadata, began = {"algorithm_name": policy} | given.pop("metadata"), time.perf_counter()
    given |= policies.env_options([policy], vecnormalize, **given)
    with envs.start(**given) as runner:
        spaces = (runner.observation_space, runner.action_space)
        actor = policies.load(policy, spaces, vecnormalize, deterministic, accelerate)
        with policies.explaining_batches([actor], spaces[0]):
            stored = datasets.record(runner, actor, target, metadata=metadata, **recording)
    seconds = time.perf_counter() - began
    data = {"dataset": stored.id, "path": str(stored.path), "episodes": len(stored), "steps": stored.total_steps}
    text = f"{stored.id}: {len(stored):,} episodes, {stored.total_steps:,} steps, {seconds:.1f} s, in {stored.path}"
    return Printout(data | {"seconds": seconds}, text)
