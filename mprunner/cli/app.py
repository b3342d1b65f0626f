"""Gathers the commands, and shows their errors and warnings to the user."""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import click

from mprunner import __version__
from mprunner.cli import bench, collect, datasets, evaluate, remote, replay, values

_INTERRUPTED = 130
_REMOTE = "RemoteTraceback"  # the cause of whatever an env or a policy raises in a worker
_SELF_EXPLAINING = (ValueError, TypeError, RuntimeError, OSError, ImportError, IndexError, MemoryError)
_OPTIONS = {
    "env_id": "ENV",
    "dataset_id": "dataset",
    "n_runners": "--runners",
    "info_keys": "--info-key",
    "n": "--episodes",
} | {
    name: f"--{name.replace('_', '-')}"
    for name in (
        "accelerate",
        "append",
        "envs_per_runner",
        "episodes",
        "max_steps",
        "metadata",
        "policy",
        "resume",
        "root",
        "seed",
        "steps",
        "vecnormalize",
    )
}


@click.group(
    commands=[
        collect.collect,
        evaluate.evaluate,
        datasets.info,
        datasets.list_datasets,
        datasets.combine,
        replay.replay,
        bench.bench,
        remote.connect,
        remote.keygen,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 100},
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
)
@click.version_option(__version__, message="mprunner %(version)s")
@click.option("--traceback", "tracing", is_flag=True, help="Show an error's whole traceback.")
@click.pass_context
def group(context: click.Context, tracing: bool) -> None:
    """Collect reinforcement-learning experience on every core."""
    context.obj["tracing"] = tracing
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def run(argv: Sequence[str] | None) -> int:
    """Run a command line and return its exit code. An error becomes one line on standard error."""
    flags = {"tracing": False}
    if os.getcwd() not in sys.path:  # so that `module:Id` finds the user's files, as under `python -m`
        sys.path.insert(0, os.getcwd())
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            warnings.filterwarnings("ignore", ".*LeafSpec")  # torch warns of its own code in an exported program
            words = values.spread(list(sys.argv[1:] if argv is None else argv))
            return int(group.main(words, "mprunner", standalone_mode=False, obj=flags) or 0)
    except click.Abort as abort:
        _say("interrupted", *getattr(abort.__cause__, "__notes__", ()))
        return _INTERRUPTED
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        _say(f"error: {error.format_message()}", *[f"see {context.command_path} --help"] if context else ())
        return error.exit_code
    except Exception as error:
        if flags["tracing"]:
            traceback.print_exc()
        notes = getattr(error, "__notes__", ())
        plain = isinstance(error, _SELF_EXPLAINING) and str(error) and type(error.__cause__).__name__ != _REMOTE
        _say(f"error: {_with_options(str(error))}" if plain else f"error: {type(error).__name__}: {error}", *notes)
        return 1


def _with_options(message: str) -> str:
    """Put an option's name in the place of the argument's with which a message of the library begins."""
    name, colon, rest = message.partition(":")
    if name == "dataset_id" and rest.startswith(" expected"):
        return f"--dataset:{rest}"
    return _OPTIONS.get(name, name) + colon + rest


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    _say(f"warning: {_with_options(str(message))}")


def _say(text: str, *notes: str) -> None:
    """Print `text` and its notes as one line on standard error."""
    click.echo(" ".join(f"{text} ({'; '.join(notes)})".split() if notes else text.split()), err=True)
