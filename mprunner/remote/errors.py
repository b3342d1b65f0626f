"""The errors of both transports."""

from __future__ import annotations

from mprunner.errors import MPRunnerError


class RefusedError(MPRunnerError, ValueError):
    """A message was malformed, too large, unauthenticated or did not fit the spaces. Gives the reason."""


class SendError(MPRunnerError):
    """A `StepSender`'s thread failed, with the error that is chained to this one.

    `unsent` counts the collected steps that the server has not confirmed.
    """

    def __init__(self, message: str, unsent: int = 0) -> None:
        super().__init__(message)
        self.unsent = unsent
