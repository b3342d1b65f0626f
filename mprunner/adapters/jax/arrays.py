"""JAX's arrays, keys and jitted functions: how each is recognised, and how arrays become numpy's."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from mprunner.libraries import loaded_types
from mprunner.serialize.adapter import Mode, ObjectAdapter
from mprunner.spaces.casting import ArrayAdapter

_MODES = {  # the value of each such attribute in eval mode, by the base class of the layers that have it
    ("flax.nnx", "Module"): {"deterministic": True, "use_running_average": True},
    ("equinox", "Module"): {"inference": True},
}


class JaxArrays(ArrayAdapter):
    def matches(self, cls: type) -> bool:
        return _is_array_type(cls)

    def from_numpy(self, array: np.ndarray, like: Any) -> Any:
        return jax.numpy.array(array, dtype=like.dtype)


class JaxObjects(ObjectAdapter):
    private_modules = ("jax", "jaxlib", "flax.linen")

    def is_array(self, obj: Any) -> bool:
        return is_array(obj)

    def bytes_of(self, array: Any) -> bytes | None:
        return None if array.is_deleted() else host_values(array).tobytes()

    def modes(self, obj: Any) -> list[Mode]:
        known = [values for base, values in _MODES.items() if issubclass(type(obj), loaded_types(base))]
        return [Mode(obj, name, value) for values in known for name, value in values.items() if name in vars(obj)]

    def is_derived(self, holder: Any, name: str) -> bool:
        return name.startswith(("_pytree__", "_object__"))  # the books of Flax's NNX, which its `jit` writes anew


def _is_array_type(cls: type) -> bool:
    return str(cls.__module__).startswith("jax") and issubclass(cls, jax.Array)


def is_array(obj: Any) -> bool:
    """Tell whether `obj` is one of JAX's arrays, which typed keys are too."""
    return _is_array_type(type(obj))


def is_typed_key(array: Any) -> bool:
    """Tell whether an array comes from `jax.random.key`."""
    return bool(jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key))


def is_key(obj: Any) -> bool:
    """Tell whether `obj` is what `jax.random.PRNGKey` gives, or any array of what `jax.random.key` gives."""
    if not is_array(obj):
        return False
    return is_typed_key(obj) or (obj.dtype == np.uint32 and obj.shape == (2,))


def is_jitted(obj: Any) -> bool:
    """Tell whether `obj` is what `jax.jit` returns."""
    return type(obj).__name__ == "PjitFunction" and type(obj).__module__.startswith("jaxlib")


def host_values(array: Any) -> np.ndarray:
    """Return an array's values, or the words of a typed key, in C order."""
    return np.asarray(jax.random.key_data(array) if is_typed_key(array) else array, order="C")
