"""Keeps JAX from hanging in a forked worker."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

JAX_WOULD_HANG = (
    "this worker was forked after JAX had run, and JAX would hang without its threads. "
    'Pass start_method="spawn" to the runner'
)


def has_jax_run() -> bool:
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def guard_jax() -> None:
    """Call this after a fork. JAX's compiler waits in short naps, so `standstill` would never find it."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(JAX_WOULD_HANG)

    if has_jax_run() and (compiler := sys.modules.get("jax._src.compiler")) is not None:
        vars(compiler)["compile_or_get_cached"] = refuse
