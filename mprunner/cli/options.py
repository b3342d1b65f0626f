"""The options that several commands share, and the printing of a command's result."""

from __future__ import annotations

import ast
import contextlib
import functools
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import click

Command = Callable[..., Any]
_WORDS = {"true": True, "false": False, "null": None}


def together(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def as_dict(_context: click.Context, _parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    """The entries of a repeated option, each a dict in JSON or Python, or KEY=VALUE."""
    entries: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if equals and key.strip().isidentifier():
            parsed: Any = {key.strip(): _literal(value)}
            if isinstance(parsed[key.strip()], str) and re.match(r"\s*([\[({]|[\w.+-]+[,; ]+\w+=)", value):
                parsed = None  # a broken list, or several pairs: not meant as text
        else:
            parsed = _literal(text)
        if not isinstance(parsed, dict):
            raise click.BadParameter(
                f"""expected a dict such as '{{"size": 5}}', or one KEY=VALUE per option, found {text!r:.80}"""
            )
        entries |= parsed
    return entries


def _literal(text: str) -> Any:
    """A JSON or Python value, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return _WORDS.get(text.strip().lower(), text)


def entries(name: str, description: str) -> Callable[[Command], Command]:
    return click.option(name, multiple=True, callback=as_dict, metavar="DICT|KEY=VALUE", help=description)


POLICY_HELP = (
    "random, legal, module:attribute, file.py:attribute, a saved torch module or exported program, or an SB3 .zip."
)
env_kwargs = entries("--env-kwargs", "Arguments for gymnasium.make. May be repeated.")
env = together(click.argument("env"), env_kwargs)
acting = together(
    click.option("--vecnormalize", metavar="FILE", help="The VecNormalize statistics of an SB3 policy."),
    click.option("--deterministic", is_flag=True, help="Pass deterministic=True to a policy that takes it."),
)
accelerating = click.option("--accelerate", is_flag=True, help="Run a torch policy in ONNX Runtime, which is quicker.")
policy = together(click.option("--policy", default="random", metavar="POLICY", help=POLICY_HELP), acting)
layout = together(
    click.option("--seed", type=click.IntRange(0), default=0, help="Decides every episode."),
    click.option("--runners", type=click.IntRange(1), help="Worker processes.  [default: one per core]"),
    click.option("--envs-per-runner", type=click.IntRange(1), default=1, help="The policy's batch size."),
    click.option("--max-steps", type=click.IntRange(1), help="Truncate every episode after this many steps."),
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
