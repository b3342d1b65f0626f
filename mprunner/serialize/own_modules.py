"""The user's own modules, for a copy of a policy that must see their globals as they are now."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import pkgutil
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from mprunner import libraries

_by_value = contextvars.ContextVar("own modules by value", default=False)


@contextlib.contextmanager
def by_value() -> Iterator[None]:
    """Treat the user's own modules as the script is treated, so that their code brings its present globals along."""
    token = _by_value.set(True)
    try:
        yield
    finally:
        _by_value.reset(token)


def travel_by_value() -> bool:
    """Tell whether the caller is inside `by_value`."""
    return _by_value.get()


@functools.cache
def is_one(name: str) -> bool:
    """Tell whether a loaded module is the user's own: neither installed, nor Python's, nor ours."""
    known = vars(sys.modules[name])
    file = known.get("__file__") or next((f"{folder}/__init__.py" for folder in known.get("__path__", ())), "")
    is_pythons_or_ours = name.partition(".")[0] in ("mprunner", *sys.stdlib_module_names)
    return file.endswith(".py") and not is_pythons_or_ours and not libraries.is_installed(file)


class _MadeThere(NamedTuple):
    """Stands for a global that is loaded as `make(*args)`."""

    make: Callable[..., Any]
    args: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.make, self.args


class _LeftBehind:
    """Stands for a global that cannot be pickled, such as a log writer. Code that never uses it works."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return _LeftBehind, (self.__name,)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"the policy uses the global {self.__name}, which cannot be copied. Pass lag=0")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __bool__ = __getitem__ = __setitem__ = __iter__ = __len__ = __enter__ = __exit__ = _refuse


_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_picklable: dict[tuple[str, str], tuple[int, bool]] = {}  # by module and name, with the `id` of what was tried


def replace_the_unpicklable(module: str, namespace: dict[str, Any], can_be_pickled: Callable[[Any], bool]) -> None:
    """Put stand-ins into `namespace`, the globals of `module` that are about to travel, for what cannot."""
    for name in ("__spec__", "__loader__", "__path__"):
        namespace.pop(name, None)
    for name, value in namespace.items():
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            continue
        if _picklable.get((module, name), (None,))[0] != id(value):
            _picklable[module, name] = id(value), contextvars.Context().run(can_be_pickled, value)
        if _picklable[module, name][1]:
            continue
        if type(value) in _LOCKS:
            namespace[name] = _MadeThere(_LOCKS[type(value)], ())
        elif type(value).__module__.startswith("multiprocessing.") and module != "__main__":  # a fork shares it
            namespace[name] = _MadeThere(pkgutil.resolve_name, (f"{module}:{name}",))
        else:
            namespace[name] = _LeftBehind(f"{module}.{name}")
