"""The check before `record`, which steps the first env to learn whether a seeded reset forgets its past."""

from __future__ import annotations

import functools
from typing import NamedTuple

from mprunner import arguments, handlers
from mprunner.core.collector import Collector
from mprunner.core.request import Effect
from mprunner.core.worker import Worker
from mprunner.envs import probe, resets
from mprunner.jobs.episodes import warn_if_known_to_remember, warn_of_remembering


class Finding(NamedTuple):
    layer: str | None = None  # the class name of one that remembers
    obstacle: str | None = None  # what the env raised


class Probe(NamedTuple):
    seed: int

    def run(self, worker: Worker) -> Finding:
        runner, beat = worker.runners[0], worker.heartbeat.beat
        env = runner.group.envs[0]
        if resets.reset_has_side_effects([env]):
            return Finding()
        runner.activate()
        runner.group.needs_reset = True
        try:
            return Finding(
                layer=probe.remembering(env, self.seed, functools.partial(runner.rng.reseed, self.seed), beat)
            )
        except Exception as error:
            handlers.pass_on(error)
            probe.finish_episode(env, self.seed, runner.group.rules.max_steps, beat)
            return Finding(obstacle=repr(error))


def warn_if_envs_remember(collector: Collector, call: str) -> None:
    """Whatever the env does during the check, this only warns."""
    if warn_if_known_to_remember(collector, call) or collector.config.native:  # whose episodes have no seeds
        return
    finding = collector.ask({0: Probe(collector.config.seeds[0] % 2**31)}, Effect.INVALIDATES_EPISODES)[0]
    if finding.layer is not None:
        warn_of_remembering(call, finding.layer)
    elif finding.obstacle is not None:
        arguments.warn(
            f"{call}: could not check that episodes replay from their seeds, as env 0 raised {finding.obstacle}"
        )
