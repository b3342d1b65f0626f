"""Timing contenders in turn, and the tables that every benchmark returns.

A benchmark is a module with `run(quick: bool) -> list[Table]`. `quick` only shows that it works.
"""

from __future__ import annotations

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

_order = random.Random(0)


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return f"### {self.title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def interleaved(contenders: Mapping[str, Callable[[], float]], seconds: float, rounds: int) -> dict[str, float]:
    """Each contender's mean work per second. A contender does some work and returns how much.

    After a warm-up, each round gives every contender `seconds` in turn, so that a noisy stretch
    of the machine hits all of them alike. A shared machine flips between a fast and a slow state,
    and a median would jump from one to the other. The order is drawn anew for each round, so that
    no contender always follows the same other.
    """
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for contender in contenders.values():
        _rate(contender, seconds / 2)
    for _ in range(rounds):
        for name in _order.sample(list(contenders), len(contenders)):
            rates[name].append(_rate(contenders[name], seconds))
    return {name: statistics.fmean(values) for name, values in rates.items()}


def race(
    contestants: Mapping[str, Callable[[], contextlib.AbstractContextManager[Callable[[], float]]]],
    quick: bool,
    starts: int,
    rounds: int = 6,
) -> dict[str, float]:
    """Each one's mean speed over several starts, since where a process's memory happens to lie is worth 3%."""
    heats = []
    for _ in range(1 if quick else starts):
        with contextlib.ExitStack() as stack:
            works = {name: stack.enter_context(start()) for name, start in contestants.items()}
            if not quick:
                interleaved(works, 0.15, 1)  # a runner settles into its steady state within ten calls
            heats.append(interleaved(works, 0.01, 1) if quick else interleaved(works, 0.15, rounds))
    return {name: statistics.fmean(heat[name] for heat in heats) for name in contestants}


def _rate(contender: Callable[[], float], seconds: float) -> float:
    began = time.perf_counter()
    work = contender()
    while time.perf_counter() - began < seconds:
        work += contender()
    return work / (time.perf_counter() - began)
