"""The gRPC methods of a `StepServer`."""

from __future__ import annotations

import hmac
import logging
from collections.abc import Iterator
from typing import Any

import grpc

from mprunner.remote import carrier, wire
from mprunner.remote.carrier import Carrier
from mprunner.remote.errors import RefusedError
from mprunner.remote.grpc import batches, kiox_format, protos
from mprunner.remote.grpc.rollouts import Pairing
from mprunner.replay import ReplayBuffer

_log = logging.getLogger("mprunner.remote")
_FRAMING_BYTES = 1 << 16


class StepService(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, buffer: ReplayBuffer, token: bytes | None) -> None:
        carriers = Carrier(buffer.observation_space, "observation"), Carrier(buffer.action_space, "action")
        self._format = batches.Format(*carriers)
        self._hello = batches.serialized(carrier.hello(*carriers))
        self._pairing = Pairing(buffer, self._format)
        self._bearer = None if token is None else protos.bearer(token).encode()
        self._methods = {
            protos.SEND: grpc.unary_unary_rpc_method_handler(self._send),
            protos.STREAM: grpc.stream_stream_rpc_method_handler(self._stream),
        }
        # kiox may send as float32 what the space holds in bytes.
        self.most_bytes = max(protos.BATCH_BYTES, 4 * self._format.step_bytes) + _FRAMING_BYTES

    def service(self, details: Any) -> Any:
        """Chooses by a call's headers alone, so nothing of an unauthenticated call's message is read."""
        if self._bearer is not None:
            given = dict(details.invocation_metadata).get(protos.TOKEN_KEY, "")
            if not hmac.compare_digest(given.encode("utf-8", "replace"), self._bearer):
                return grpc.stream_stream_rpc_method_handler(_deny)
        return self._methods.get(details.method)

    def _send(self, data: bytes, _context: Any) -> bytes:
        status = kiox_format.SUCCESS
        try:
            step = kiox_format.read(data, self._format.observations.codec, self._format.actions.codec)
            self._pairing.add_unnumbered(*step)
        except ValueError as error:
            _log.warning("refused a step: %s", error)  # kiox's sender never reads the status
            status = str(error)
        return protos.StepReply(status=status).SerializeToString()  # type: ignore[no-any-return]

    def _stream(self, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        try:
            yield from self._converse(requests)
        except grpc.RpcError:
            return  # the sender has gone
        except Exception as error:
            _log.warning("refused a sender: %s", error)
            code = grpc.StatusCode.INVALID_ARGUMENT if isinstance(error, ValueError) else grpc.StatusCode.ABORTED
            context.abort(code, str(error)[:1000] or type(error).__name__)

    def _converse(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        if (greeting := next(requests, None)) is None:
            return
        kind, fields, frames = batches.parsed(greeting)
        wire.check_hello(kind, fields)
        _, rollout_id, session, resumed, number = wire.expect(kind, fields, int, int, bytes, bool, int)
        wire.finish(frames)
        if len(session) != 16 or not 0 <= number < 1 << 62:
            raise RefusedError("hello: expected a session of 16 bytes and a step number from 0 to 2**62")
        self._pairing.join(rollout_id, session, resumed, number)
        yield self._hello
        for request in requests:
            stored = self._pairing.add(rollout_id, session, *self._format.read(*batches.parsed(request)))
            yield batches.serialized(wire.pack(["stored", stored]))


def _deny(_requests: Any, context: Any) -> None:
    _log.warning("refused a sender at %s: its token is missing or wrong", context.peer())
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "expected the token in the server's credentials")
