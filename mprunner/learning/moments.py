"""The mean and variance of data that arrives in batches."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

EPSILON = 1e-8  # added to a variance before dividing by its root
_CHUNK_ITEMS = 1 << 20  # so that a batch of frames is never turned into float64 as a whole


class Moments(NamedTuple):
    """The count, mean and variance of the rows so far. Stored pickles of a `RewardNorm` name this class."""

    n: int = 0
    mean: Any = 0.0
    var: Any = 1.0

    def including(self, name: str, rows: np.ndarray) -> Moments:
        """Return the moments with `rows` `[B, ...]` added, by the pairwise update of Chan, Golub and LeVeque."""
        n, mean, var = self
        size = max(1, _CHUNK_ITEMS // max(1, rows[:1].size))
        for start in range(0, len(rows), size):
            chunk = rows[start : start + size].astype(np.float64)
            if not np.isfinite(chunk).all():
                raise ValueError(f"{name}: expected finite numbers, found nan or inf. The statistics are unchanged")
            n += len(chunk)
            share, delta = len(chunk) / n, chunk.mean(0) - mean
            mean = mean + share * delta
            var = (1 - share) * (var + share * delta**2) + share * chunk.var(0)
        return Moments(n, mean, var)
