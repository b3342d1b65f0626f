"""Experience from other machines: steps over gRPC, and environments that dial in over ZeroMQ."""

import importlib
from typing import TYPE_CHECKING, Any

from mprunner import installing

if TYPE_CHECKING:
    from mprunner.remote.credentials import make_credentials
    from mprunner.remote.env_client import RemoteEnvClient
    from mprunner.remote.env_protocol import RemoteStep
    from mprunner.remote.env_server import RemoteEnvServer
    from mprunner.remote.errors import RefusedError, SendError
    from mprunner.remote.step_queue import StepData
    from mprunner.remote.step_sender import StepSender
    from mprunner.remote.step_server import StepServer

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
    "RemoteEnvClient": ("env_client", "zmq"),
    "RemoteEnvServer": ("env_server", "zmq"),
    "RemoteStep": ("env_protocol", "zmq"),
    "SendError": ("errors", ""),
    "StepData": ("step_queue", ""),
    "StepSender": ("step_sender", "grpc"),
    "StepServer": ("step_server", "grpc"),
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
