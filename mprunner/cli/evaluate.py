"""`mprunner eval`, which measures and compares policies' returns."""

from __future__ import annotations

import itertools
import re
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from mprunner.cli import extras, options, values
from mprunner.cli.output import Printout, reporting, table

if TYPE_CHECKING:
    from mprunner.evaluation import Comparison, Evaluation


def _infos(_context: click.Context, _parameter: click.Parameter, texts: tuple[str, ...]) -> dict[Any, str]:
    """Parse --info. A slash separates the keys of a nested entry."""
    infos: dict[Any, str] = {}
    for entry in (one.strip() for text in texts for one in text.split(",") if one.strip()):
        key, _, how = entry.replace(":", "=").partition("=")
        path = tuple(key.strip().split("/"))
        how = how.strip().lower() or "last"
        if (earlier := infos.setdefault(path if len(path) > 1 else path[0], how)) != how:
            raise click.BadParameter(f"expected one way to reduce {key.strip()!r} in a run, found {earlier} and {how}")
    return infos


def _indices(_context: click.Context, _parameter: click.Parameter, text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r"\s*(0|[1-9]\d*)([,\s]+(0|[1-9]\d*))*[,\s]*", text):
        raise click.BadParameter(f"expected the indices of episodes, such as 0,7,12, found {text!r:.80}")
    return None if text is None else list(map(int, re.findall(r"\d+", text)))


@click.command("eval", short_help="Measure the return of one policy, or compare several.", epilog=options.ENV_HELP)
@options.env
@click.option("--episodes", type=options.COUNT, default=100, help="Starts for each policy. With tasks, one for each.")
@click.option(
    "--policy",
    "texts",
    multiple=True,
    default=["random"],
    metavar="POLICY",
    help=f"{options.POLICY_HELP} Repeat it to compare policies on the same seeds.",
)
@options.acting
@click.option("--training", is_flag=True, help="Leave modules in the mode that they are in, and not in eval mode.")
@options.accelerating
@options.layout
@options.starts
@click.option("--by", metavar="OPTION", help="The option that tells the tasks apart.  [default: all of them]")
@click.option(
    "--info",
    multiple=True,
    callback=_infos,
    metavar="KEY[=HOW]",
    help="An info to evaluate too, by its last, max, min, sum or mean value. May be repeated.",
)
@click.option("--video", metavar="PATH", help="A folder for videos, or an .mp4 or a .gif for one episode.")
@click.option("--video-episodes", callback=_indices, metavar="K,K,...", help="The episodes to film.  [default: 0]")
@reporting
def evaluate(
    episodes: int, texts: tuple[str, ...], vecnormalize: str | None, accelerate: bool, by: str | None, **given: Any
) -> Printout:
    """Measure returns on ENV, with a 95% interval of their mean."""
    extras.require(given["env"], texts, accelerate=accelerate, video=given["video"] is not None)
    from mprunner.cli import envs, policies

    source_of = click.get_current_context().get_parameter_source
    names = ("seed", "options", "repeats", "policy_seed", "ordered", "training", "info", "video", "video_episodes")
    keywords = {name: given.pop(name) for name in names}
    keywords["deterministic"] = given.pop("deterministic") or None
    if source_of("seed") is ParameterSource.DEFAULT:  # so that these are not the starts that `collect` records
        keywords["seed"] = None
    count = None if source_of("episodes") is ParameterSource.DEFAULT else episodes
    keywords["options"], count = values.for_starts(keywords["options"], count)
    has_tasks = isinstance(keywords["options"], list)
    if by is not None and not (has_tasks and any(by in task for task in keywords["options"])):
        raise click.BadParameter(f"expected an option of the tasks in --options, found {by!r}", param_hint="'--by'")
    given |= policies.env_options(texts, vecnormalize, **given)
    if keywords["video"] is not None and envs.takes_render_mode(given["env"]):
        given["env_kwargs"] = {"render_mode": "rgb_array"} | given["env_kwargs"]
    with envs.start(**given) as runner:
        spaces = (runner.observation_space, runner.action_space)
        loaded = {text: policies.load(text, spaces, vecnormalize, False, accelerate) for text in dict.fromkeys(texts)}
        actors = {_name(texts, at): loaded[text] for at, text in enumerate(texts)}
        with policies.explaining_batches(actors.values(), spaces[0]):
            comparison = runner.evaluate(actors, count or episodes, **keywords)
    heading = {"env": given["env"], "episodes": count or episodes, "repeats": keywords["repeats"]}
    return _printout(heading, comparison, comparison.by_task(by) if has_tasks else {})


def _name(texts: tuple[str, ...], at: int) -> str:
    """Return the name of one --policy. One that was given before gets a number."""
    earlier = texts[:at].count(texts[at])
    return f"{texts[at]} #{earlier + 1}" if earlier else texts[at]


def _printout(heading: dict[str, Any], comparison: Comparison, tasks: dict[Any, Comparison]) -> Printout:
    from mprunner.evaluation import rows_of

    data = heading | {
        **_scores(comparison),
        "unpaired": comparison.unpaired,
        "tasks": [{"task": label} | _scores(some) for label, some in tasks.items()],
        "videos": {name: str(next(iter(one.videos.values()))) for name, one in comparison.items() if one.videos},
        "all_videos": {name: {k: str(path) for k, path in one.videos.items()} for name, one in comparison.items()},
    }
    lines = [table(rows_of("policy", {**comparison, **_differences(comparison)}))]
    if comparison.unpaired is not None:
        lines.append(f"There are no differences: {comparison.unpaired}")
    if tasks:
        for name in comparison:
            header = "task" if len(comparison) == 1 else f"task ({name})"
            lines += ["", table(rows_of(header, {label: some[name] for label, some in tasks.items()}))]
    lines += [
        f"Episode {k} of {name} is in {path}" for name, one in comparison.items() for k, path in one.videos.items()
    ]
    return Printout(data, "\n".join(lines))


def _differences(comparison: Comparison) -> dict[str, Evaluation]:
    if comparison.unpaired is not None:
        return {}
    return {f"{a} - {b}": comparison.differences[a, b] for a, b in itertools.combinations(comparison, 2)}


def _scores(comparison: Comparison) -> dict[str, Any]:
    return {
        "policies": {name: _data(one) for name, one in comparison.items()},
        "differences": {name: _data(one) for name, one in _differences(comparison).items()},
    }


def _data(one: Evaluation) -> dict[str, Any]:
    data = {name: getattr(one, name) for name in ("mean", "std", "iqm", "ci", "returns", "lengths", "seeds")}
    parts = {
        "info": {key if isinstance(key, str) else "/".join(key): _data(own) for key, own in one.info.items()},
        "agents": {str(name): _data(own) for name, own in one.agents.items()},
    }
    return data | {name: part for name, part in parts.items() if part}
