"""JAX's arrays, keys and jitted functions, and how each is recognised."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from mprunner.spaces.casting import ArrayAdapter


class JaxArrays(ArrayAdapter):
    def matches(self, cls: type) -> bool:
        return _is_array_type(cls)

    def from_numpy(self, array: np.ndarray, like: Any) -> Any:
        return jax.numpy.array(array, dtype=like.dtype)


def _is_array_type(cls: type) -> bool:
    return str(cls.__module__).startswith("jax") and issubclass(cls, jax.Array)
