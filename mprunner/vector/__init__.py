"""Vector envs on shared memory, for a policy that stays in the parent. `sb3` has Stable-Baselines3's."""

from mprunner.vector.env import ShmVectorEnv, make_vec

__all__ = ["ShmVectorEnv", "make_vec"]
