"""What `evaluate` returns: returns with their uncertainty, and paired differences."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_RESAMPLES = 2000


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The `returns`, `lengths` and `seeds` of n episodes, and statistics of the returns.

    `std` is the sample standard deviation, `iqm` the mean of the middle half, and `ci` a 95%
    percentile bootstrap interval of the mean, which is the same on every run.
    """

    returns: np.ndarray
    lengths: np.ndarray
    seeds: np.ndarray
    mean: float
    std: float
    iqm: float
    ci: tuple[float, float]

    @classmethod
    def of(cls, returns: Iterable[float], lengths: Iterable[int], seeds: Iterable[int]) -> Evaluation:
        values = np.array(list(returns), np.float64)
        count, rng = len(values), np.random.default_rng(0)
        middle = np.sort(values)[count // 4 : count - count // 4]
        means = [values[rng.integers(0, count, count)].mean() for _ in range(_RESAMPLES)]
        low, high = np.percentile(means, [2.5, 97.5])
        std = float(values.std(ddof=1)) if count > 1 else 0.0
        summary = (float(values.mean()), std, float(middle.mean()), (float(low), float(high)))
        return cls(values, np.array(list(lengths), np.int64), np.array(list(seeds)), *summary)

    def __repr__(self) -> str:
        return (
            f"Evaluation({len(self.returns)} episodes, mean={self.mean:.5g}, std={self.std:.4g}, "
            f"iqm={self.iqm:.5g}, ci=({self.ci[0]:.5g}, {self.ci[1]:.5g}))"
        )


class Comparison(Mapping[Any, Evaluation]):
    """Each policy's `Evaluation` by name, all on the same seeds.

    `differences[a, b]` evaluates a's returns minus b's, episode by episode. If its `ci` excludes
    zero, the policies differ by more than the luck of the seeds.
    """

    def __init__(self, evaluations: Mapping[Any, Evaluation]) -> None:
        self._evaluations: dict[Any, Evaluation] = dict(evaluations)
        self.differences = {
            (name, other_name): Evaluation.of(one.returns - other.returns, one.lengths - other.lengths, one.seeds)
            for (name, one), (other_name, other) in itertools.permutations(evaluations.items(), 2)
        }

    def __getitem__(self, name: Any) -> Evaluation:
        return self._evaluations[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._evaluations)

    def __len__(self) -> int:
        return len(self._evaluations)

    def __repr__(self) -> str:
        lines = [f"{name}: {evaluation}" for name, evaluation in self.items()]
        return "\n".join(lines + [f"{a} - {b}: {self.differences[a, b]}" for a, b in itertools.combinations(self, 2)])
