"""A worker's end of the log channel. It sends logs and warnings to the parent, whose handlers and filters decide."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import os
import pickle
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from mprunner import notices
from mprunner.workers import warning_filters
from mprunner.workers.failure import Failure
from mprunner.workers.log_channel import (
    ROOT,
    Logged,
    LogMessage,
    LogSettings,
    Notice,
    Printed,
    Warned,
    all_loggers,
    chain_of,
    destination_of,
)

T = TypeVar("T")
Write: TypeAlias = Callable[[bytes, int], bool]
"""Hands bytes to the parent and returns True, unless more than so many would then be waiting."""

LONGEST_TEXT = 1 << 16
MOST_LOGS, MOST_WARNINGS = 10_000, 200  # in one period
_PERIOD = 10.0
_SECONDS_BETWEEN_COMPLAINTS = 60.0
# Bytes that may wait for the parent. Each kind of message leaves room for the more important kinds.
_CHATTER_BYTES, _TROUBLE_BYTES, _OWN_BYTES = 7 << 20, 8 << 20, 9 << 20
_STANDARD_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


class _Quota:
    """Allows `most` messages in each period of `seconds`."""

    def __init__(self, most: int, seconds: float) -> None:
        self._most, self._seconds = most, seconds
        self._count, self._period_ends = 0, 0.0

    def allows(self) -> bool:
        if (now := time.monotonic()) >= self._period_ends:
            self._count, self._period_ends = 0, now + self._seconds
        self._count += 1
        return self._count <= self._most


class LogSender(logging.handlers.QueueHandler):
    """The last handler of every record in a worker, and the worker's hook for warnings. It never waits."""

    def __init__(self, write: Write, is_forked: bool) -> None:
        super().__init__(None)  # type: ignore[arg-type]  # `enqueue` needs no queue
        self.worker_name = "a worker"
        self.settings = LogSettings({}, frozenset(), 0, frozenset())
        self._write = write
        self._writing = threading.RLock()
        self._chatter, self._trouble = _Quota(MOST_LOGS, _PERIOD), _Quota(MOST_LOGS, _PERIOD)
        self._warnings, self._complaints = _Quota(MOST_WARNINGS, _PERIOD), _Quota(1, _SECONDS_BETWEEN_COMPLAINTS)
        self._applied_levels: dict[str, int] = {}
        self._warned: set[tuple[Any, ...]] = set()
        # The parent has these handlers too, and its threads may have left their streams locked.
        self._inherited = _handlers_of(all_loggers().values()) if is_forked else []
        self._before = logging.getLogRecordFactory(), warnings.showwarning, list(warning_filters.in_force())

    def install(self) -> None:
        """Take over this process's logs, warnings and notices."""
        # On a logger above the root, this handler does not stop `basicConfig` from working, and `dictConfig` keeps it.
        logging.root.parent = logging.Logger(ROOT)
        logging.root.parent.addHandler(self)
        for name in all_loggers():
            self.attach_to(name)
        logging.setLogRecordFactory(self._make_record)
        warnings.showwarning, warning_filters.in_force()[:] = self._show_warning, []
        notices.send_to_parent = self._send_notice

    def uninstall(self) -> None:
        """Undo `install`, in a process that an env has forked."""
        logging.root.parent = None
        for logger in all_loggers().values():
            logger.removeHandler(self)
        factory, warnings.showwarning, warning_filters.in_force()[:] = self._before
        if logging.getLogRecordFactory() == self._make_record:
            logging.setLogRecordFactory(factory)
        notices.send_to_parent = None

    def _make_record(self, name: str | None, *args: Any, **kwargs: Any) -> logging.LogRecord:
        if name is not None and _sender is self:
            self.attach_to(name)
        return self._before[0](name, *args, **kwargs)

    def attach_to(self, name: str) -> None:
        """Prepare the loggers that a record of the logger `name` will pass, since users change them at any time."""
        for logger in chain_of(name).values():
            if logger.propagate:
                logger.removeHandler(self)
            else:
                logger.addHandler(self)
            for handler in _handlers_of([logger]):
                if not any(isinstance(one, _UnlessRepeated) for one in handler.filters):
                    handler.filters.insert(0, _UnlessRepeated(handler))

    def is_left_to_parent(self, handler: logging.Handler, record: logging.LogRecord) -> bool:
        """Tell whether the parent has `handler` too, or will write `record` to the same place as `handler` would."""
        chain = chain_of(record.name)
        if handler not in _handlers_of(chain.values()):
            return False  # the record has come by a way that the parent knows nothing of
        if handler in self._inherited:
            return True
        destination, last = destination_of(handler), list(chain)[-1]
        return any(
            place == destination and record.levelno >= level and _lies_between(name, record.name, last)
            for name, place, level in self.settings.destinations
        )

    def emit(self, record: logging.LogRecord) -> None:
        for handler in self._own_handlers(record):
            if record.levelno >= handler.level and _has_multiprocessing_queue(handler):
                return  # the user has their own way to the parent
        if (self._chatter if record.levelno < logging.WARNING else self._trouble).allows():
            super().emit(record)
        else:
            self._complain()

    def _own_handlers(self, record: logging.LogRecord) -> list[logging.Handler]:
        return [one for one in _handlers_of(chain_of(record.name).values()) if one not in self._inherited]

    def prepare(self, record: logging.LogRecord) -> Logged:
        """Return the record as a message. Its traceback stays apart from its text, for the parent's formatters."""
        fields = {name: value for name, value in vars(record).items() if name in _STANDARD_FIELDS}
        trace = record.exc_text or (record.exc_info and "".join(traceback.format_exception(*record.exc_info)).rstrip())
        text = f"{record.getMessage()[:LONGEST_TEXT]} (in {self._origin()})"
        fields |= {"msg": text, "message": None, "args": None}
        fields |= {"exc_info": None, "exc_text": trace[-LONGEST_TEXT:] if trace else None}
        extras = {name: _pickled(value) for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
        if isinstance(record.msg, dict) and not record.args:  # for a formatter such as structlog's
            extras["msg"] = _pickled(record.msg)
        chain = chain_of(record.name)
        was_filtered = record.name in chain and bool(chain[record.name].filters)
        return Logged(fields, extras, list(chain)[-1], bool(self._own_handlers(record)), was_filtered)

    def enqueue(self, message: Any) -> None:
        is_chatter = message.fields["levelno"] < logging.WARNING
        if not self.send(message, _CHATTER_BYTES if is_chatter else _TROUBLE_BYTES):
            self._complain()

    def _show_warning(
        self, message: Any, category: type[Warning], filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        key = str(message), category, filename, lineno
        if key in self._warned:
            return
        if len(self._warned) < MOST_LOGS:
            self._warned.add(key)
        is_allowed = self._warnings.allows()
        if not (is_allowed and self.send(_warned(message, category, filename, lineno, self._origin()), _TROUBLE_BYTES)):
            self._complain()

    def _send_notice(self, text: str, topic: str) -> None:
        self.send(Notice(text, topic), _OWN_BYTES)

    def _complain(self) -> None:
        """Log that messages are being dropped, at most once in a minute."""
        if self._complaints.allows():
            text = f"{self.worker_name} logs or warns more than can be passed on, so some of that is dropped"
            fields = {"name": "mprunner", "msg": text, "levelno": logging.WARNING, "levelname": "WARNING"}
            self.send(Logged(fields, {}, ROOT, False, False), _OWN_BYTES)

    def send(self, message: LogMessage, limit: int) -> bool:
        """Send `message` and return True, unless more than `limit` bytes would then be waiting for the parent."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._writing, contextlib.suppress(OSError):  # the machine is out of memory
            return self._write(data, limit)
        return False

    def _origin(self) -> str:
        """Return words such as "env 3" for the running code. The stack tells, so that no step has to."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            code = frame.f_code
            if code.co_argcount and (known := _names.get(id(frame.f_locals.get(code.co_varnames[0])))):
                return known[1]
        return _present_name or self.worker_name

    def follow(self, settings: LogSettings) -> None:
        """Take over the parent's changes of level and its filters, and from now on send each warning once more."""
        for name in settings.levels.keys() | self._applied_levels.keys():
            level = settings.levels.get(name, logging.NOTSET)
            must_wait = name in settings.subclassed and name not in logging.root.manager.loggerDict
            if level != self._applied_levels.get(name) and not must_wait:
                if (logger := logging.getLogger(name)).level != level:  # each change visits every logger
                    logger.setLevel(level)
                self._applied_levels[name] = level
        if settings.disabled_up_to != self.settings.disabled_up_to:
            logging.disable(settings.disabled_up_to)
        self.settings = settings
        self._warned.clear()
        warning_filters.follow(settings.filters)


class _UnlessRepeated:
    """A filter that keeps from one of a worker's handlers the records that the parent will write in its place."""

    def __init__(self, handler: logging.Handler) -> None:
        self._handler = handler

    def filter(self, record: logging.LogRecord) -> bool:
        return _sender is None or not _sender.is_left_to_parent(self._handler, record)


def _handlers_of(loggers: Iterable[logging.Logger]) -> list[logging.Handler]:
    return [handler for logger in loggers for handler in logger.handlers if not isinstance(handler, LogSender)]


def _has_multiprocessing_queue(handler: logging.Handler) -> bool:
    return type(getattr(handler, "queue", None)).__module__.startswith("multiprocessing.")


def _lies_between(name: str, first: str, last: str) -> bool:
    """Tell whether a record that propagates from the logger `first` to `last` passes the logger `name`."""
    return len(name) >= len(last) and (name == ROOT or f"{first}.".startswith(f"{name}."))


def _pickled(value: Any) -> bytes:
    with contextlib.suppress(Exception):
        if len(data := pickle.dumps(value)) <= LONGEST_TEXT:
            return data
    return pickle.dumps(repr(value)[:LONGEST_TEXT])


def _warned(message: Any, category: type[Warning], file: str, line: int, origin: str) -> Warned:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_filename == file)
    module = next((frame.f_globals.get("__name__") for frame in frames), None)
    built_in = next((base for base in category.__mro__ if base.__module__ == "builtins"), UserWarning)
    is_short = isinstance(message, Warning) and len(str(message)) <= LONGEST_TEXT
    pickled = Failure.of(message).pickled if is_short else None
    return Warned(str(message)[:LONGEST_TEXT], origin, pickled, built_in, file, line, module)


_sender: LogSender | None = None
_names: dict[int, tuple[object, str]] = {}  # by `id`
_present_name: str | None = None


def begin(write: Write, is_forked: bool) -> None:
    """Send this process's logs and warnings through `write` from now on."""
    global _sender
    _sender = LogSender(write, is_forked)
    _sender.install()


def _end_in_child() -> None:
    global _sender, _present_name
    if _sender is not None:
        _sender.uninstall()
    _sender = _present_name = None
    _names.clear()


os.register_at_fork(after_in_child=_end_in_child)


def active() -> LogSender | None:
    """Return this process's sender, or None if this process is no worker."""
    return _sender


def follow(settings: LogSettings, worker_name: str | None = None) -> None:
    """Take over the parent's settings, and the name by which the parent knows this worker."""
    if _sender is not None:
        _sender.worker_name = worker_name or _sender.worker_name
        _sender.follow(settings)


def send_output(stream: str, text: str) -> bool:
    """Have the parent write `text` to its "stdout" or "stderr". Return False if that cannot be done now."""
    return _sender is not None and _sender.send(Printed(stream, text), _CHATTER_BYTES)


def name(objects: Iterable[object], words: str) -> None:
    """Say that whatever the methods of `objects` log or warn of happens in `words`, such as "env 3"."""
    if _sender is not None:
        _names.update({id(one): (one, words) for one in objects if one is not None})


def call_as(words: str, function: Callable[[], T]) -> T:
    """Call `function`, and say that whatever it logs or warns of happens in `words`."""
    global _present_name
    before = _present_name
    try:
        _present_name = words if _sender is not None else None
        return function()
    finally:
        _present_name = before


def forget_names() -> None:
    """Let go of the objects that were given to `name`."""
    _names.clear()
