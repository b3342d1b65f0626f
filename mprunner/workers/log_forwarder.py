"""The parent's end of the log channel. It repeats workers' logs, warnings and printed text as this process's own."""

from __future__ import annotations

import contextlib
import logging
import pickle
import sys
import warnings
from typing import Any

from mprunner import interrupts
from mprunner.notices import Topics
from mprunner.serialize import pickling
from mprunner.workers import log_channel, log_sender, warning_filters
from mprunner.workers.log_channel import Logged, LogSettings, Notice, Printed, Warned

_MOST_REMEMBERED = 10_000
_INSISTENT = ("always", "all", "error")

# `logging` empties every logger's cache whenever any level changes. A key that is still here proves that none has.
_level_cache: dict[object, bool] = vars(logging.getLogger("mprunner.workers"))["_cache"]

_shown: set[tuple[Any, ...]] = set()  # the warnings that are not to be shown again
_shown_under: Any = None  # these filters


class LogForwarder:
    """Hands the messages of one pool's workers to this process's handlers, warning filters and streams."""

    def __init__(self, topics: Topics) -> None:
        self.error: Exception | None = None  # a warning that the filters have made one, for the present call to raise
        self._topics = topics
        self._key = object()
        self._sent: LogSettings | None = self._read_settings()  # None if workers need them again in any case
        self._warned_under: list[Any] | None = None  # the filters at the first warning since then

    def _read_settings(self) -> LogSettings:
        _level_cache[self._key] = False
        self._copy_of_filters = list(warning_filters.in_force())
        return LogSettings.of_this_process()

    def settings_to_send(self) -> LogSettings | None:
        """Return the settings if workers need them before their next job. They then send each warning once more."""
        filters, settings = warning_filters.in_force(), self._sent
        has_same_filters = filters == self._copy_of_filters
        if self._warned_under is not None and not (has_same_filters and filters is self._warned_under):
            self._sent = None
        if settings is None or self._key not in _level_cache:
            settings = self._read_settings()
        elif not has_same_filters:
            settings, self._copy_of_filters = (
                settings._replace(filters=warning_filters.of_this_process()),
                list(filters),
            )
        if settings is self._sent or settings == self._sent:
            return None
        self._sent, self._warned_under = settings, None
        return settings

    def resend_settings(self) -> None:
        """Have `settings_to_send` return the settings next time, changed or not."""
        self._sent = None

    def forward(self, data: bytes) -> None:
        """Repeat the messages in `data`. A warning that the filters make an error is kept in `error`."""
        for message in log_channel.decode(data):
            try:
                if isinstance(message, Logged):
                    _log(message)
                elif isinstance(message, Warned):
                    self._warn(message)
                elif isinstance(message, Notice):
                    self._topics.warn_once(message.text, message.topic)
                else:
                    _print(message)
            except Warning as error:
                self.error = self.error or error.with_traceback(None)

    def _warn(self, message: Warned) -> None:
        """Do what the filters say of a warning's own words. `warn_explicit` would match those with the env's name."""
        warning = _load_warning(message)
        action = _action_on(message, warning)
        if action in _INSISTENT:
            self.resend_settings()
        elif self._warned_under is None:
            self._warned_under = warning_filters.in_force()
        if warning.args == (message.text,):
            warning.args = (f"{message.text} (in {message.origin})",)
        vars(warning)["__notes__"] = [f"in {message.origin}"]
        if action == "error":
            raise warning
        if action in _INSISTENT or (action != "ignore" and _is_new(message, type(warning), action)):
            warnings.showwarning(warning, type(warning), message.file, message.line)

    def close(self) -> None:
        """Stop watching the loggers' levels."""
        _level_cache.pop(self._key, None)


def _action_on(message: Warned, warning: Warning) -> str:
    """Return the action of the first filter that matches a warning."""
    module = message.module or message.file.removesuffix(".py")

    def fits(pattern: Any, text: str) -> bool:
        return pattern is None or bool(pattern == text if isinstance(pattern, str) else pattern.match(text))

    for action, text, category, where, line in warning_filters.in_force():
        is_from_there = fits(where, module) and line in (0, message.line)
        if is_from_there and fits(text, message.text) and isinstance(warning, category):
            return str(action)
    return "default"


def _is_new(message: Warned, category: type[Warning], action: str) -> bool:
    """Tell whether no env has given this warning before, from the place that counts for `action`, and remember it."""
    global _shown_under
    if _shown_under is not warning_filters.in_force() or len(_shown) > _MOST_REMEMBERED:
        _shown_under = warning_filters.in_force()
        _shown.clear()
    place = {"once": None, "module": message.file}.get(action, (message.file, message.line))
    key = message.text, category, place
    is_new = key not in _shown
    _shown.add(key)
    return is_new


def _load_warning(message: Warned) -> Warning:
    with interrupts.held(but_ctrl_c=True), contextlib.suppress(Exception):
        if message.pickled is not None and isinstance(warning := pickling.loads(message.pickled), Warning):
            return warning
    return message.built_in(message.text)


def _log(message: Logged) -> None:
    """Give a record to the handlers. Its logger's level does not count here, since the worker may have set its own."""
    record = logging.makeLogRecord(message.fields)
    for name, data in message.extras.items():
        with interrupts.held(but_ctrl_c=True), contextlib.suppress(Exception):
            setattr(record, name, pickle.loads(data))
    chain = log_channel.chain_of(record.name)
    own = chain.get(record.name)
    if own is not None and (own.disabled or not (message.was_filtered or own.filter(record))):
        return
    if (sender := log_sender.active()) is not None:  # this parent is a worker too
        sender.attach_to(record.name)
        next(iter(chain.values())).callHandlers(record)
        return
    reached = [logger for name, logger in chain.items() if len(name) >= len(message.last_logger)]
    handlers = [handler for logger in reached for handler in logger.handlers]
    if not (handlers or message.was_handled) and logging.lastResort is not None:
        handlers = [logging.lastResort]
    for handler in handlers:
        if record.levelno >= handler.level:
            handler.handle(record)


def _print(message: Printed) -> None:
    if (stream := getattr(sys, message.stream)) is not None:
        with contextlib.suppress(BrokenPipeError, ValueError):  # it is closed, or cannot encode the text
            stream.write(message.text)
            stream.flush()
