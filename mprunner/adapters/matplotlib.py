"""Has a loaded env keep its own matplotlib figures, where their places allow that."""

from __future__ import annotations

from mprunner.envs.adapter import EnvAdapter, StateTypes
from mprunner.libraries import loaded_types


class Figures(EnvAdapter):
    def state_types(self) -> StateTypes:
        figures = loaded_types(("matplotlib.artist", "Artist"), ("matplotlib.backend_bases", "FigureCanvasBase"))
        return StateTypes(figures=figures, whole_pickles=("matplotlib", "mpl_toolkits"))
