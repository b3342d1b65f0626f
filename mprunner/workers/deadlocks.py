"""Tells whether JAX would hang in a forked worker."""

from __future__ import annotations

import sys

JAX_WOULD_HANG = (
    "this worker was forked after JAX had run, and JAX would hang without its threads. "
    'Pass start_method="spawn" to the runner'
)


def has_jax_run() -> bool:
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))
