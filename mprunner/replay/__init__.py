"""A replay buffer in shared memory, which workers fill directly."""

from mprunner.replay.buffer import ReplayBuffer
from mprunner.replay.sample import Sample, Sequences

__all__ = ["ReplayBuffer", "Sample", "Sequences"]
