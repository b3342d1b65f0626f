"""Finds the adapters of the outside libraries that this process has imported.

An adapter is a class in `mprunner/adapters/LIBRARY.py`, or in any file of `mprunner/adapters/LIBRARY/`, where LIBRARY
is the name under which users import the library. Such a file is imported only once its library has been. So it may
import that library plainly, and a program that does not use the library never loads it. A user's own module
that happens to have a library's name does not count.
"""

from __future__ import annotations

import importlib
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, TypeVar

_PACKAGE = "mprunner.adapters"


class Adapter:
    """The base of each kind of adapter, such as `PolicyAdapter`. An adapter is made once, without arguments."""

    priority: ClassVar[int] = 0  # where several adapters fit an object, the one with the highest is asked first


A = TypeVar("A", bound=Adapter)

_waiting = {library.name for library in pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__)}
_loaded: dict[str, list[Adapter]] = {}  # by library
_by_kind: dict[type, tuple[Adapter, ...]] = {}


def adapters(kind: type[A]) -> tuple[A, ...]:
    """Return the adapters of this kind whose libraries have been imported, the highest priority first."""
    if not sys.modules.keys().isdisjoint(_waiting):
        for library in sorted(_waiting):
            if _is_imported(sys.modules.get(library)):
                load(library)
    known = _by_kind
    if kind not in known:
        found = [one for _, some in sorted(_loaded.items()) for one in some if isinstance(one, kind)]
        known[kind] = tuple(sorted(found, key=lambda adapter: -adapter.priority))
    return known[kind]  # type: ignore[return-value]


def load(library: str) -> None:
    """Import the adapters of `library`, and with them the library itself."""
    global _by_kind
    if _is_namesake(library):
        return
    modules = [importlib.import_module(f"{_PACKAGE}.{library}")]
    for file in pkgutil.iter_modules(getattr(modules[0], "__path__", ())):
        modules.append(importlib.import_module(f"{_PACKAGE}.{library}.{file.name}"))
    if all(map(_is_imported, modules)):  # not so if one of these very imports has led here
        _loaded.setdefault(library, [kind() for module in modules for kind in _adapters_in(module)])
        _by_kind = {}
        _waiting.discard(library)


def having_file(name: str) -> list[str]:
    """Return the libraries whose folder of adapters has the file `name`, imported or not."""
    folders = importlib.import_module(_PACKAGE).__path__
    return [path.parent.name for folder in folders for path in Path(folder).glob(f"*/{name}.py")]


def in_file(library: str, name: str) -> list[Any]:
    """Return the adapters of just one file. Unlike `load`, this is safe while the library's import is ending."""
    if _is_namesake(library):
        return []
    return [kind() for kind in _adapters_in(importlib.import_module(f"{_PACKAGE}.{library}.{name}"))]


def is_installed(file: str) -> bool:
    """Tell whether a file belongs to an installed package."""
    return not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def _is_namesake(library: str) -> bool:
    """Tell whether something else has been imported under a library's name: an alias, a stub or the user's own module.

    The library itself is installed or Python's own, or as a checkout of its source has a `__version__`.
    """
    module = sys.modules.get(library)
    if module is None:
        return False
    if not isinstance(module, ModuleType) or module.__name__ != library:
        return True
    file = getattr(module, "__file__", None)
    if not isinstance(file, str):
        return True
    return not (is_installed(file) or library in sys.stdlib_module_names or hasattr(module, "__version__"))


def _is_imported(module: ModuleType | None) -> bool:
    """Tell whether a module's code has run to its end."""
    return module is not None and not getattr(getattr(module, "__spec__", None), "_initializing", False)


def _adapters_in(module: ModuleType) -> list[type[Adapter]]:
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    return [kind for kind in classes if issubclass(kind, Adapter) and kind.__module__ == module.__name__]


def loaded_types(*names: tuple[str, str]) -> tuple[Any, ...]:
    """Return the classes with these modules and names, for an adapter that must not import a costly submodule.

    A class whose module has not been imported is left out, since it can have no instance.
    """
    found = (getattr(sys.modules.get(module), name, None) for module, name in names)
    return tuple(kind for kind in found if kind is not None)
