"""Whole episodes from a native env, whose envs cannot wait for each other."""

from __future__ import annotations

import numpy as np


class FirstEpisodes:
    """What is kept of each env's first episode after a reset, while the env plays on."""

    def __init__(self, width: int, last_obs: list[np.ndarray]) -> None:
        """`last_obs` is room for a row of each env."""
        self.steps = np.zeros(width, np.int64)  # of the group, until that episode ended
        self.going = np.ones(width, bool)
        self.last_obs = last_obs

    def end(self, envs: np.ndarray, obs: list[np.ndarray]) -> None:
        """`obs` has these envs' last observations in their rows."""
        self.going[envs] = False
        for column, rows in zip(self.last_obs, obs, strict=True):
            column[envs] = rows[envs]
