"""Has a loaded env keep its own progress bars."""

from __future__ import annotations

import tqdm.std

from mprunner.envs.adapter import EnvAdapter, StateTypes


class ProgressBars(EnvAdapter):
    def state_types(self) -> StateTypes:
        return StateTypes(render_resources=(tqdm.std.tqdm,))
