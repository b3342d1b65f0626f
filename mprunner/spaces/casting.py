"""The one rule for what fits an array: the same shape, and no change beyond float rounding."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import numpy as np

from mprunner import handlers
from mprunner.errors import SpaceMismatch

_NUMBERS = (float, int, np.floating, np.integer, np.bool_)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> np.ndarray:
    """`value` as an array, without a copy if it can be had. Takes tensors on any device.

    numpy has no bfloat16, so that of torch or JAX becomes float32, which holds it exactly.
    """
    if type(value) is np.ndarray or not is_tensor(value):
        array = np.asarray(value)
        return array.astype(np.float32) if array.dtype.kind == "V" and array.dtype.name == "bfloat16" else array
    try:
        return value.numpy()  # type: ignore[no-any-return]
    except (RuntimeError, TypeError) as error:  # it has gradients, lies on a device, or is bfloat16
        handlers.pass_on(error)
        value = value.detach().cpu()
    return (value.float() if "bfloat16" in str(value.dtype) else value).numpy()  # type: ignore[no-any-return]


def fit(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], name: str) -> np.ndarray:
    """`value` as an array of this shape and dtype, which may be `value` itself."""
    try:
        array = value if type(value) is np.ndarray else as_array(value)
    except (ValueError, TypeError):
        raise mismatch(name, f"{dtype} of shape {shape}", value) from None
    if array.shape != shape:
        if array.size or 0 not in shape or array.shape != (0,):  # [] stands for any empty batch
            found = f"shape {array.shape}" if array.dtype.kind != "O" else describe(value)
            raise SpaceMismatch(f"{name}: expected shape {shape}, found {found}")
        return np.empty(shape, dtype)
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf":
        raise mismatch(name, f"{dtype} of shape {shape}", value)
    if dtype.kind == "f" and array.dtype.itemsize <= dtype.itemsize and dtype.itemsize > 2:
        return array.astype(dtype)
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        changed = np.isinf(cast) if dtype.kind == "f" else cast != array
    if changed.any():
        if dtype.kind == "f":
            changed &= np.isfinite(array)
        if changed.any():
            culprit = array[changed].flat[0]
            raise SpaceMismatch(f"{name}: expected values that {dtype} can hold, found {culprit} ({array.dtype})")
    return cast


def as_reward(value: Any) -> float:
    """A reward as envs really give it: any number, or an array or tensor with one element."""
    if isinstance(value, _NUMBERS):
        return float(value)
    array = as_array(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise mismatch("reward", "one number", value)
    return float(array.item())


def as_flag(value: Any, name: str) -> bool:
    """`terminated` or `truncated` as envs really give it: a bool, a number, or an array or tensor with one element."""
    if isinstance(value, _NUMBERS) or value is None:
        return bool(value)
    if isinstance(value, list | tuple) and len(value) == 1:
        return as_flag(value[0], name)
    if not isinstance(value, list | tuple) and (array := as_array(value)).size == 1 and array.dtype.kind in "biuf":
        return bool(array.item())
    raise mismatch(name, "one bool", value)


def mismatch(name: str, expected: str, found: Any) -> SpaceMismatch:
    return SpaceMismatch(f"{name}: expected {expected}, found {describe(found)}")


def blame(error: Exception, name: str) -> None:
    """Say on `error` that it arose in `name`, such as "env 3"."""
    if type(error) is SpaceMismatch:
        error.args = (f"{name}: {error}",)
    with contextlib.suppress(AttributeError):  # a frozen dataclass takes no notes
        error.add_note(f"in {name}")


def describe(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    if isinstance(value, dict):
        return f"a dict with keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return f"{value!r:.60}"
