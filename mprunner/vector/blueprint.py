"""From a vector env's arguments to what its workers, and their replacements, are built from."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from gymnasium.vector import AutoresetMode

from mprunner import seeds
from mprunner.arguments import MAX_ENVS
from mprunner.envs import make
from mprunner.vector.host import Errand, Setup, VectorHost
from mprunner.workers import system
from mprunner.workers.service import Recipe
from mprunner.workers.session import Options


class Blueprint:
    """Checks the arguments and starts nothing. `n_workers=None` is one worker per available core."""

    def __init__(
        self,
        env_fns: Iterable[Any],
        mode: AutoresetMode,
        n_workers: int | None,
        start_method: str | None,
        daemon: bool,
        timeout: float | None,
        max_restarts: int,
    ) -> None:
        listed = list(env_fns) if isinstance(env_fns, Iterable) and not isinstance(env_fns, str) else []
        if not listed:
            raise TypeError(f"env_fns: expected a list of functions such as [lambda: MyEnv()], found {env_fns!r:.80}")
        if len(listed) > MAX_ENVS:
            raise ValueError(f"env_fns: expected at most {MAX_ENVS}, found {len(listed)}")
        self.sources = [make.resolve(one, f"env_fns[{at}]") for at, one in enumerate(listed)]
        self.mode = mode
        workers = system.available_cores() if n_workers is None else n_workers
        self.options = Options.checked(len(listed), workers, start_method, daemon, timeout, max_restarts)
        self.shares = self.options.shares(len(listed))
        self.homes = [worker for worker, share in enumerate(self.shares) for _ in share]
        self.seeds: dict[int, int] = {}  # each env's latest
        self.attributes: dict[tuple[int, str], Errand] = {}

    def recipe(self, worker: int, generation: int) -> Recipe:
        share, options = self.shares[worker], self.options
        fresh = {
            env: seeds.again([self.seeds[env]], "restart", generation)[0] if env in self.seeds else None
            for env in (share if generation else ())
        }
        replayed = [errand for errand in self.attributes.values() if errand[0] in share]
        sources = {env: self.sources[env] for env in share}
        setup = Setup(sources, self.mode, options.n_workers > 0, options.max_restarts > 0, replayed, fresh)
        return functools.partial(VectorHost, setup)
