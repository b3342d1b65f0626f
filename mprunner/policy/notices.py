"""Warnings about a policy that arise where it acts, which may be far from the user's process."""

from __future__ import annotations

from typing import Any, NamedTuple

from mprunner import arguments


class Notices:
    """Gives one warning on each topic."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def tell(self, message: str, topic: str | None = None) -> None:
        """By default the message is its own topic."""
        if (topic or message) not in self._topics:
            self._topics.add(topic or message)
            arguments.warn(message)


class Noticed(NamedTuple):
    """A worker's reply, with the warnings that arose while it was made."""

    reply: Any
    messages: dict[str, str]  # by topic


class WorkerNotices(Notices):
    """Keeps them for the worker's next reply. The parent drops those that it has given before."""

    def __init__(self) -> None:
        self.pending: dict[str, str] = {}

    def tell(self, message: str, topic: str | None = None) -> None:
        self.pending[topic or message] = message

    def added_to(self, reply: Any) -> Any:
        messages, self.pending = self.pending, {}
        return Noticed(reply, messages)
