"""A client's connection to a `RemoteEnvServer`."""

from __future__ import annotations

import contextlib
import socket as plain_socket
import time

import zmq
from zmq.utils.monitor import recv_monitor_message

from mprunner import interrupts
from mprunner.remote.errors import RefusedError
from mprunner.remote.zmq import sockets

_REFUSALS = (zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, zmq.EVENT_HANDSHAKE_FAILED_AUTH)
_FAILED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | _REFUSALS[0] | _REFUSALS[1]
_GREETING_SECONDS = 1.0
_BRISK_MS = 20


class Dealer:
    """A DEALER socket that knows when its connection is made and lost."""

    def __init__(self, host: str, port: int, keys: dict[str, bytes] | None, heartbeat: float) -> None:
        self._endpoint, self._context = sockets.endpoint(host, port), zmq.Context()
        self._socket = socket = sockets.make(self._context, zmq.DEALER, host, heartbeat)
        socket.rcvtimeo = _BRISK_MS
        self._address, self._keys = (host, port), keys
        self._monitor = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _FAILED)
        self._wake, self._waker = plain_socket.socketpair()
        self._poller = zmq.Poller()
        for source in (socket, self._monitor, self._wake.fileno()):
            self._poller.register(source, zmq.POLLIN)
        self.is_connected = False  # whether a server is there to hear what is sent

    def establish(self, timeout: float) -> bool:
        """Connect, and wait for the handshake. Returns False if `wake` is called first."""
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
        deadline, was_answered = time.monotonic() + timeout, False
        while self._wake.fileno() not in dict(self._poller.poll(sockets.milliseconds(deadline - time.monotonic()))):
            events = self._events_so_far()
            if events and zmq.EVENT_HANDSHAKE_SUCCEEDED not in events and not was_answered:
                was_answered = self._is_answered(deadline)
                events += self._events_so_far()  # whose hang-ups may be from before the server was there
            elif events and zmq.EVENT_HANDSHAKE_SUCCEEDED not in events:
                events.append(_REFUSALS[0])
            if events[-1:] == [zmq.EVENT_HANDSHAKE_SUCCEEDED]:
                self.is_connected = True
                return True
            if any(event in _REFUSALS for event in events):
                raise RefusedError(
                    f"the handshake with {self._endpoint} failed. Expected a RemoteEnvServer there, and on both ends "
                    "either no credentials or those of the same `mprunner keygen`"
                )
            if time.monotonic() >= deadline:
                raise TimeoutError(f"found no server at {self._endpoint} within {timeout:g} s")
        return False

    def _is_answered(self, deadline: float) -> bool:
        """Tell whether a server speaks at this address.

        A server hangs up on wrong credentials, and so does a tunnel that leads nowhere yet. Only the server sends a
        greeting first.
        """
        patience = max(0.01, min(_GREETING_SECONDS, deadline - time.monotonic()))
        with (
            interrupts.held(but_ctrl_c=True),
            contextlib.suppress(OSError),
            plain_socket.create_connection(self._address, patience) as probe,
        ):
            return bool(probe.recv(1))
        return False

    def _events_so_far(self) -> list[int]:
        events = []
        while sockets.readable(self._monitor):
            events.append(int(recv_monitor_message(self._monitor)["event"]))
        return events

    def send(self, frames: list[bytes]) -> None:
        sockets.send(self._socket, frames)

    def say_last(self, frames: list[bytes]) -> None:
        """Send a message for which `close` waits a little, and none after it."""
        if self.is_connected and not sockets.readable(self._monitor):
            self._socket.linger = sockets.LINGER_MS
            self.send(frames)
        self.is_connected = False

    def receive(self) -> list[bytes] | None:
        """Wait for the next message, or return None once woken.

        A quick server is awaited on the socket alone, which is cheaper than polling.
        """
        while (message := sockets.receive(self._socket)) is None:
            ready = dict(self._poller.poll())
            if self._wake.fileno() in ready:
                return None
            if self._monitor in ready and not sockets.readable(self._socket):
                raise ConnectionError(f"lost the server at {self._endpoint}")
        return message

    def wake(self) -> None:
        """End the wait in `establish` or `receive`, from any thread."""
        with interrupts.held(but_ctrl_c=True), contextlib.suppress(OSError):  # closed meanwhile
            self._waker.send(b"!")

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        for part in (self._socket, self._wake, self._waker):
            part.close()
        self._context.term()
