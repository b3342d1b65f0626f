"""`evaluate`: the true scores of whole games, with nothing stored and nothing changed."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from mprunner import arguments, installing, seeds, video
from mprunner.core.collector import Collector
from mprunner.core.snapshots import Policies
from mprunner.core.worker import Worker
from mprunner.envs.meter import override
from mprunner.evaluation import Comparison, Evaluation
from mprunner.infos.summary import REDUCERS
from mprunner.jobs import episodes
from mprunner.jobs.blocks import Score
from mprunner.jobs.plan import UNFIXED_START, Order, Plan, why_not_repeatable
from mprunner.jobs.promises import CentralWatch
from mprunner.jobs.scorecard import Wanted
from mprunner.jobs.starts import FirstSeen, UnlikeStarts
from mprunner.policy.calling import DETERMINISTIC, Snapshot, is_by_runner, is_named, with_keyword
from mprunner.policy.determinism import Promise, random_agents_of
from mprunner.policy.preserved import Preserved
from mprunner.serialize import pickling
from mprunner.shm import Key

_MOST_FROZEN = 64  # policies that are queued together, which spares the waits between them
_MOST_FROZEN_BYTES = 1 << 26
_VIDEO_SUFFIXES = (*video.FORMATS, ".avi", ".mkv", ".mov", ".webm")  # of names that cannot be meant as folders
_SERIALS = itertools.count()
_PATIENCE = 1.0  # seconds of work that need no progress bar


class Keywords(TypedDict, total=False):
    """The keyword arguments of `evaluate`, for type checkers."""

    seed: seeds.Seed
    options: Any
    repeats: int
    policy_seed: int | np.random.SeedSequence | None
    deterministic: bool | None
    training: bool
    info: Sequence[Any] | Mapping[Any, str]
    video: str | os.PathLike[str] | None
    video_episodes: int | Iterable[int] | None
    ordered: bool


class Protocol(NamedTuple):
    """The arguments of `evaluate` that say how to score the episodes of its plan."""

    deterministic: bool | None
    training: bool
    infos: Mapping[Key, str]  # the name of a reducer for each path
    video: str | os.PathLike[str] | None
    video_episodes: Any


class _Entrant(NamedTuple):
    """A policy that plays all episodes of a plan."""

    policy: Any
    training: bool
    promise: Promise | None
    deterministic: bool | None  # for the workers to pass, to snapshots that were frozen without it
    videos: dict[int, Path]  # by episode


class ReadStatistics(NamedTuple):
    """The job that returns what each env's normalisers have learnt, which a restart would lose."""

    def run(self, worker: Worker) -> dict[int, bytes]:
        return {env: one for runner in worker.runners for env, one in runner.group.read_statistics().items()}


def reducers_for(paths: tuple[Key, ...], info: Any) -> dict[Key, str]:
    """Return the reducer for each of the `paths` that the argument `info` names."""
    names = list(info.values()) if isinstance(info, Mapping) else ["last"] * len(paths)
    for name in names:
        if not isinstance(name, str) or name not in REDUCERS:
            raise ValueError(f"info: expected one of {list(REDUCERS)} for each key, found {name!r}")
    return dict(zip(paths, names, strict=True))


