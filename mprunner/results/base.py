"""What all results have in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np
from typing_extensions import TypeVar

from mprunner import devices, tree
from mprunner.spaces import ragged
from mprunner.spaces.ragged import Ragged

A = TypeVar("A", default=Any)
"""The type of a result's fields: arrays, and tensors after `.torch()`. A bare `Rollout` has fields of any type."""

R = TypeVar("R", bound="Result")


class Result:
    """The base of the results, which gives them `copy` and `torch`."""

    _NOT_MAPPED: ClassVar[tuple[str, ...]] = ()  # the fields that `_map` leaves as they are

    def _map(self, function: Callable[[Any], Any]) -> Self:
        """Return the same result with `function(array)` in place of each array. This is for dataclasses."""
        fields = self.__dataclass_fields__  # type: ignore[attr-defined]
        return with_mapped(self, [name for name in fields if name not in self._NOT_MAPPED], function)

    def copy(self) -> Self:
        """Return a copy in private memory, which does not keep the original's shared memory in use."""
        return self._map(ragged.copied)

    def torch(self, device: Any = None, dtype: Any = None) -> Any:
        """Return the same result with torch tensors in the place of arrays.

        On the CPU the tensors share the arrays' memory, unless they are cast. Arrays of text or objects stay arrays.

        Args:
            device: The device to move the tensors to, or None to leave them where they are. On a device without
                float64, such as "mps", float64 becomes float32.
            dtype: A floating type of torch to cast all floats to, or None to keep their types.

        Raises:
            TypeError: `dtype` is not one of torch's floating types.
        """
        import torch

        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype: expected one of torch's floating types, such as torch.float32, found {dtype!r}")

        def convert(array: Any) -> Any:
            if isinstance(array, Ragged):
                return ragged.map_leaves(convert, array)
            if isinstance(array, np.ndarray) and array.dtype.kind in "OUS":
                return array
            tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
            if dtype is not None and tensor.is_floating_point():
                return tensor.to(dtype) if device is None else devices.to_device(tensor, device, dtype)
            return tensor if device is None else devices.to_device(tensor, device)

        return self._map(convert)


def with_mapped(result: R, names: Iterable[str], function: Callable[[Any], Any]) -> R:
    """Return a dataclass like `result`, with `function(array)` in place of each array of the fields `names`."""
    fields = {name: tree.apply(function, getattr(result, name)) for name in names}
    return dataclasses.replace(result, **fields)  # type: ignore[type-var]


def first_shape(field: Any) -> tuple[int, ...]:
    """Return the shape of a field, or of its first array if it has several."""
    return field.shape if type(field) is np.ndarray else tuple(tree.leaves(field)[0].shape)
