"""One space of each kind, and an env that shows what it was sent."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

FIXED = {
    "box": spaces.Box(-1, 1, (2, 3), np.float64),
    "scalar": spaces.Box(-1, 1, (), np.float16),
    "bools": spaces.Box(0, 1, (3,), bool),
    "discrete": spaces.Discrete(5, start=-2),
    "multi": spaces.Tuple([spaces.MultiDiscrete([3, 4]), spaces.MultiBinary([2, 2]), spaces.MultiBinary(3)]),
    "dict": spaces.Dict(
        [
            ("z", spaces.Box(0, 255, (4, 4), np.uint8)),
            ("a", spaces.Dict({3: spaces.Box(2**60, 2**62, (2,), np.int64), 1: spaces.Discrete(2)})),
        ]
    ),
}
EVERY = FIXED | {
    "text": spaces.Text(8, min_length=0, charset="ab\u00e9\u4e16"),
    "sequence": spaces.Sequence(spaces.Dict({"at": spaces.Discrete(3), "say": spaces.Text(3)})),
    "stacked": spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    "graph": spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    "one of": spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
}


class Echo(gym.Env):
    """Observes its last action, for three steps."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observation_space.sample(), {"seed": seed, "options": options}

    def step(self, action):
        self.t += 1
        return action, 0.1, self.t == 3, False, {}
