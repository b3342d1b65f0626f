"""The options that several commands share, and the printing of a command's result."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import click

from mprunner.cli import values

Command = Callable[..., Any]
COUNT = values.Count()


def together(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


POLICY_HELP = (
    "random, legal, module:attribute, file.py:attribute, a saved torch module or exported program, or an SB3 .zip."
)
ENV_HELP = "ENV is a Gymnasium id, module:Id, file.py:Id, or a function that makes an env: module:name or file.py:name."
making = together(
    click.option(
        "--env-kwargs",
        multiple=True,
        callback=values.env_kwargs,
        metavar="KEY=VALUE ...",
        help="Arguments for the env, also as one dict in JSON or Python.",
    ),
    click.option(
        "--wrapper",
        "wrappers",
        multiple=True,
        metavar="NAME",
        help="From gymnasium.wrappers, or module:name or file.py:name. With arguments: 'Name(4, key=1)'. "
        "May be repeated, innermost first.",
    ),
)
env = together(click.argument("env"), making)
target = click.option(
    "--dataset", required=True, metavar="ID", help="The id to write, such as cartpole/random-v0, or a folder."
)
metadata = click.option(
    "--metadata",
    multiple=True,
    callback=values.metadata,
    metavar="KEY=VALUE ...",
    help="Entries for the dataset's metadata. Text without a key is its description.",
)
compression = click.option(
    "--compression",
    type=click.Choice(["auto", "gzip", "lzf", "none"], case_sensitive=False),
    default="auto",
    help="All are lossless. auto compresses images.",
)
acting = together(
    click.option("--vecnormalize", metavar="FILE", help="The VecNormalize statistics of an SB3 policy."),
    click.option("--deterministic", is_flag=True, help="Pass deterministic=True to a policy that takes it."),
)
accelerating = click.option("--accelerate", is_flag=True, help="Run a torch policy in ONNX Runtime, which is quicker.")
policy = together(click.option("--policy", default="random", metavar="POLICY", help=POLICY_HELP), acting)
layout = together(
    click.option("--seed", type=click.IntRange(0), default=0, help="Decides every episode."),
    click.option("--runners", type=COUNT, help="Worker processes.  [default: one per core]"),
    click.option("--envs-per-runner", type=COUNT, default=1, help="The policy's batch size."),
    click.option("--max-steps", type=COUNT, help="Truncate every episode after this many steps."),
)
root = click.option("--root", metavar="FOLDER", help="Where datasets are kept.  [default: Minari's folder]")


class Printout(NamedTuple):
    """A command's result, for scripts and for people. A `failure` follows it as the error."""

    data: dict[str, Any]
    text: str
    failure: str | None = None


def reporting(command: Callable[..., Printout]) -> Command:
    """Adds --json, and prints the `Printout` that `command` returns."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
    @functools.wraps(command)
    def print_report(as_json: bool, **given: Any) -> None:
        with _stdout_to_stderr() if as_json else contextlib.nullcontext():
            report = command(**given)
        click.echo(json.dumps(_finite(report.data)) if as_json else report.text)
        if report.failure is not None:
            raise click.ClickException(report.failure)

    return print_report


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keeps what envs print, from C and in workers too, out of the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table(rows: list[list[str]]) -> str:
    """Columns that are aligned to the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
