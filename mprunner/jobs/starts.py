"""How the episodes of `episodes`, `evaluate` and `record` begin, and the check that repeats begin alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from mprunner.core.runner import Runner
from mprunner.envs import wrappers
from mprunner.envs.threaded import ThreadedGroup
from mprunner.jobs.plan import UNFIXED_START, Plan
from mprunner.policy.rng import RngState, rng_seed


class Starts(NamedTuple):
    """What some episodes begin with. Each list has an item for each episode."""

    seeds: list[int]
    options: Any  # a list, which travels by value
    noise: list[int] | None  # as `Plan.noise` gives it
    are_repeated: bool  # whether other envs play the same starts

    @classmethod
    def of(cls, plan: Plan, episodes: Sequence[int]) -> Starts:
        options = [None] * len(episodes) if plan.options is None else list(map(plan.options_of, episodes))
        return cls(list(map(plan.seed, episodes)), options, plan.noise(episodes), plan.repeats > 1)

    def begin(self, runner: Runner, label: int, envs: Sequence[int]) -> None:
        """Start a runner over, and reset `envs`. The episodes are those of the runner's envs, from its first env on."""
        runner.reseed(self.seeds, label, self.options, () if self.are_repeated else envs)
        if self.are_repeated:
            own = Starts([self.seeds[at] for at in envs], [self.options[at] for at in envs], None, True)
            own.refill(runner, envs)
        if self.noise is not None:
            runner.group.seed_samplers(envs, [self.noise[at] for at in envs])
            runner.rng.reseed(rng_seed(self.noise, label))

    def refill(self, runner: Runner, envs: Sequence[int]) -> None:
        """Reset `envs`, one for each episode, while the runner's other envs go on."""
        group = runner.group
        if self.are_repeated and not (isinstance(group, ThreadedGroup) or wrappers.may_share_process(group.envs[0])):
            # An unknown env may draw its start from the global generators, so those follow from each reset's seed.
            for at, seed, options in zip(envs, self.seeds, self.options, strict=True):
                RngState(seed).activate()
                group.reset([at], [seed], [options])
            runner.rng.activate()
        else:
            group.reset(envs, self.seeds, self.options)
        if self.noise is not None:
            group.seed_samplers(envs, self.noise)


class UnlikeStarts(ValueError):
    """Two repeats of one start have begun with different observations."""


class FirstSeen:
    """Makes sure that all repeats of a start begin with the same observation."""

    def __init__(self, repeats: int) -> None:
        self._repeats = repeats
        self._open: dict[int, list[bytes | None]] = {}  # by start, until all of its repeats have come

    def add(self, episode: int, digest: bytes | None) -> None:
        start = episode // self._repeats
        seen = self._open.setdefault(start, [])
        seen.append(digest)
        if digest != seen[0]:
            raise UnlikeStarts(f"repeats: start {start} began with two different observations. {UNFIXED_START}")
        if len(seen) == self._repeats:
            del self._open[start]
