"""The kiox package as a peer. It is a process of its own, since its messages need protobuf's Python backend."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from kiox.distributed import server as kiox
from kiox.distributed.step_sender import StepSender
from kiox.transition_buffer import UnlimitedTransitionBuffer
from kiox.transition_factory import SimpleTransitionFactory


def send(port, flags):
    sender = StepSender("127.0.0.1", port, 3)
    for number, (terminal, timeout) in enumerate(flags, 1):
        obs = (np.full((2, 2), number, np.uint8), np.array([-number], np.int32), np.array([number / 4], np.float32))
        sender.collect(obs, number % 3, number / 2, terminal, timeout)
    sender.stop()


def serve():
    """Prints its port, and its transitions once its input ends."""
    steps, transitions = kiox.StepBuffer(), UnlimitedTransitionBuffer()
    server = grpc.server(ThreadPoolExecutor(2))
    servicer = kiox.KioxStepServiceServicer(steps, transitions, SimpleTransitionFactory())
    kiox.add_StepServiceServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()
    server.stop(0).wait()
    made = [vars(transitions.get_by_index(at).create(steps)) for at in range(transitions.size())]
    print(json.dumps(made, default=lambda array: [array.dtype.name, array.tolist()]))


if __name__ == "__main__":
    send(*json.loads(sys.argv[1])) if sys.argv[1:] else serve()
