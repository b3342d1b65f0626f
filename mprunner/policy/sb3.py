"""What a `Policy` keeps of a Stable-Baselines3 model. Stored modules name this class."""

from __future__ import annotations

from typing import NamedTuple


class Traits(NamedTuple):
    """The settings of a model that its policy does not hold."""

    sde_sample_freq: int = -1
    was_trained_normalized: bool = False
