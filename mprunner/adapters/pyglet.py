"""Has a loaded env keep its own pyglet windows."""

from __future__ import annotations

from mprunner.envs.adapter import EnvAdapter, StateTypes
from mprunner.libraries import loaded_types


class Pyglet(EnvAdapter):
    def state_types(self) -> StateTypes:
        return StateTypes(render_resources=loaded_types(("pyglet.window", "BaseWindow")))
