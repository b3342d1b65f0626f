"""A sender's connection: a numbered stream to our own server, or kiox's calls to a server that has only those."""

from __future__ import annotations

import os
import queue
import threading
import time
from typing import Any

import grpc

from mprunner.remote import addresses, credentials, wire
from mprunner.remote.carrier import Carrier
from mprunner.remote.errors import RefusedError
from mprunner.remote.grpc import kiox_format, protocol, protos
from mprunner.remote.grpc.steps import StepData

_Code = grpc.StatusCode
_DROPPED = (_Code.UNAVAILABLE, _Code.CANCELLED, _Code.UNKNOWN, _Code.INTERNAL)
_WRONG_TLS = ("CERTIFICATE_VERIFY_FAILED", "WRONG_VERSION_NUMBER")


class Connection:
    """Delivers steps in order, each exactly once. Gives up on a server that confirms none for `patience` seconds."""

    def __init__(self, host: str, port: int, rollout_id: int, keys: dict[str, bytes] | None, patience: float) -> None:
        self._address = addresses.joined(host, port)
        self._rollout_id = rollout_id
        self._patience = patience
        self._channel = _channel(host, self._address, keys)
        self._metadata = None if keys is None else [(protos.TOKEN_KEY, protos.bearer(keys["token"]))]
        self._session, self._confirmed = os.urandom(16), 0
        self._stream: _Stream | None = None
        self._format: protocol.BatchFormat | None = None
        self._kiox: Any = None

    @property
    def most_steps(self) -> int:
        return 1 if self._format is None else self._format.most_steps

    def deliver(self, steps: list[StepData]) -> int:
        """Send at least the first of `steps`, and return how many the server has stored."""
        deadline, pause = time.monotonic() + self._patience, 0.01
        while True:
            try:
                return self._deliver(steps, deadline) if self._kiox is None else self._deliver_to_kiox(steps[0])
            except grpc.RpcError as error:
                self._hang_up()
                code, details = error.code(), error.details() or ""
            if self._kiox is None and self._format is None and code is _Code.UNIMPLEMENTED:
                self._kiox = self._channel.unary_unary(protos.SEND, None, protos.StepReply.FromString)
            elif code not in (*_DROPPED, _Code.DEADLINE_EXCEEDED) or any(sign in details for sign in _WRONG_TLS):
                raise RefusedError(f"{self._address} refused the steps ({code.name}): {details}")
            elif self._kiox is not None:
                raise ConnectionError(
                    f"lost the kiox server at {self._address}, where a retry could double a step: {details}"
                )
            elif time.monotonic() + pause >= deadline:
                hint = ". Does it run, and do both ends have the same credentials?" if self._format is None else ""
                raise ConnectionError(f"could not reach {self._address} for {self._patience:g} s: {details}{hint}")
            else:
                time.sleep(pause)
                pause = min(2 * pause, 0.5)

    def close(self) -> None:
        self._hang_up()
        self._channel.close()

    def _deliver(self, steps: list[StepData], deadline: float) -> int:
        if self._stream is None:
            self._stream = _Stream(self._channel, self._metadata)
            hello = ["hello", wire.VERSION, self._rollout_id, self._session, self._format is not None, self._confirmed]
            kind, fields = self._stream.ask(wire.pack(hello), deadline)
            wire.check_hello(kind, fields)
            _, observations, actions = wire.expect(kind, fields, int, list, list)
            self._format = protocol.BatchFormat(
                Carrier.described(observations, "observation"), Carrier.described(actions, "action")
            )
        assert self._format is not None
        batch = self._format.stack(steps[: self._format.most_steps])
        end = self._confirmed + len(batch.reward)
        if (answer := self._stream.ask(self._format.write(self._confirmed, batch), deadline)) != ("stored", [end]):
            raise RefusedError(f"expected the server to confirm {end} steps, found {answer!r:.100}")
        self._confirmed = end
        return len(batch.reward)

    def _deliver_to_kiox(self, step: StepData) -> int:
        message = kiox_format.write(step, self._rollout_id)
        patience = min(self._patience, threading.TIMEOUT_MAX / 10)
        status = self._kiox(message, patience, self._metadata, wait_for_ready=True).status
        if status != kiox_format.SUCCESS:
            raise RefusedError(f"{self._address} refused a step: {status}")
        return 1

    def _hang_up(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()


class _Stream:
    """One streaming call. A thread reads its answers, since gRPC cannot wait for just one with a timeout."""

    def __init__(self, channel: Any, metadata: Any) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()
        self._call = channel.stream_stream(protos.STREAM)(iter(self._requests.get, None), metadata=metadata)
        self._reader = threading.Thread(target=self._read, name="mprunner-answers", daemon=True)
        self._reader.start()

    def ask(self, frames: list[bytes], deadline: float) -> tuple[str, list[Any]]:
        """Send a message, and return the kind and the fields of its answer."""
        self._requests.put(protocol.serialized(frames))
        try:
            answer = self._answers.get(timeout=min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX / 10))
        except queue.Empty:
            raise TimeoutError("the server confirmed no step in time; raise `patience` if it is only slow") from None
        if isinstance(answer, Exception):
            raise answer
        return protocol.parsed(answer)[:2]

    def close(self) -> None:
        self._requests.put(None)
        self._call.cancel()
        self._reader.join()

    def _read(self) -> None:
        try:
            for answer in self._call:
                self._answers.put(answer)
            self._answers.put(ConnectionError("the server ended the stream"))
        except Exception as error:
            self._answers.put(error)


def _channel(host: str, address: str, keys: dict[str, bytes] | None) -> Any:
    """Open a channel with keep-alive pings, over TLS if there are `keys`."""
    options: dict[str, Any] = {
        "grpc.enable_http_proxy": int(not addresses.is_loopback(host)),
        "grpc.use_local_subchannel_pool": 1,  # or senders would share one connection, and its back-off
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 1_000,
        "grpc.keepalive_time_ms": 10_000,
        "grpc.keepalive_timeout_ms": 5_000,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.max_receive_message_length": wire.MAX_BYTES + protos.BATCH_BYTES,
    }
    if keys is None:
        return grpc.insecure_channel(address, list(options.items()))
    options["grpc.ssl_target_name_override"] = credentials.TLS_NAME
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(keys["certificate"]), list(options.items()))
