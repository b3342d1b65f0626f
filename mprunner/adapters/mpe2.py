"""Lets checkpoints hold MPE's envs, which derive from `EzPickle` and yet have all their state in attributes."""

from __future__ import annotations

from mprunner.envs.adapter import EnvAdapter, StateTypes


class Mpe(EnvAdapter):
    def state_types(self) -> StateTypes:
        return StateTypes(all_in_python=("mpe2",))
