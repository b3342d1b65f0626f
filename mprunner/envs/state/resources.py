"""Recognises the objects that show or log what an env does. They hold none of its state, and cannot be copied."""

from __future__ import annotations

import io
import os
import sys
import tempfile
from multiprocessing.managers import BaseProxy
from typing import Any, TypeAlias

from mprunner.envs.adapter import StateTypes

OpenFile: TypeAlias = tuple[str, str | None]
"""The path of a file that is being written, and its encoding if it is text."""


class RenderResources:
    """Tells which objects a loaded env keeps as its own: windows, fonts, figures, and files that it only writes."""

    def __init__(self, types: StateTypes) -> None:
        self._kinds = (*types.render_resources, BaseProxy, tempfile.TemporaryDirectory)
        self.figures = types.figures  # which can be copied too, but each copy would open a window

    def __contains__(self, obj: Any) -> bool:
        if isinstance(obj, io.IOBase):
            in_memory = isinstance(obj, io.BytesIO | io.StringIO)
            return not in_memory and obj not in (sys.stdout, sys.stderr) and (obj.closed or not obj.readable())
        return isinstance(obj, self._kinds + self.figures)


def open_file(obj: Any) -> OpenFile | None:
    """Return how to open `obj` again, or None unless it is an open file with a path."""
    name = getattr(obj, "name", None) if isinstance(obj, io.IOBase) and not obj.closed else None
    return (os.path.abspath(name), getattr(obj, "encoding", None)) if isinstance(name, str) else None


def open_again(file: OpenFile) -> Any:
    """Open a file for appending, for a loaded env that believes that it has opened its log."""
    path, encoding = file
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return open(path, "a" if encoding else "ab", encoding=encoding)
