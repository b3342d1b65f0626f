"""Has a loaded env keep its own Tk widgets and images."""

from __future__ import annotations

import tkinter

from mprunner.envs.adapter import EnvAdapter, StateTypes


class Tk(EnvAdapter):
    def state_types(self) -> StateTypes:
        return StateTypes(render_resources=(tkinter.Misc, tkinter.Image))
