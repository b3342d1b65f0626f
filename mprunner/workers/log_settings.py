"""What workers must know of the parent's `logging`, so that they send what it wants and repeat nothing."""

from __future__ import annotations

import logging
import sys
from typing import Any, NamedTuple

ROOT = ""  # as a name
_CONSOLE = "console"

_probe: Any = logging.getLogger("mprunner.workers")  # `logging` empties its cache whenever any level changes


class LogSettings(NamedTuple):
    levels: dict[str, int]  # of the loggers that have their own
    disabled_up_to: int
    outlets: frozenset[tuple[str, str, int]]  # each handler's logger, where it writes, and its level


_latest = LogSettings({}, 0, frozenset())


def present() -> LogSettings:
    _probe._cache[-1] = False
    known = loggers()
    outlets = (
        (name, outlet_of(handler), handler.level) for name, logger in known.items() for handler in logger.handlers
    )
    found = LogSettings(
        {name: logger.level for name, logger in known.items() if logger.level or name == ROOT},
        logging.root.manager.disable,
        frozenset((name, outlet, level) for name, outlet, level in outlets if outlet is not None),
    )
    global _latest
    _latest = _latest if found == _latest else found
    return _latest


def latest() -> LogSettings:
    """Quickly the same object as before, unless a level has changed."""
    return _latest if -1 in _probe._cache else present()


def loggers() -> dict[str, logging.Logger]:
    known = logging.root.manager.loggerDict.copy().items()
    return {name: logger for name, logger in known if isinstance(logger, logging.Logger)} | {ROOT: logging.root}


def chain_of(name: str) -> dict[str, logging.Logger]:
    """The loggers that a record passes, by name. It makes none, since a library may want its own of another class."""
    chain, known = {}, logging.root.manager.loggerDict
    while name:
        if isinstance(logger := known.get(name), logging.Logger):
            chain[name] = logger
            if not logger.propagate:
                return chain
        name = name.rpartition(".")[0]
    return chain | {ROOT: logging.root}


def outlet_of(handler: logging.Handler) -> str | None:
    """The console or a file's path, and None for anything else."""
    handler = getattr(handler, "python_handler", handler)  # absl's
    if isinstance(handler, logging.FileHandler):
        return handler.baseFilename
    stream = getattr(handler, "stream", None)
    is_standard = any(stream is one for one in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__) if one)
    return _CONSOLE if is_standard or type(handler).__name__ == "RichHandler" else None
