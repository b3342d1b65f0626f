"""`ObjectAdapter`: what the walks over users' objects need to know about another library's objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mprunner import libraries


class ObjectAdapter(libraries.Adapter):
    """Describes a library's objects to the `ChangeDetector`, and to the audit of a policy that changes itself."""

    constants: tuple[type, ...] = ()  # types whose instances never change
    faithful_modules: tuple[str, ...] = ()  # prefixes of modules whose pickling methods only copy attributes
    private_modules: tuple[str, ...] = ()  # prefixes of modules whose objects, networks aside, are not the user's state
    unspoken_names: tuple[str, ...] = ()  # dicts whose entries users write as attributes of the dict's holder
    layout_probes: tuple[Callable[[Any], Any], ...] = ()
    """Together they tell how an array lies in memory. A library whose arrays cannot be overwritten has none."""

    def is_array(self, obj: Any) -> bool:
        """Tell whether `obj` is one of this library's arrays."""
        return False

    def bytes_of(self, array: Any) -> bytes | None:
        """Return an array's values in C order, or None if they cannot be read."""
        return None

    def view_of(self, array: Any) -> Any:
        """Return an array on the same memory, which keeps its layout whatever is done to `array`."""
        return array

    def is_key(self, obj: Any) -> bool:
        """Tell whether `obj` is an array that holds the state of a random stream."""
        return False

    def scratch_types(self) -> tuple[type, ...]:
        """Return the types of the objects that each forward pass writes anew."""
        return ()

    def is_derived(self, holder: Any, name: str) -> bool:
        """Tell whether the library itself sets this attribute of `holder`, as a cache or before it is read."""
        return False


def object_adapters() -> tuple[ObjectAdapter, ...]:
    """Return the adapters of the libraries that have been imported."""
    return libraries.adapters(ObjectAdapter)


def adapter_of_array(obj: Any) -> ObjectAdapter | None:
    """Return the adapter of another library's array, and None for anything else."""
    return next((adapter for adapter in object_adapters() if adapter.is_array(obj)), None)


def bytes_of(array: Any) -> bytes | None:
    """Return the values of any library's array, or None if they cannot be read."""
    adapter = adapter_of_array(array)
    return np.asarray(array).tobytes() if adapter is None else adapter.bytes_of(array)
