"""`evaluate`: the scores of whole games, with nothing stored."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from mprunner import arguments
from mprunner.core.collector import Collector
from mprunner.core.snapshots import Policies
from mprunner.core.worker import Worker
from mprunner.envs import episode_stats
from mprunner.evaluation import Comparison, Evaluation
from mprunner.jobs import episodes
from mprunner.jobs.blocks import EpisodeSeries, Score
from mprunner.jobs.plan import Plan
from mprunner.policy.calling import with_keyword
from mprunner.serialize import pickling
from mprunner.shm import Key

_MOST_FROZEN = 64  # policies that are queued together, which spares the waits between them
_MOST_FROZEN_BYTES = 1 << 26


class FindCuts(NamedTuple):
    """The job that names the settings by which a native env reports single lives or clipped rewards."""

    def run(self, worker: Worker) -> list[str]:
        return episode_stats.score_settings(worker.runners[0].group.envs[0])


def evaluate(
    collector: Collector, policy: Any, plan: Plan, deterministic: bool | None, info_paths: tuple[Key, ...]
) -> Evaluation | Comparison:
    compares = isinstance(policy, Mapping) and set(policy) != set(collector.schema.agents or ())
    policies = dict(policy) if compares else {None: policy}
    if deterministic is not None:
        policies = with_deterministic(policies, deterministic)
    if collector.config.native and (cuts := collector.ask({0: FindCuts()})[0]):
        arguments.warn(f"evaluate: with {' and '.join(cuts)} these are not whole games' scores. Use a runner without")
    waiting, played = collections.deque(policies.values()), list[Score]()
    while waiting:
        collector.end_iteration()
        with pickling.code_unchanged():
            series = EpisodeSeries(collector, _freeze_some(collector, waiting), plan, False, info_paths)
        played += episodes.play(series).run_to_end()
    scores = {name: played[at * plan.stop : (at + 1) * plan.stop] for at, name in enumerate(policies)}
    _warn_of_gaps(played, info_paths)
    evaluations = {name: _evaluation(some, info_paths) for name, some in scores.items()}
    return Comparison(evaluations) if compares else evaluations[None]


def _freeze_some(collector: Collector, waiting: collections.deque[Any]) -> list[Policies]:
    frozen, nbytes = list[Policies](), 0
    while waiting and len(frozen) < (1 if collector.central else _MOST_FROZEN) and nbytes < _MOST_FROZEN_BYTES:
        frozen.append(collector.snapshot_store.freeze(waiting.popleft(), keeps=False))
        nbytes += collector.snapshot_store.latest_bytes()
    return frozen


def with_deterministic(policies: dict[Any, Any], value: bool) -> dict[Any, Any]:
    """Return the policies with `deterministic=value`, and warn once of all that do not take it."""
    changed, lacking = {}, []
    for name, policy in policies.items():
        changed[name], takes_it = with_keyword(policy, "deterministic", value)
        lacking += [] if takes_it else ["the policy" if name is None else f"policy {name!r}"]
    if lacking and value:
        arguments.warn(
            f"deterministic=True cannot apply to {', '.join(lacking):.200}, for want of a parameter named "
            "deterministic. If it takes that or another keyword, pass it yourself: Policy(policy, greedy=True)"
        )
    return changed


def _warn_of_gaps(scores: list[Score], info_paths: tuple[Key, ...]) -> None:
    for position, path in enumerate(info_paths):
        if missing := sum(score.last_values is None or score.last_values[position] is None for score in scores):
            arguments.warn(
                f"evaluate: no step of {missing} of the {len(scores)} episodes had the info {_name(path)!r}, "
                "so their values are NaN"
            )
    if any(score.is_mixed for score in scores):
        arguments.warn(
            'evaluate: info["episode"] covers several episodes, so single lives are mixed with whole games. To get '
            "whole games, put Gymnasium's RecordEpisodeStatistics or SB3's Monitor inside the one-life wrapper"
        )


def _name(path: Key) -> Any:
    return path[0] if len(path) == 1 else path


def _evaluation(scores: list[Score], info_paths: tuple[Key, ...]) -> Evaluation:
    lengths, seeds = [score.length for score in scores], [score.seed for score in scores]
    evaluation = Evaluation.of([score.total_reward for score in scores], lengths, seeds)
    for position, path in enumerate(info_paths):
        values = [score.last_values[position] if score.last_values else None for score in scores]
        evaluation.info[_name(path)] = Evaluation.of([math.nan if v is None else v for v in values], lengths, seeds)
    return evaluation
