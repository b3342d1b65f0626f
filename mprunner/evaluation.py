"""The results of `evaluate`: returns with their uncertainty, and paired differences."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mprunner.formats import old_results

_RESAMPLES = 2000
_MOST_SHOWN_IN_PAIRS = 10  # policies


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The `returns`, `lengths` and `seeds` of n episodes, and statistics of the returns.

    `std` is the sample standard deviation, `iqm` the mean of the middle half, and `ci` a 95%
    percentile bootstrap interval of the mean, which is the same on every run. `info` has an
    `Evaluation` for each entry that was asked for, with its last values in place of the returns.
    """

    returns: np.ndarray
    lengths: np.ndarray
    seeds: np.ndarray
    mean: float
    std: float
    iqm: float
    ci: tuple[float, float]
    info: dict[Any, Evaluation] = field(default_factory=dict)

    __setstate__ = old_results.set_state

    @classmethod
    def of(cls, returns: Iterable[float], lengths: Iterable[int], seeds: Iterable[int]) -> Evaluation:
        """Compute the statistics of some episodes. `ci` is left until it is first read."""
        values = np.array(list(returns), np.float64)
        count = len(values)
        middle = np.sort(values)[count // 4 : count - count // 4]
        std = float(values.std(ddof=1)) if count > 1 else 0.0
        summary = (float(values.mean()), std, float(middle.mean()), (0.0, 0.0))
        evaluation = cls(values, np.array(list(lengths), np.int64), np.array(list(seeds)), *summary)
        del vars(evaluation)["ci"]  # so that the class's computes it
        return evaluation

    def __repr__(self) -> str:
        return (
            f"Evaluation({len(self.returns)} episodes, mean={self.mean:.5g}, std={self.std:.4g}, "
            f"iqm={self.iqm:.5g}, ci=({self.ci[0]:.5g}, {self.ci[1]:.5g}))"
        )


def _interval(evaluation: Evaluation) -> tuple[float, float]:
    """Return the 95% percentile bootstrap interval of the mean."""
    values, rng = evaluation.returns, np.random.default_rng(0)
    means = [values[rng.integers(0, len(values), len(values))].mean() for _ in range(_RESAMPLES)]
    low, high = np.percentile(means, [2.5, 97.5])
    return float(low), float(high)


# The interval takes 20 ms, so it waits until it is read. Inside the class, this would be the field's default.
_lazy_interval = functools.cached_property(_interval)
_lazy_interval.__set_name__(Evaluation, "ci")
Evaluation.ci = _lazy_interval  # type: ignore[assignment]


def _difference(one: Evaluation, other: Evaluation) -> Evaluation:
    """Evaluate `one` minus `other`, episode by episode."""
    difference = Evaluation.of(one.returns - other.returns, one.lengths - other.lengths, one.seeds)
    difference.info.update({key: _difference(one.info[key], other.info[key]) for key in one.info if key in other.info})
    return difference


class _Differences(Mapping[tuple[Any, Any], Evaluation]):
    """The differences of all pairs of policies. Each is computed when it is read, since a population has many."""

    def __init__(self, evaluations: dict[Any, Evaluation]) -> None:
        self._evaluations = evaluations
        self._known: dict[tuple[Any, Any], Evaluation] = {}

    def __getitem__(self, pair: tuple[Any, Any]) -> Evaluation:
        if pair not in self._known:
            if not isinstance(pair, tuple) or len(pair) != 2 or pair[0] == pair[1]:
                raise KeyError(pair)
            self._known[pair] = _difference(self._evaluations[pair[0]], self._evaluations[pair[1]])
        return self._known[pair]

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return itertools.permutations(self._evaluations, 2)

    def __len__(self) -> int:
        return len(self._evaluations) * (len(self._evaluations) - 1)


class Comparison(Mapping[Any, Evaluation]):
    """Each policy's `Evaluation` by name, all on the same seeds.

    `differences[a, b]` evaluates a's returns minus b's, episode by episode. If its `ci` excludes
    zero, the policies differ by more than the luck of the seeds.
    """

    def __init__(self, evaluations: Mapping[Any, Evaluation]) -> None:
        self._evaluations: dict[Any, Evaluation] = dict(evaluations)
        self.differences: Mapping[tuple[Any, Any], Evaluation] = _Differences(self._evaluations)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._evaluations,)

    def __getitem__(self, name: Any) -> Evaluation:
        return self._evaluations[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._evaluations)

    def __len__(self) -> int:
        return len(self._evaluations)

    def __repr__(self) -> str:
        lines = [f"{name}: {evaluation}" for name, evaluation in self.items()]
        if len(self) <= _MOST_SHOWN_IN_PAIRS:
            lines += [f"{a} - {b}: {self.differences[a, b]}" for a, b in itertools.combinations(self, 2)]
        return "\n".join(lines)
