"""Old Gym, whose envs run inside shimmy's wrappers."""

from __future__ import annotations

from typing import Any

import gym
import gym.version

from mprunner import installing
from mprunner.envs import compatibility
from mprunner.envs.adapter import EnvAdapter
from mprunner.libraries import loaded_types

# Not every version of Gym has these.
_NORMALISERS = (("gym.wrappers.normalize", "NormalizeObservation"), ("gym.wrappers.normalize", "NormalizeReward"))
_RECORDER = ("gym.wrappers.record_video", "RecordVideo")


class OldGym(EnvAdapter):
    def adapt(self, env: Any) -> Any:
        if not isinstance(env.observation_space, gym.Space):
            return None
        shimmy = installing.require("shimmy", "gym")
        version = tuple(map(int, gym.version.VERSION.split(".")[:2]))
        if version < (0, 26) or compatibility.takes_no_seed(env):
            return shimmy.GymV21CompatibilityV0(env=env)
        return shimmy.GymV26CompatibilityV0(env=env)

    def remembers_episodes(self, layer: Any) -> bool:
        return isinstance(layer, loaded_types(*_NORMALISERS)) and getattr(layer, "update_running_mean", True)

    def reset_has_side_effects(self, layer: Any) -> bool:
        return isinstance(layer, loaded_types(_RECORDER))
