"""How the replacement of a vector env's worker takes over the episodes that died with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mprunner.core.collector import Collector
from mprunner.envs.serial import SerialGroup
from mprunner.serialize import pickling
from mprunner.spaces.ragged import Ragged


class Takeover(NamedTuple):
    """What the caller last saw of an env. Unless its episode had ended, the next step truncates it there."""

    env: int
    obs: bytes  # pickled
    ended: bool

    def apply(self, group: SerialGroup) -> None:
        group.cut_short(self.env - group.offset, pickling.loads(self.obs), self.ended, {"worker_restarted": True})


class LastSeen:
    """What the caller was last given for each env, and which envs' workers have yet to be told that."""

    def __init__(self, collector: Collector) -> None:
        self._pool = collector.pool
        self._config = collector.config
        self._codec = collector.schema.observations
        self.ended = np.zeros(self._config.n_envs, bool)  # and not reset
        restartable = collector.session.options.max_restarts > 0
        self._obs = self._codec.empty(self._config.n_envs) if restartable else []
        self._generations = [0] * len(self._pool)
        self._restarts = 0
        self._untold: set[int] = set()

    def note_obs(self, envs: Any, leaves: Sequence[Any]) -> None:
        """Keep a copy of the observations of `envs`, since the caller may write to them."""
        for column, leaf in zip(self._obs, leaves, strict=False):
            column[envs] = np.fromiter(leaf.copy(), object, len(leaf)) if isinstance(leaf, Ragged) else leaf

    def has_untold(self) -> bool:
        if self._restarts != self._pool.restarts:
            for worker, envs in enumerate(self._config.envs_of_worker):
                if self._generations[worker] != self._pool.generation(worker):
                    self._untold.update(envs)
                    self._generations[worker] = self._pool.generation(worker)
            self._restarts = self._pool.restarts
        return bool(self._untold)

    def tell(self, envs: range) -> list[int]:
        """Return those of `envs` whose worker has been restarted since their last step, and clear that mark."""
        untold = sorted(self._untold.intersection(envs)) if self.has_untold() else []
        self._untold.difference_update(untold)
        return untold

    def takeover(self, env: int) -> Takeover:
        obs = self._codec.join([column[env] for column in self._obs])
        return Takeover(env, pickling.dumps(obs), bool(self.ended[env]))
