"""The messages that a remote env and its server exchange.

    client                                           server
    ["hello", version, obs space, action space]      ["step"] + action
    ["reset", state, info] + obs                     ["reset", seed, options]
    ["step", state, reward, term, trunc, info] + obs ["close"]
    ["close", "closed"]                              ["end"], a close that wants no answer
    ["error", type, text, traceback]                 ["ping"], ["refused", reason]
    ["sync", n]                                      ["sync", n]

A client has at most one command to answer at a time. It echoes "sync", by which a server that was
interrupted learns whether an answer is still on its way. It skips a message that ends in `TORN`.
"""

from __future__ import annotations

import builtins
import contextlib
import traceback
from typing import Any, NamedTuple

from mprunner import errors
from mprunner.remote import wire

RUNNING, CLOSED = "running", "closed"
TORN = b"the rest of this message was never sent"
_MOST_TEXT = 1 << 16


class RemoteStep(NamedTuple):
    """A named tuple that holds a remote env's answer to a command.

    Attributes:
        obs: The observation, without a batch axis. It is None if the client left without an observation.
        reward: The step's reward, and 0 after a reset.
        terminated: Whether the episode reached a terminal state.
        truncated: Whether the episode was cut short.
        info: The info of the step or the reset.
        first: Whether this is the answer to a reset.
        state: "running", or "closed" in a client's last answer.
    """

    obs: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[Any, Any]
    first: bool
    state: str


def left() -> RemoteStep:
    """Return the answer that stands for a client which has left."""
    return RemoteStep(None, 0.0, False, False, {}, False, CLOSED)


def reset_command(seed: int | None, options: Any) -> list[bytes]:
    """Return the message that tells a client to start an episode."""
    arrays: list[bytes] = []
    fields = wire.plain(seed, arrays, ("seed",)), wire.plain(options, arrays, ("options",))
    return wire.pack(["reset", *fields], *arrays)


def report(error: BaseException) -> list[bytes]:
    """Return the message that tells the server of an env's exception."""
    lines = "".join(traceback.format_exception(error))
    return wire.pack(["error", type(error).__name__, str(error)[:_MOST_TEXT], lines[-_MOST_TEXT:]])


def rebuild(client: int, name: str, text: str, lines: str) -> Exception:
    """Make a client's exception again, with its own type if that is Python's or mprunner's.

    Nothing is imported on a peer's word.
    """
    error: Exception = errors.WorkerError(f"{name}: {text}")
    kind = vars(errors).get(name) or vars(builtins).get(name)
    if isinstance(kind, type) and issubclass(kind, Exception) and not name.startswith("Stop"):
        with contextlib.suppress(TypeError):  # it takes other arguments
            error = kind(text)
    error.__cause__ = errors.WorkerError(f"the client's traceback:\n{lines}")
    error.add_note(f"in remote env {client}")
    return error