def evaluate(collector: Collector, policy: Any, plan: Plan, protocol: Protocol) -> Evaluation | Comparison:
    compares = isinstance(policy, Mapping) and set(policy) != set(collector.schema.agents or ())
    policies = dict(policy) if compares else {None: policy}
    if not policies:
        raise ValueError("policy: expected at least one, found an empty dict")
    if protocol.deterministic and all(map(is_named, policies.values())):
        raise ValueError(f"deterministic=True: the policy {next(iter(policies.values()))!r} does nothing but sample")
    videos = _video_files(collector, list(policies), plan.stop, protocol)
    entrants = [_entrant(name, one, compares, protocol, videos[name]) for name, one in policies.items()]
    wanted = Wanted(protocol.infos, len(policies) > 1 or plan.repeats > 1, collector.schema.agents is not None)
    if collector.pool.restarts < collector.session.options.max_restarts:
        collector.end_iteration()
        found = collector.ask(ReadStatistics()).values()
        wanted = wanted._replace(statistics={env: one for some in found for env, one in some.items()})
    if len(policies) > 1:
        wanted = wanted._replace(others_rest=plan.stop < collector.config.widths[0])
        plan = dataclasses.replace(plan, order=Order.FIXED)  # a pair needs one env, since nobody knows if two are alike
    with _progress(len(entrants) * plan.stop) as count_one, _without_partial_videos(entrants):
        played = _play_repeats(collector, entrants, plan, wanted, count_one)
    _warn_of_gaps(played, protocol.infos)
    scores = {name: played[at * plan.stop : (at + 1) * plan.stop] for at, name in enumerate(policies)}
    agents = collector.schema.agents or ()
    evaluations = {name: _evaluation(some, plan, protocol.infos, agents, videos[name]) for name, some in scores.items()}
    return (
        Comparison(evaluations, _why_unpaired(scores) or _why_unlike_itself(policies, scores))
        if compares
        else evaluations[None]
    )


def _entrant(name: Any, policy: Any, compares: bool, protocol: Protocol, videos: dict[int, Path]) -> _Entrant:
    deterministic = protocol.deterministic
    if deterministic is None or is_named(policy):
        return _Entrant(policy, protocol.training, None, None, videos)
    random_agents = random_agents_of(policy)
    is_frozen = any(isinstance(one, Snapshot) for one in (policy if is_by_runner(policy) else [policy]))
    policy, takes_keyword = with_keyword(policy, DETERMINISTIC, deterministic)
    name = f"policy {name!r}" if compares else "the policy"
    promise = Promise(next(_SERIALS), name, None if is_frozen else takes_keyword, protocol.training, random_agents)
    return _Entrant(
        policy, protocol.training, promise if deterministic else None, deterministic if is_frozen else None, videos
    )


def _video_files(collector: Collector, names: list[Any], count: int, protocol: Protocol) -> dict[Any, dict[int, Path]]:
    """Return the file for each policy and each episode that is to be filmed, and make their folder."""
    chosen = protocol.video_episodes
    if protocol.video is None:
        if chosen is not None:
            raise ValueError("video_episodes: expected video= to name a folder for them")
        return {name: {} for name in names}
    if not isinstance(protocol.video, str | os.PathLike):
        raise TypeError(f'video: expected a folder or a file, such as video="videos", found {protocol.video!r:.80}')
    if collector.config.native:
        raise ValueError("video: a native env does not render one episode by itself. Leave native=True out")
    if not hasattr(chosen, "__iter__"):
        chosen = range(min(count, arguments.integer("video_episodes", 1 if chosen is None else chosen, 0)))
    chosen = [arguments.index("video_episodes", k, count) for k in chosen]
    path = Path(protocol.video).expanduser().absolute()
    if path.suffix.lower() in _VIDEO_SUFFIXES and not path.is_dir():
        if len(chosen) != 1:
            raise ValueError(f"video: expected a folder for {len(chosen)} episodes, found the file {path.name!r}")
        path = video.checked_path(str(path), "video")
        stems = [path.stem] if len(names) == 1 else [f"{path.stem}-{at + 1}" for at in range(len(names))]
        return {name: {chosen[0]: path.with_stem(stem)} for name, stem in zip(names, stems, strict=True)}
    installing.require("imageio_ffmpeg", "video")
    path.mkdir(parents=True, exist_ok=True)
    stems = [re.sub(r"[^\w.=-]+", "_", str(name)).strip("._")[-60:] + "-" if len(names) > 1 else "" for name in names]
    if len({stem.lower() for stem in stems}) < len(stems):
        stems = [f"{at + 1}-{stem}" for at, stem in enumerate(stems)]
    return {name: {k: path / f"{stem}episode-{k}.mp4" for k in chosen} for name, stem in zip(names, stems, strict=True)}


