"""Has a loaded env keep its own progress bars, and lets a forked worker print while its parent draws one."""

from __future__ import annotations

import tqdm.std

from mprunner.envs.adapter import EnvAdapter, StateTypes
from mprunner.workers.process_adapter import ProcessAdapter


class ProgressBars(EnvAdapter):
    def state_types(self) -> StateTypes:
        return StateTypes(render_resources=(tqdm.std.tqdm,))


class TqdmProcess(ProcessAdapter):
    def after_fork(self) -> None:
        """Free the lock of `tqdm.write`, which the thread that draws the bar may have held."""
        if (lock := getattr(tqdm.std.TqdmDefaultWriteLock, "th_lock", None)) is not None:
            lock._at_fork_reinit()
