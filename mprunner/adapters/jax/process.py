"""Refuses to run JAX in a worker that was forked after JAX had started its threads."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from mprunner.workers.process_adapter import ProcessAdapter

JAX_WOULD_HANG = (
    "this worker was forked after JAX had run, and JAX would hang without its threads. "
    'Pass start_method="spawn" to the runner'
)


def has_jax_run() -> bool:
    """Tell whether JAX has started a backend, and with it its threads."""
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


class JaxProcess(ProcessAdapter):
    def after_fork(self) -> None:
        """Have JAX's compiler raise. It waits for its lost threads in short naps, which look like work from outside."""
        if has_jax_run() and (compiler := sys.modules.get("jax._src.compiler")) is not None:
            vars(compiler)["compile_or_get_cached"] = _refuse


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(JAX_WOULD_HANG)