@contextlib.contextmanager
def _without_partial_videos(entrants: list[_Entrant]) -> Iterator[None]:
    """If this block fails, remove the unfinished videos, which a worker that has died could not."""
    try:
        yield
    except BaseException:
        for path in (path for entrant in entrants for path in entrant.videos.values()):
            with contextlib.suppress(OSError):
                video.partial_of(path).unlink()
        raise


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    """Yield a function that counts an episode. A terminal shows a bar once the call has taken a while."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda: None
        return
    import click

    bar: Any = click.progressbar(length=total, label="evaluate", show_pos=True, file=sys.stderr)
    due, unshown = time.monotonic() + _PATIENCE, 0

    def count_one() -> None:
        nonlocal due, unshown
        unshown += 1
        if time.monotonic() > due or (bar.entered and bar.pos + unshown == total):
            if not bar.entered:
                stack.enter_context(bar)
            bar.update(unshown)
            due, unshown = time.monotonic() + 0.1, 0

    with contextlib.ExitStack() as stack:
        yield count_one


def _play(
    collector: Collector, entrants: list[_Entrant], plan: Plan, wanted: Wanted, count_one: Callable[[], None]
) -> list[Score]:
    """Return the scores of each entrant's episodes, one entrant after another."""
    waiting, played = collections.deque(entrants), list[Score]()
    while waiting:
        collector.end_iteration()
        with contextlib.ExitStack() as undo:
            after_each = [count_one]
            with pickling.code_unchanged():
                some = _freeze_some(collector, undo, waiting, plan, after_each)
            each = [
                wanted._replace(videos=one.videos, promise=None if collector.central else one.promise)
                for one, _ in some
            ]
            frozen = [policies for _, policies in some]
            played += episodes.play(collector, frozen, plan, each, store=False).run_to_end(after_each)
    return played


def _play_repeats(
    collector: Collector, entrants: list[_Entrant], plan: Plan, wanted: Wanted, count_one: Callable[[], None]
) -> list[Score]:
    """Do as `_play` does. If envs begin one start differently, as normalised ones do, each keeps to its own."""
    if plan.repeats == 1 or why_not_repeatable(collector.config) is None:
        with contextlib.suppress(UnlikeStarts):
            return _play(collector, entrants, plan, wanted, count_one)
    return _play_in_rounds(collector, entrants, dataclasses.replace(plan, order=Order.FIXED), wanted, count_one)


