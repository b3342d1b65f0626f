"""Builds the protobuf messages at run time, since generated code is tied to one version of protobuf.

They live in a pool of their own, so kiox's can be imported beside them.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

SEND = "/StepService/Send"  # kiox's: StepProto -> StepReply
STREAM = "/mprunner.Steps/Stream"  # ours: a stream of Frames each way
TOKEN_KEY = "authorization"
BATCH_BYTES = 4 << 20
BATCH_STEPS = 1 << 13

_FILE = """
name: "steps.proto" syntax: "proto3"
enum_type { name: "DType"
    value { name: "UINT8" number: 0 } value { name: "INT32" number: 1 } value { name: "FLOAT32" number: 2 } }
message_type { name: "Shape"
    field { name: "dim" number: 1 type: TYPE_INT32 label: LABEL_REPEATED } }
message_type { name: "ItemProto"
    field { name: "length" number: 1 type: TYPE_INT32 }
    field { name: "shape" number: 2 type: TYPE_MESSAGE type_name: ".Shape" label: LABEL_REPEATED }
    field { name: "data" number: 3 type: TYPE_BYTES label: LABEL_REPEATED }
    field { name: "dtype" number: 4 type: TYPE_ENUM type_name: ".DType" label: LABEL_REPEATED } }
message_type { name: "StepProto"
    field { name: "observation" number: 1 type: TYPE_MESSAGE type_name: ".ItemProto" }
    field { name: "action" number: 2 type: TYPE_MESSAGE type_name: ".ItemProto" }
    field { name: "reward" number: 3 type: TYPE_MESSAGE type_name: ".ItemProto" }
    field { name: "terminal" number: 4 type: TYPE_FLOAT }
    field { name: "timeout" number: 5 type: TYPE_BOOL }
    field { name: "rollout_id" number: 6 type: TYPE_INT32 } }
message_type { name: "StepReply"
    field { name: "status" number: 1 type: TYPE_STRING } }
message_type { name: "Frames"
    field { name: "frame" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
"""


def _classes(*names: str) -> list[Any]:
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(text_format.Parse(_FILE, descriptor_pb2.FileDescriptorProto()).SerializeToString())
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


StepProto, StepReply, Frames = _classes("StepProto", "StepReply", "Frames")


def bearer(token: bytes) -> str:
    """Return the value of the header that carries a token."""
    return f"Bearer {token.decode()}"
