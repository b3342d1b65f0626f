"""`Plan`: which episodes a call wants, with each one's seed and options."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mprunner import arguments
from mprunner import seeds as seeding
from mprunner.core.config import RunnerConfig

UNFIXED_START = (
    "A seed does not fix this env's start: it may draw from a generator that reset does not seed, take its tasks in "
    "turn, or normalise by what it has seen."
)


class Order(enum.Enum):
    """Which env plays an episode, and when it is handed out."""

    FIXED = enum.auto()  # episode k runs on env `k % n_envs`, and comes in place k
    SORTED = enum.auto()  # it runs on any free env, and comes in place k
    ANY = enum.auto()  # it runs on any free env, and comes when it has arrived


@dataclass(frozen=True)
class Plan:
    """Episodes `start` to `stop - 1`. Each *start* is played `repeats` times in a row.

    The starts' seeds are `seeds`, or else the family `root`. A `policy_root` gives the policy other noise.
    """

    start: int
    stop: int
    root: int
    seeds: list[int] | None
    options: Any
    order: Order = Order.FIXED
    repeats: int = 1
    policy_root: int | None = None
    policy_seed: int | None = None  # as the user gave it, or for a `SeedSequence` the root

    @classmethod
    def checked(
        cls, n: int, seed: Any, options: Any, default_root: int, repeats: int = 1, policy_seed: Any = None
    ) -> Plan:
        n = arguments.integer("n", n)
        listed = seeding.listed(seed, n, "seed")
        root = default_root if seed is None else seeding.derive(listed[0]) if listed else seeding.root_of(seed, "seed")
        if not (options is None or isinstance(options, Mapping)):
            if not arguments.is_list(options) or len(options) != n:
                raise ValueError(f"options: expected a dict or a list of {n}, one per episode, found {options!r:.80}")
            options = list(options)
        repeats = arguments.integer("repeats", repeats)
        policy_root = None if policy_seed is None else seeding.root_of(policy_seed, "policy_seed")
        shown = policy_root if policy_seed is None or hasattr(policy_seed, "entropy") else int(policy_seed)
        return cls(0, n * repeats, root, listed, options, Order.FIXED, repeats, policy_root, shown)

    def seed(self, k: int) -> int:
        start = k // self.repeats
        return (
            self.seeds[start]
            if self.seeds and start < len(self.seeds) and k < self.stop
            else seeding.nth(self.root, start)
        )

    def noise(self, episodes: Iterable[int]) -> list[int] | None:
        """Return the seeds of the policy's samples in these episodes, or None if those follow from their own seeds."""
        if self.repeats == 1 and self.policy_root is None:
            return None
        return [seeding.nth(seeding.derive(self.seed(k), self.policy_root or 0), k % self.repeats) for k in episodes]

    def options_of(self, k: int) -> Any:
        return self.options[min(k, self.stop - 1) // self.repeats] if isinstance(self.options, list) else self.options


def made_alike(config: RunnerConfig) -> bool:
    """Tell whether every env was made the same way, and given the same values by `set_attr`."""
    values = {key: assignment.value for key, assignment in config.assignments.items()}
    envs, names = range(config.n_envs), {key[1:] for key in values}
    same_values = all(values.get((env, *name)) == values.get((0, *name)) for name in names for env in envs)
    return same_values and all(source is config.sources[0] for source in config.sources)


def why_not_repeatable(config: RunnerConfig) -> str | None:
    """Return why one env could not play another's start, or None if it can."""
    if config.native:
        return "a native env seeds all its envs together. Make the runner with native=False"
    if not made_alike(config):
        return "several envs play one start, so expected envs from one id or function, with the same set_attr values"
    return None


def require_interchangeable(config: RunnerConfig, is_central: bool) -> None:
    """Raise unless any env can begin any episode at any time."""
    if config.native:
        reason = "a native env resets all its envs together. Make the runner with native=False"
    elif is_central:
        reason = 'central inference moves all runners in lock step. Make the runner with inference="local"'
    elif config.backend == "ray":
        reason = "workers draw episodes from shared memory, which Ray actors lack. Leave ordered out"
    elif not made_alike(config):
        reason = "any env may play any episode, so expected envs from one id or function, with the same set_attr values"
    else:
        return
    raise ValueError(f"ordered=False: {reason}")