def _play_in_rounds(
    collector: Collector, entrants: list[_Entrant], plan: Plan, wanted: Wanted, count_one: Callable[[], None]
) -> list[Score]:
    """Do as `_play` does, for envs that cannot play one another's starts. Each round plays every start once."""
    count, rounds = plan.stop // plan.repeats, []
    first_seen = [FirstSeen(plan.repeats) for _ in entrants]
    for repeat in range(plan.repeats):
        policy_root = seeds.derive(plan.policy_root or 0, "round", repeat)
        once = dataclasses.replace(plan, stop=count, repeats=1, policy_root=policy_root)
        filmed = [
            one._replace(
                videos={k // plan.repeats: path for k, path in one.videos.items() if k % plan.repeats == repeat}
            )
            for one in entrants
        ]
        rounds.append(_play(collector, filmed, once, wanted, count_one))
        for at, score in enumerate(rounds[-1]):
            first_seen[at // count].add(at % count * plan.repeats + repeat, score.details and score.details.start)
    return [score for repeats in zip(*rounds, strict=True) for score in repeats]


def _freeze_some(
    collector: Collector,
    undo: contextlib.ExitStack,
    waiting: collections.deque[_Entrant],
    plan: Plan,
    after_each: list[Callable[[], None]],
) -> list[tuple[_Entrant, Policies]]:
    """Freeze the next policies. One that acts in this process is preserved until `undo` unwinds.

    Whatever must be checked here after each episode is added to `after_each`.
    """
    frozen, nbytes, central = list[tuple[_Entrant, Policies]](), 0, collector.central
    acts_here = central is not None or collector.config.backend == "caller"
    while waiting and len(frozen) < (1 if acts_here else _MOST_FROZEN) and nbytes < _MOST_FROZEN_BYTES:
        entrant = waiting.popleft()
        in_eval_mode = not entrant.training
        if central is not None and not is_named(entrant.policy):
            preserved = undo.enter_context(contextlib.closing(Preserved(entrant.policy, in_eval_mode)))
            override(undo, central.server, "in_eval_mode", in_eval_mode)
            if plan.policy_root is not None:
                preserved.reseed(plan.policy_root)
            if entrant.promise is not None:
                watch = CentralWatch(central.server, entrant.policy, entrant.promise, preserved)
                after_each.append(undo.enter_context(contextlib.closing(watch)).settle)
        policies = collector.snapshot_store.freeze(entrant.policy, keeps=False)
        if acts_here and central is None:  # the copy of a script's class uses the script's own globals
            undo.enter_context(contextlib.closing(Preserved(entrant.policy, in_eval_mode)))
        frozen.append((entrant, policies.acting(in_eval_mode=in_eval_mode, deterministic=entrant.deterministic)))
        nbytes += collector.snapshot_store.latest_bytes()
    return frozen


def _warn_of_gaps(scores: list[Score], infos: Mapping[Key, str]) -> None:
    for position, path in enumerate(infos):
        if missing := sum(score.details is None or score.details.infos[position] is None for score in scores):
            arguments.warn(
                f"evaluate: no step of {missing} of the {len(scores)} episodes had the info {_name(path)!r}, "
                "so their values are NaN"
            )


def _why_unpaired(scores: dict[Any, list[Score]]) -> str | None:
    """Compare the policies' first observations, and describe the first difference."""
    (first, own), *others = scores.items()
    for name, some in others:
        for k, (one, other) in enumerate(zip(own, some, strict=True)):
            if one.details is not None and other.details is not None and one.details.start != other.details.start:
                return (
                    f"episode {k} began with another observation for {name!r} than for {first!r}, so the episodes are "
                    f"no pairs. {UNFIXED_START} Each policy's own score stands"
                )
    return None


def _why_unlike_itself(policies: dict[Any, Any], scores: dict[Any, list[Score]]) -> str | None:
    """Describe the first episode in which a policy that has two names has scored differently under them."""
    first_names: dict[Any, Any] = {}
    for name, policy in policies.items():
        first = first_names.setdefault(policy if is_named(policy) else id(policy), name)
        for k, (one, other) in enumerate(zip(scores[first], scores[name], strict=True) if first != name else ()):
            if not np.array_equal(one.total_reward, other.total_reward, equal_nan=True):
                return (
                    f"{first!r} and {name!r} are one policy, and still scored differently in episode {k}, so a seed "
                    "does not fix an episode. The env may carry state through its resets, or it or the policy may "
                    "draw from a generator that nothing seeds. Each policy's own score stands"
                )
    return None


def _name(path: Key) -> Any:
    return path[0] if len(path) == 1 else path


def _evaluation(
    scores: list[Score], plan: Plan, infos: Mapping[Key, str], agents: tuple[Any, ...], videos: dict[int, Path]
) -> Evaluation:
    lengths, used_seeds = [score.length for score in scores], [score.seed for score in scores]
    details: list[Any] = [score.details for score in scores]
    options = plan.options if isinstance(plan.options, list) else None

    def of(values: list[Any], **others: Any) -> Evaluation:
        numbers = [math.nan if value is None else value for value in values]
        return Evaluation.of(numbers, lengths, used_seeds, repeats=plan.repeats, options=options, **others)

    return of(
        [score.total_reward for score in scores],
        info={_name(path): of([one.infos[at] for one in details]) for at, path in enumerate(infos)},
        agents={agent: of([one.agents[at] for one in details]) for at, agent in enumerate(agents)},
        videos=videos,
    )
