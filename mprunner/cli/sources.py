"""Finds what `module:name` and `file.py:name` stand for. That runs the module's code, as importing it would."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def module_at(where: str, option: str) -> ModuleType:
    """Import a module by its name or by the path of its file. `option` begins the message of an error."""
    if where.endswith(".py"):
        return _run_file(Path(where).expanduser(), option)
    try:
        return importlib.import_module(where)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{option}: {error}", name=error.name) from error


def attribute_of(module: ModuleType, where: str, name: str, option: str) -> Any:
    """Return the attribute of a module that a dotted `name` leads to."""
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ValueError(f"{option}: {where} has no attribute {name!r}") from None


def _run_file(path: Path, option: str) -> ModuleType:
    """Import a file, and only once if several options name it."""
    if not path.is_file():
        raise FileNotFoundError(f"{option}: there is no file {str(path)!r}")
    path = path.resolve()
    if str(path.parent) not in sys.path:  # for its neighbours, as when it runs as a script
        sys.path.insert(0, str(path.parent))
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if found is not None and found.origin and Path(found.origin).resolve() == path:
        return importlib.import_module(path.stem)
    # Its name is taken or no identifier, so it gets another and travels to the workers by value.
    name = f"_file_{str(path).encode(errors='replace').hex()}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
