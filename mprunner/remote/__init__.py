"""Collects experience from other machines: steps over gRPC, and environments that dial in over ZeroMQ."""

import importlib
from typing import TYPE_CHECKING, Any

from mprunner import installing

if TYPE_CHECKING:
    from mprunner.remote.credentials import make_credentials
    from mprunner.remote.errors import RefusedError, SendError
    from mprunner.remote.grpc.sender import StepSender
    from mprunner.remote.grpc.server import StepServer
    from mprunner.remote.grpc.steps import StepData
    from mprunner.remote.zmq.client import RemoteEnvClient
    from mprunner.remote.zmq.protocol import RemoteStep
    from mprunner.remote.zmq.server import RemoteEnvServer

__all__ = [
    "RefusedError",
    "RemoteEnvClient",
    "RemoteEnvServer",
    "RemoteStep",
    "SendError",
    "StepData",
    "StepSender",
    "StepServer",
    "make_credentials",
]

# Names are imported on first use, so that each transport needs only its own extra.
_EXTRAS = {"grpc": ("grpc", "google.protobuf", "msgpack"), "zmq": ("zmq", "msgpack")}
_HOMES = {
    "RefusedError": ("errors", ""),
    "RemoteEnvClient": ("zmq.client", "zmq"),
    "RemoteEnvServer": ("zmq.server", "zmq"),
    "RemoteStep": ("zmq.protocol", "zmq"),
    "SendError": ("errors", ""),
    "StepData": ("grpc.steps", ""),
    "StepSender": ("grpc.sender", "grpc"),
    "StepServer": ("grpc.server", "grpc"),
    "make_credentials": ("credentials", ""),
}


def _find(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mprunner.remote' has no attribute {name!r}")
    home, extra = _HOMES[name]
    for module in _EXTRAS.get(extra, ()):
        installing.require(module, extra)
    globals()[name] = getattr(importlib.import_module(f"mprunner.remote.{home}"), name)
    return globals()[name]


if not TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = _find


def __dir__() -> list[str]:
    return list(__all__)
