"""Exported models, kept in the user's cache folder so that each is made once.

A file is the SHA-256 of its own name and the model, followed by the model. Any other counts as missing.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import threading
from pathlib import Path

import platformdirs
import torch

from mprunner import notices
from mprunner.acceleration import sessions
from mprunner.acceleration.graph import Graph
from mprunner.workers import heartbeat

_FORMAT = 1
_DIGEST_BYTES = 32

_exporting = threading.Lock()  # the exporter patches torch while it runs


def _after_fork() -> None:
    global _exporting
    _exporting = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


def model_of(graph: Graph) -> bytes:
    """Return a graph's ONNX model. Of several processes that lack it, one exports it and the others wait."""
    folder = platformdirs.user_cache_path("mprunner") / f"graphs-{_FORMAT}"
    file = folder / f"{hashlib.sha256((graph.key + _tools()).encode()).hexdigest()}.graph"
    if (model := _read(file)) is not None:
        return model
    with heartbeat.kept_beating(), _exporting, contextlib.ExitStack() as stack:
        import filelock

        with contextlib.suppress(OSError, NotImplementedError):  # a folder without locks only costs time
            folder.mkdir(0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(file.with_suffix(".lock")))
        if (model := _read(file)) is not None:
            return model
        from mprunner.acceleration.export import export

        model = export(graph)
        try:
            file.write_bytes(_digest(file, model) + model)
        except OSError as error:
            notices.warn_once(
                f"accelerate: each process and each run exports the policy anew, since {folder} cannot be written "
                f"({error.strerror}). Set XDG_CACHE_HOME to a folder that can."
            )
        return model


def _read(file: Path) -> bytes | None:
    try:
        content = file.read_bytes()
    except OSError:
        return None
    model = content[_DIGEST_BYTES:]
    return model if content[:_DIGEST_BYTES] == _digest(file, model) else None


def _digest(file: Path, model: bytes) -> bytes:
    return hashlib.sha256(file.name.encode() + model).digest()


@functools.cache
def _tools() -> str:
    """Describe the libraries and the code that turn a graph into a model, as a part of the key."""
    versions = [torch.__version__, sessions.VERSION, *map(importlib.metadata.version, ("onnx", "onnxscript"))]
    own = [Path(__file__).with_name(name).read_bytes() for name in ("export.py", "substitutes.py", "tape.py")]
    return repr(versions) + hashlib.sha256(b"".join(own)).hexdigest()
