"""`mprunner eval`."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import click

from mprunner.cli import options

if TYPE_CHECKING:
    from mprunner.evaluation import Evaluation


@click.command("eval", short_help="Measure the return of one policy, or compare several.")
@options.env
@click.option("--episodes", type=click.IntRange(1), default=100, help="Episodes for each policy.")
@click.option(
    "--policy",
    "texts",
    multiple=True,
    default=["random"],
    metavar="POLICY",
    help=f"{options.POLICY_HELP} Repeat it to compare policies on the same seeds.",
)
@options.acting
@options.accelerating
@options.layout
@options.reporting
def evaluate(
    episodes: int,
    texts: tuple[str, ...],
    vecnormalize: str | None,
    deterministic: bool,
    accelerate: bool,
    seed: int,
    **layout: Any,
) -> options.Printout:
    """Measure returns on ENV, an id or module:Id, with a 95% bootstrap interval of their mean."""
    from mprunner.cli import envs, policies

    policies.require_sb3(list(texts), vecnormalize)
    with envs.start(**layout) as runner:
        spaces = (runner.observation_space, runner.action_space)
        actors = {text: policies.load(text, spaces, vecnormalize, deterministic, accelerate) for text in texts}
        comparison = runner.evaluate(actors, episodes, seed=seed)
    differences = {f"{a} - {b}": comparison.differences[a, b] for a, b in itertools.combinations(comparison, 2)}
    data = {
        "env": layout["env"],
        "episodes": episodes,
        "policies": {name: _data(one) for name, one in comparison.items()},
        "differences": {name: _data(one) for name, one in differences.items()},
    }
    rows = [_row(name, one) for name, one in {**comparison, **differences}.items()]
    return options.Printout(data, options.table([["policy", "mean", "95% interval", "std", "iqm", "length"], *rows]))


def _data(one: Evaluation) -> dict[str, Any]:
    lists = {name: getattr(one, name).tolist() for name in ("returns", "lengths", "seeds")}
    return {"mean": one.mean, "std": one.std, "iqm": one.iqm, "ci": one.ci, **lists}


def _row(name: str, one: Evaluation) -> list[str]:
    interval = f"{one.ci[0]:.5g} to {one.ci[1]:.5g}"
    return [name, f"{one.mean:.5g}", interval, f"{one.std:.4g}", f"{one.iqm:.5g}", f"{one.lengths.mean():.1f}"]
