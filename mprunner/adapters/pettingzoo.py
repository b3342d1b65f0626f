"""PettingZoo, whose envs `Joint` presents as one Gymnasium env."""

from __future__ import annotations

from typing import Any

import pettingzoo

from mprunner.envs.adapter import EnvAdapter


class PettingZoo(EnvAdapter):
    def takes_turns(self, env: Any) -> bool | None:
        if isinstance(env, pettingzoo.AECEnv):
            return True
        return False if isinstance(env, pettingzoo.ParallelEnv) else None
