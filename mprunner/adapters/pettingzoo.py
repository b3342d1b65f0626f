"""Tells PettingZoo's two kinds of env apart, and names those that a checkpoint can hold."""

from __future__ import annotations

from typing import Any

import pettingzoo

from mprunner.envs.adapter import EnvAdapter, StateTypes

# These derive from `EzPickle`, and yet have all their state in their attributes. Chess has some in a global.
_BOARD_GAMES = ("connect_four", "go", "rlcard_envs", "rps", "tictactoe")


class PettingZoo(EnvAdapter):
    def takes_turns(self, env: Any) -> bool | None:
        if isinstance(env, pettingzoo.AECEnv):
            return True
        return False if isinstance(env, pettingzoo.ParallelEnv) else None

    def state_types(self) -> StateTypes:
        return StateTypes(all_in_python=tuple(f"pettingzoo.classic.{game}" for game in _BOARD_GAMES))
