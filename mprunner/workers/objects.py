"""The service that holds a worker's objects and calls their methods."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from mprunner.workers.pulse import Pulse


class Objects:
    """Objects by their index among all workers'. If one cannot be built, the others are stopped."""

    def __init__(self, functions: Mapping[int, Callable[[], Any]], pulse: Pulse) -> None:
        self.objects: dict[int, Any] = {}
        self._pulse = pulse
        try:
            for index, function in functions.items():
                self.objects[index] = self._call_for(index, function)
        except BaseException:
            with contextlib.suppress(Exception):
                self.stop()
            raise

    def exec(self, index: int, name: str, arguments: tuple[Any, Any]) -> Any:
        try:
            return getattr(self.objects[index], name)(*arguments[0], **arguments[1])
        except Exception as error:
            self._blame(error, index)
            raise

    def stop(self) -> None:
        """Stop every object that has a `stop`, also when some of them raise."""
        with contextlib.ExitStack() as stack:
            for index in reversed(self.objects):
                stack.callback(self._stop, index)

    def _stop(self, index: int) -> None:
        stop = getattr(self.objects[index], "stop", None)
        if callable(stop):
            self._call_for(index, stop)

    def _call_for(self, index: int, function: Callable[[], Any]) -> Any:
        try:
            result = function()
        except Exception as error:
            self._blame(error, index)
            raise
        self._pulse.beat()
        return result

    def _blame(self, error: Exception, index: int) -> None:
        with contextlib.suppress(AttributeError):  # a frozen dataclass takes no notes
            error.add_note(f"in object {index}")
