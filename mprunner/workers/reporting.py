"""A worker's side of logs and warnings: it sends them to the parent, whose handlers and filters decide."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from mprunner.workers import log_settings
from mprunner.workers.failure import Failure
from mprunner.workers.log_settings import LogSettings
from mprunner.workers.reports import Logged, Printed, Warned

T = TypeVar("T")
Write: TypeAlias = Callable[[bytes, int], bool]
"""Hands a report to the parent, unless that would leave less room than so many bytes."""

LONGEST_TEXT = 1 << 16
MOST_LOGS, MOST_WARNINGS = 10_000, 200  # at once. A tenth as many more are allowed for each second
_KEPT_FOR_TROUBLE = 1 << 20  # bytes that chatter must leave
_KEPT_FOR_NOTICE = 1 << 12
_SECONDS_BETWEEN_NOTICES = 60
_STANDARD_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}

default_name = "a worker"
_names: dict[int, tuple[object, str]] = {}  # by `id`
_present_name: str | None = None
_reporter: _Reporter | None = None


class _Allowance:
    def __init__(self, most: int, spare: int) -> None:
        self.spare = spare
        self._most = most
        self._left = float(most)
        self._counted_at = time.monotonic()

    def take(self) -> bool:
        before, self._counted_at = self._counted_at, time.monotonic()
        self._left = min(self._most, self._left + (self._counted_at - before) * self._most / 10)
        is_allowed = self._left >= 1
        self._left -= is_allowed
        return is_allowed


class _Reporter(logging.Handler):
    def __init__(self, write: Write, inherited: Iterable[logging.Handler]) -> None:
        """The parent has the `inherited` handlers too, and its threads may have left them locked."""
        super().__init__()
        self.settings = LogSettings({}, 0, frozenset())
        self.warned: set[tuple[Any, ...]] = set()
        self._write = write
        self._inherited = {id(one): one for one in inherited}
        self._writing = threading.RLock()
        self._chatter = _Allowance(MOST_LOGS, _KEPT_FOR_TROUBLE)
        self._trouble = _Allowance(MOST_LOGS, _KEPT_FOR_NOTICE)
        self._warnings = _Allowance(MOST_WARNINGS, _KEPT_FOR_NOTICE)
        self._next_notice = 0.0

    def send(self, report: Logged | Warned | Printed, spare: int) -> bool:
        data = pickle.dumps(report, pickle.HIGHEST_PROTOCOL)
        with self._writing, contextlib.suppress(OSError):
            return self._write(data, spare)
        return False

    def _send_if_allowed(self, allowance: _Allowance, make: Callable[[], Logged | Warned]) -> None:
        if not (allowance.take() and self.send(make(), allowance.spare)) and time.monotonic() >= self._next_notice:
            self._next_notice = time.monotonic() + _SECONDS_BETWEEN_NOTICES
            text = f"{default_name} logs or warns more than can be passed on, so some of that is dropped"
            fields = {"name": "mprunner", "msg": text, "levelno": logging.WARNING, "levelname": "WARNING"}
            self.send(Logged(fields, {}, log_settings.ROOT, False, False), 0)

    def call_handlers(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        """Those that were made here get it too, unless one of the parent's writes to the same place."""
        if logger is not logging.root and logging.root.manager.loggerDict.get(logger.name) is not logger:
            _own_call_handlers(logger, record)  # the parent cannot know of this one
            return
        chain = log_settings.chain_of(log_settings.ROOT if logger is logging.root else logger.name)
        last = list(chain)[-1]
        willing = [(name, outlet) for name, outlet, level in self.settings.outlets if record.levelno >= level]
        served = {outlet for name, outlet in willing if _lies_between(name, logger.name, last)}
        own = [one for link in chain.values() for one in link.handlers if id(one) not in self._inherited]
        taking = [one for one in own if record.levelno >= one.level and log_settings.outlet_of(one) not in served]
        for handler in taking:
            handler.handle(record)
        if any(type(getattr(one, "queue", None)).__module__.startswith("multiprocessing.") for one in taking):
            return  # the user has their own way to the parent
        allowance = self._chatter if record.levelno < logging.WARNING else self._trouble
        try:
            self._send_if_allowed(allowance, lambda: _logged(record, last, bool(own), bool(logger.filters)))
        except Exception:  # such as arguments that do not fit the format
            self.handleError(record)

    def show_warning(self, message: Any, category: type[Warning], file: str, line: int, *_: Any, **__: Any) -> None:
        if (key := (str(message), category, file, line)) not in self.warned:
            if len(self.warned) < MOST_LOGS:
                self.warned.add(key)
            self._send_if_allowed(self._warnings, lambda: _warned(message, category, file, line))


def _lies_between(name: str, first: str, last: str) -> bool:
    return len(name) >= len(last) and (not name or f"{first}.".startswith(f"{name}."))


