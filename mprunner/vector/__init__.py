"""Vector envs on shared memory, for a policy that stays in the parent. `sb3` has Stable-Baselines3's."""

from mprunner.vector.env import ShmVectorEnv
from mprunner.vector.making import make_vec

__all__ = ["ShmVectorEnv", "make_vec"]
