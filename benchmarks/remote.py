"""Steps over gRPC against kiox, and remote envs over ZeroMQ against a bare round trip. All on loopback.

gRPC: each contender has a sender in one process and a server in another. One piece of work makes a
sender, collects a run of ready-made steps in episodes of 200, and calls `stop`, which returns once
the server has stored them all. The server's count is checked at the end. kiox runs on protobuf's
pure-Python backend, the only one that loads its generated code today.

ZeroMQ: CartPole runs in another process, and the server answers each observation with an action.
The bare round trip sends the same arrays over the same kinds of socket, with no checks.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
import numpy as np

from benchmarks.harness import Table, interleaved

HOST = "127.0.0.1"
OBSERVATIONS: dict[str, tuple[tuple[int, ...], Any]] = {
    "4 float32": ((4,), np.float32),
    "84 x 84 uint8": ((84, 84), np.uint8),
}
_CAPACITY = 20_000
_EPISODE = 200


def run(quick: bool) -> list[Table]:
    seconds, rounds = (0.02, 1) if quick else (1.0, 5)
    return [_steps_table(seconds, rounds, quick), _envs_table(seconds, rounds)]


@contextlib.contextmanager
def _process(target: Callable[..., None], *args: Any) -> Iterator[Connection]:
    """Runs `target(pipe, *args)`. Closing the pipe asks it to end."""
    start = multiprocessing.get_context("spawn")
    pipe, other = start.Pipe()
    process = start.Process(target=target, args=(other, *args))
    process.start()
    other.close()
    try:
        yield pipe
    finally:
        pipe.close()
        process.join(10)
        process.kill()
        process.join()


def _requests(pipe: Connection) -> Iterator[Any]:
    with contextlib.suppress(EOFError):
        while True:
            yield pipe.recv()


def _ask(pipe: Connection, request: Any) -> Any:
    pipe.send(request)
    return pipe.recv()


def _steps_table(seconds: float, rounds: int, quick: bool) -> Table:
    table = Table("Steps over gRPC, per second", ["observation", "mprunner", "kiox", "ratio"])
    runs = {"mprunner": _EPISODE if quick else 50 * _EPISODE, "kiox": _EPISODE if quick else 3 * _EPISODE}
    with contextlib.ExitStack() as stack:
        servers, senders = (
            {name: stack.enter_context(_process(role, name)) for name in runs} for role in (_serve_steps, _send_steps)
        )
        for kind in list(OBSERVATIONS)[: 1 if quick else None]:
            jobs = {name: (kind, _ask(servers[name], kind), steps) for name, steps in runs.items()}
            rates = interleaved(
                {name: functools.partial(_ask, senders[name], jobs[name]) for name in runs}, seconds, rounds
            )
            for name, steps in runs.items():
                if (stored := _ask(servers[name], None)) < min(steps, _CAPACITY):
                    raise RuntimeError(f"{name}'s server has stored only {stored} transitions")
            ratio = rates["mprunner"] / rates["kiox"]
            table.rows.append([kind, *(f"{rate:,.0f}" for rate in rates.values()), f"{ratio:.1f} x"])
    return table


def _prepare_for(library: str) -> None:
    os.environ["no_grpc_proxy"] = HOST  # noqa: SIM112
    if library == "kiox":
        os.environ["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "python"


def _serve_steps(pipe: Connection, library: str) -> None:
    """Answers a kind of observation with a new server's port, and None with that server's count."""
    _prepare_for(library)
    with contextlib.ExitStack() as stack:
        for kind in _requests(pipe):
            if kind is not None:
                stack.close()
                port, count = (_kiox_server if library == "kiox" else _own_server)(stack, *OBSERVATIONS[kind])
            pipe.send(count() if kind is None else port)


def _own_server(stack: contextlib.ExitStack, shape: tuple[int, ...], dtype: Any) -> tuple[int, Callable[[], int]]:
    from mprunner.remote import StepServer
    from mprunner.replay import ReplayBuffer

    buffer = ReplayBuffer(_CAPACITY, gymnasium.spaces.Box(0, 255, shape, dtype), gymnasium.spaces.Discrete(2))
    return stack.enter_context(StepServer(buffer)).port, buffer.__len__


def _kiox_server(stack: contextlib.ExitStack, *_: Any) -> tuple[int, Callable[[], int]]:
    """What `KioxServer` runs in its process, but on a free port."""
    from concurrent.futures import ThreadPoolExecutor

    import grpc
    from kiox.distributed import server as kiox
    from kiox.transition_buffer import UnlimitedTransitionBuffer
    from kiox.transition_factory import SimpleTransitionFactory

    buffer, server = UnlimitedTransitionBuffer(), grpc.server(ThreadPoolExecutor(10))
    servicer = kiox.KioxStepServiceServicer(kiox.StepBuffer(), buffer, SimpleTransitionFactory())
    kiox.add_StepServiceServicer_to_server(servicer, server)
    port = server.add_insecure_port(f"{HOST}:0")
    server.start()
    stack.callback(server.stop, 0)
    return port, buffer.size


def _send_steps(pipe: Connection, library: str) -> None:
    _prepare_for(library)
    if library == "kiox":
        from kiox.distributed.step_sender import StepSender
    else:
        from mprunner.remote import StepSender
    for kind, port, steps in _requests(pipe):
        shape, dtype = OBSERVATIONS[kind]
        episode = np.random.default_rng(0).integers(0, 255, (_EPISODE, *shape)).astype(dtype)
        sender = StepSender(HOST, port, 1)
        for step, obs in zip(range(1, steps + 1), itertools.cycle(episode)):
            sender.collect(obs, step % 2, 1.0, step % _EPISODE == 0, step % _EPISODE == 0)
        sender.stop()
        pipe.send(steps)


def _envs_table(seconds: float, rounds: int) -> Table:
    import zmq

    from mprunner.remote import RemoteEnvServer

    with contextlib.ExitStack() as stack:
        bare = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.ROUTER))
        bare.rcvtimeo, bare.linger = 60_000, 1_000
        stack.enter_context(_process(_bare_client, bare.bind_to_random_port(f"tcp://{HOST}")))
        identity, _ = bare.recv_multipart()
        stack.callback(bare.send_multipart, [identity, b""])
        servers = [RemoteEnvServer(), RemoteEnvServer()]
        for server in servers:
            stack.enter_context(_process(_client, server.get_address_port()[1]))
            stack.enter_context(server)
        contenders = {
            "bare ZeroMQ round trip": functools.partial(_bare_steps, bare, identity),
            "step_async and collect_async": functools.partial(_commanded_steps, servers[0]),
            "episodes, with a numpy policy": lambda: sum(map(len, servers[1].episodes(_balance, 2, timeout=60))),
        }
        rates = interleaved(contenders, seconds, rounds)
    rows = [[name, f"{rate:,.0f}", f"{rate / next(iter(rates.values())):.2f} x"] for name, rate in rates.items()]
    return Table("One remote CartPole over ZeroMQ", ["", "steps per second", "against bare"], rows)


def _balance(obs: np.ndarray) -> np.ndarray:
    return (obs[:, 2] + obs[:, 3] > 0).astype(np.int64)


def _commanded_steps(server: Any) -> int:
    steps = 0
    while steps < _EPISODE:
        ((client, answer),) = server.collect_async(60).items()
        if answer.terminated or answer.truncated:
            server.reset_async(client)
        else:
            server.step_async({client: int(answer.obs[2] + answer.obs[3] > 0)})
            steps += 1
    return steps


def _client(_pipe: Connection, port: int) -> None:
    from mprunner.remote import RemoteEnvClient

    RemoteEnvClient("CartPole-v1", HOST, port, seed=0).run()


def _bare_steps(socket: Any, identity: bytes) -> int:
    action = 0
    for _ in range(_EPISODE):
        socket.send_multipart([identity, np.int64(action).tobytes()])
        obs = np.frombuffer(socket.recv_multipart()[1], np.float32)
        action = int(obs[2] + obs[3] > 0)
    return _EPISODE


def _bare_client(_pipe: Connection, port: int) -> None:
    import zmq

    with gymnasium.make("CartPole-v1") as env, zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.connect(f"tcp://{HOST}:{port}")
        socket.send(env.reset(seed=0)[0].tobytes())
        while action := socket.recv():
            obs, _, terminated, truncated, _ = env.step(np.frombuffer(action, np.int64)[0])
            socket.send((env.reset()[0] if terminated or truncated else obs).tobytes())
