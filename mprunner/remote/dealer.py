"""A client's connection to a `RemoteEnvServer`."""

from __future__ import annotations

import contextlib
import socket as plain_socket
import time

import zmq
from zmq.utils.monitor import recv_monitor_message

from mprunner.remote import sockets
from mprunner.remote.errors import RefusedError

_FAILED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_BRISK_MS = 20


class Dealer:
    """A DEALER socket that knows when its connection is made and lost."""

    def __init__(self, host: str, port: int, keys: dict[str, bytes] | None, heartbeat: float) -> None:
        self._endpoint, self._context = sockets.endpoint(host, port), zmq.Context()
        self._socket = socket = sockets.make(self._context, zmq.DEALER, host, heartbeat)
        socket.rcvtimeo = _BRISK_MS
        self._keys = keys
        self._monitor = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _FAILED)
        self._bell, self._rope = plain_socket.socketpair()
        self._poller = zmq.Poller()
        for source in (socket, self._monitor, self._bell.fileno()):
            self._poller.register(source, zmq.POLLIN)
        self.heard = False  # whether a server is there to hear what is sent

    def establish(self, timeout: float) -> bool:
        """False if woken first."""
        try:
            if self._keys is not None:
                self._socket.curve_serverkey = self._keys["server_public"]
                self._socket.curve_publickey = self._keys["client_public"]
                self._socket.curve_secretkey = self._keys["client_secret"]
            self._socket.connect(self._endpoint)
        except zmq.ZMQError as error:
            raise ValueError(
                f"cannot dial {self._endpoint} with this hostname and these credentials: {error}"
            ) from None
        deadline = time.monotonic() + timeout
        while not (ready := dict(self._poller.poll(sockets.milliseconds(deadline - time.monotonic())))):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"found no server at {self._endpoint} within {timeout:g} s")
        if self._bell.fileno() in ready:
            return False
        if recv_monitor_message(self._monitor)["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise RefusedError(
                f"the handshake with {self._endpoint} failed. Expected a RemoteEnvServer there, and on both ends "
                "either no credentials or those of the same `mprunner keygen`"
            )
        self.heard = True
        return True

    def send(self, frames: list[bytes]) -> None:
        sockets.send(self._socket, frames)

    def say_last(self, frames: list[bytes]) -> None:
        """Send a message for which `close` waits a little, and none after it."""
        if self.heard and not sockets.readable(self._monitor):
            self._socket.linger = sockets.LINGER_MS
            self.send(frames)
        self.heard = False

    def receive(self) -> list[bytes] | None:
        """The next message, or None if woken. A brisk server is awaited on the socket alone, which is cheaper."""
        while (message := sockets.receive(self._socket)) is None:
            ready = dict(self._poller.poll())
            if self._bell.fileno() in ready:
                return None
            if self._monitor in ready and not sockets.readable(self._socket):
                raise ConnectionError(f"lost the server at {self._endpoint}")
        return message

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # closed meanwhile
            self._rope.send(b"!")

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        for part in (self._socket, self._bell, self._rope):
            part.close()
        self._context.term()
