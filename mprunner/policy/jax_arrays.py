"""JAX's arrays and random keys. Nothing here imports JAX unless the user has."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np


def is_array(obj: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and type(obj).__module__.startswith("jax") and isinstance(obj, jax.Array)


def is_typed_key(obj: Any) -> bool:
    jax = sys.modules["jax"]
    return bool(jax.dtypes.issubdtype(obj.dtype, jax.dtypes.prng_key))


def is_key(obj: Any) -> bool:
    """What `jax.random.key` or `jax.random.PRNGKey` gives, or a batch of either."""
    if not is_array(obj):
        return False
    return is_typed_key(obj) or (obj.dtype == np.uint32 and obj.ndim <= 2 and obj.shape[-1:] == (2,))


def is_jitted(obj: Any) -> bool:
    return type(obj).__name__ == "PjitFunction" and type(obj).__module__.startswith("jaxlib")
