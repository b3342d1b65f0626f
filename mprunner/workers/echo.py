"""The parent's side of workers' logs, warnings and output: it repeats them as its own."""

from __future__ import annotations

import logging
import pickle
import sys
import warnings
from typing import Any

from mprunner import handlers
from mprunner.serialize import pickling
from mprunner.workers import log_settings, reporting, reports
from mprunner.workers.log_settings import LogSettings
from mprunner.workers.reports import Logged, Printed, Warned

_MOST_REMEMBERED = 10_000
_INSISTENT = ("always", "all", "error")

_registries: dict[str, dict[Any, Any]] = {}  # by file: what `warnings` has shown
_first_origins: dict[tuple[Any, ...], str] = {}  # of each warning
_remembered_under: Any = None  # the filters


class Echo:
    """For one pool."""

    def __init__(self) -> None:
        self.error: Exception | None = None  # a warning that the filters have made one, for the present call to raise
        self._told = log_settings.present()
        self._has_warned = False  # since workers were last told
        self._filters: Any = None  # as they were then, unless they want each warning again
        self._copy_of_filters: list[Any] = []

    def news(self) -> LogSettings | None:
        """What workers must be told before their next job. They then also report each warning once more."""
        settings = log_settings.latest()
        if settings is self._told and not self._has_warned:
            return None
        if settings is self._told and warnings.filters is self._filters and self._filters == self._copy_of_filters:
            return None
        self._told, self._has_warned = settings, False
        return settings

    def repeat(self, data: bytes) -> None:
        for report in reports.decode(data):
            if isinstance(report, Logged):
                _log(report)
            elif isinstance(report, Printed):
                _print(report)
            else:
                self._warn(report)

    def _warn(self, report: Warned) -> None:
        warning, module = _rebuilt(report), report.module or report.file.removesuffix(".py")
        action = _action_on(report, warning, module)
        is_wanted_again = any(one[0] in _INSISTENT and isinstance(warning, one[2]) for one in warnings.filters)
        if is_wanted_again or not self._has_warned:
            self._filters = None if is_wanted_again else warnings.filters
            self._copy_of_filters, self._has_warned = list(warnings.filters), True
        origin = report.origin if is_wanted_again else _first_origin(report)
        if warning.args == (report.text,):
            warning.args = (f"{report.text} (in {origin})",)
        vars(warning)["__notes__"] = [f"in {origin}"]
        try:
            if action == "error":
                raise warning
            registry = _registries.setdefault(report.file, {})
            if action != "ignore":
                warnings.warn_explicit(warning, type(warning), report.file, report.line, module, registry)
        except Warning as error:
            self.error = self.error or error.with_traceback(None)


def _action_on(report: Warned, warning: Warning, module: str) -> str | None:
    """What the filters say of its own words, before the env's name is added."""

    def fits(pattern: Any, text: str) -> bool:
        return pattern is None or bool(pattern == text if isinstance(pattern, str) else pattern.match(text))

    for action, text, category, where, line in warnings.filters:
        if (
            fits(text, report.text)
            and isinstance(warning, category)
            and fits(where, module)
            and line in (0, report.line)
        ):
            return str(action)
    return None


def _first_origin(report: Warned) -> str:
    """With the same words from every env, a warning is shown once."""
    global _remembered_under
    if _remembered_under is not warnings.filters or len(_first_origins) > _MOST_REMEMBERED:
        _remembered_under = warnings.filters
        _first_origins.clear()
        _registries.clear()
    return _first_origins.setdefault((report.text, report.file, report.line), report.origin)


def _rebuilt(report: Warned) -> Warning:
    with handlers.suppress(Exception):
        if report.pickled is not None and isinstance(warning := pickling.loads(report.pickled), Warning):
            return warning
    return report.built_in(report.text)


def _log(report: Logged) -> None:
    """Its level is not looked at again, since the worker may have set its own."""
    record = logging.makeLogRecord(report.fields)
    for name, data in report.extras.items():
        with handlers.suppress(Exception):
            setattr(record, name, pickle.loads(data))
    chain = log_settings.chain_of(record.name)
    if (own := chain.get(record.name)) is not None and (
        own.disabled or not (report.was_filtered or own.filter(record))
    ):
        return
    if reporting.is_on():  # this parent is a worker too
        next(iter(chain.values())).callHandlers(record)
        return
    found = [one for name, logger in chain.items() if len(name) >= len(report.last_logger) for one in logger.handlers]
    if not (found or report.was_handled) and logging.lastResort is not None:
        found = [logging.lastResort]
    for handler in found:
        if record.levelno >= handler.level:
            handler.handle(record)


def _print(report: Printed) -> None:
    if (stream := getattr(sys, report.stream)) is not None:
        with handlers.suppress(OSError, ValueError):  # it is closed, or cannot encode this
            stream.write(report.text)
            stream.flush()
