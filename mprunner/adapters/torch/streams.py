"""torch's random generators: those that a policy holds, and the global ones of the CPU and of CUDA."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from mprunner import seeds
from mprunner.serialize.generators import RandomAdapter


class TorchRandom(RandomAdapter):
    generator_type = torch.Generator

    def make(self, cls: Any, seed: int) -> Any:
        return torch.Generator.__new__(cls).manual_seed(seed)

    def seed(self, generator: Any, seed: int) -> None:
        generator.manual_seed(seed)

    def get_state(self, generator: Any) -> Any:
        return generator.get_state()

    def set_state(self, generator: Any, state: Any) -> None:
        generator.set_state(state)

    def save_globals(self, states: dict[Any, Any]) -> None:
        states["torch"] = torch.default_generator.get_state()
        if torch.cuda.is_initialized():
            states["cuda"] = [state.numpy() for state in torch.cuda.get_rng_state_all()]

    def load_globals(self, states: dict[Any, Any], seed: int) -> None:
        if "torch" in states:
            state = states["torch"]
            torch.default_generator.set_state(torch.from_numpy(state) if type(state) is np.ndarray else state)
        else:
            torch.default_generator.manual_seed(seeds.derive(seed, "torch"))
        if torch.cuda.is_initialized():
            if "cuda" in states:
                torch.cuda.set_rng_state_all([torch.from_numpy(state) for state in states["cuda"]])
            else:
                torch.cuda.manual_seed_all(seeds.derive(seed, "cuda"))

    def make_portable(self, states: dict[Any, Any]) -> None:
        if isinstance(states.get("torch"), torch.Tensor):
            states["torch"] = states["torch"].numpy()
