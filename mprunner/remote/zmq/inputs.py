"""A policy's other inputs, for the remote envs that are ready to act."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mprunner.infos import entries
from mprunner.remote.zmq.protocol import RemoteStep
from mprunner.spaces.codec import Codec


class Latest(NamedTuple):
    """Where one env is."""

    client: int
    steps: int  # of its episode
    answer: RemoteStep
    action: list[np.ndarray] | None  # columns of one row. None after a reset


class ReadyEnvs:
    """An `inputs.Situation`. An env's id is its client's."""

    def __init__(self, observations: Codec, actions: Codec, envs: list[Latest]) -> None:
        self.observations = observations
        self.actions = actions
        self._envs = envs
        self.lengths = [env.steps for env in envs]
        self.starting = [row for row, env in enumerate(envs) if not env.steps]
        self.last_reward = np.array([env.answer.reward for env in envs], np.float64)
        same = zip(*(env.action or actions.zeros(1) for env in envs), strict=True)
        self.last_action: list[np.ndarray] = list(map(np.concatenate, same))

    def numbers(self) -> Sequence[int]:
        return [env.client for env in self._envs]

    def idle(self) -> Sequence[int]:
        return ()

    def info_values(self, key: str) -> list[Any]:
        return [entries.entry(env.answer.info, key) for env in self._envs]

    def called_masks(self) -> Any:
        """A client answers only resets and steps."""