def _logged(record: logging.LogRecord, last_logger: str, was_handled: bool, was_filtered: bool) -> Logged:
    fields = {name: value for name, value in vars(record).items() if name in _STANDARD_FIELDS}
    trace = record.exc_text or (record.exc_info and "".join(traceback.format_exception(*record.exc_info)).rstrip())
    fields |= {"msg": f"{record.getMessage()[:LONGEST_TEXT]} (in {_origin()})", "message": None, "args": None}
    fields |= {"exc_info": None, "exc_text": trace[-LONGEST_TEXT:] if trace else None}
    extras = {name: _pickled(value) for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
    if isinstance(record.msg, dict) and not record.args:  # for a formatter such as structlog's
        extras["msg"] = _pickled(record.msg)
    return Logged(fields, extras, last_logger, was_handled, was_filtered)


def _pickled(value: Any) -> bytes:
    with contextlib.suppress(Exception):
        if len(data := pickle.dumps(value)) <= LONGEST_TEXT:
            return data
    return pickle.dumps(repr(value)[:LONGEST_TEXT])


def _warned(message: Any, category: type[Warning], file: str, line: int) -> Warned:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_filename == file)
    module = next((frame.f_globals.get("__name__") for frame in frames), None)
    built_in = next((base for base in category.__mro__ if base.__module__ == "builtins"), UserWarning)
    is_short = isinstance(message, Warning) and len(str(message)) <= LONGEST_TEXT
    pickled = Failure.of(message).pickled if is_short else None
    return Warned(str(message)[:LONGEST_TEXT], _origin(), pickled, built_in, file, line, module)


def _origin() -> str:
    """The stack is asked, so that no step has to say which env it is in."""
    for frame, _ in traceback.walk_stack(sys._getframe()) if _names else ():
        if frame.f_code.co_argcount and (known := _names.get(id(frame.f_locals.get(frame.f_code.co_varnames[0])))):
            return known[1]
    return _present_name or default_name


def name(parts: Iterable[object], words: str) -> None:
    """What the methods of these report is said to be in `words`, such as "env 3"."""
    if _reporter is not None:
        _names.update({id(part): (part, words) for part in parts if part is not None})


def call_as(words: str, function: Callable[[], T]) -> T:
    """The same for all that `function` reports, such as one that makes an env."""
    global _present_name
    before = _present_name
    try:
        _present_name = words if _reporter is not None else None
        return function()
    finally:
        _present_name = before


def forget_names() -> None:
    _names.clear()


def is_on() -> bool:
    return _reporter is not None


def send_output(stream: str, text: str) -> bool:
    """False if it cannot be passed on now."""
    return _reporter is not None and _reporter.send(Printed(stream, text), _KEPT_FOR_TROUBLE)


_own_call_handlers, _own_get_logger = logging.Logger.callHandlers, logging.Manager.getLogger
_undo: list[tuple[Any, str, Any]] = []


def begin(write: Write, is_forked: bool) -> None:
    """From now on this process is a worker."""
    global _reporter
    handlers = [one for logger in log_settings.loggers().values() for one in logger.handlers]
    reporter = _reporter = _Reporter(write, handlers if is_forked else ())

    def get_logger(manager: logging.Manager, name: str) -> logging.Logger:
        if not isinstance(manager.loggerDict.get(name), logging.Logger):
            for known, level in reporter.settings.levels.items():
                is_missing = not isinstance(manager.loggerDict.get(known), logging.Logger)
                if is_missing and f"{name}.".startswith(f"{known}."):
                    _own_get_logger(manager, known).setLevel(level)
        return _own_get_logger(manager, name)

    replacements = [
        (logging.Logger, "callHandlers", lambda logger, record: reporter.call_handlers(logger, record)),
        (logging.Manager, "getLogger", get_logger),
        (warnings, "showwarning", reporter.show_warning),
        (warnings, "filters", []),
    ]
    for owner, attribute, value in replacements:
        _undo.append((owner, attribute, getattr(owner, attribute)))
        setattr(owner, attribute, value)


def _end() -> None:
    """In a process that an env forks."""
    global _reporter
    _reporter = None
    _names.clear()
    while _undo:
        setattr(*_undo.pop())


os.register_at_fork(after_in_child=_end)


def apply_settings(settings: LogSettings) -> None:
    """Follow the parent's changes of level, and report each warning once more."""
    if _reporter is None:
        return
    before, _reporter.settings = _reporter.settings, settings
    for name in (log_settings.ROOT, *logging.root.manager.loggerDict):  # also those that only have children so far
        if settings.levels.get(name) != before.levels.get(name):
            logging.getLogger(name).setLevel(settings.levels.get(name, logging.NOTSET))
    if settings.disabled_up_to != before.disabled_up_to:
        logging.disable(settings.disabled_up_to)
    _reporter.warned.clear()
    with warnings.catch_warnings():  # after which Python has forgotten what it has shown
        pass
