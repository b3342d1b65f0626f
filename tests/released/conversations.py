"""Real clients and servers, with a tap between them that notes each message."""

import concurrent.futures
import contextlib
import threading

import grpc
import zmq

from mprunner.remote import RemoteEnvClient, RemoteEnvServer, StepSender, StepServer
from mprunner.replay import ReplayBuffer
from tests.released import stored, zoo

STREAM = "/mprunner.Steps/Stream"
WAIT = 60
QUIET = 600  # seconds between heartbeats, so that none is heard


@contextlib.contextmanager
def zmq_socket(kind):
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.linger, socket.rcvtimeo = 1000, WAIT * 1000
        yield socket


def play_episodes(server):
    return list(server.episodes(zoo.talker, 2, seed=2, options={"start": 0}, timeout=WAIT))


def tap_envs():
    """`(messages, episodes)`, where each message is `(who sent it, its frames)`."""
    messages = []
    with (
        zmq_socket(zmq.ROUTER) as front,
        zmq_socket(zmq.DEALER) as back,
        concurrent.futures.ThreadPoolExecutor(2) as threads,
        RemoteEnvServer(heartbeat=QUIET) as server,
        RemoteEnvClient(zoo.Mixed, "127.0.0.1", front.bind_to_random_port("tcp://127.0.0.1"), seed=1) as client,
    ):
        back.connect("tcp://{}:{}".format(*server.get_address_port()))
        threads.submit(client.run)
        episodes = threads.submit(play_episodes, server)
        while not episodes.done():
            if front.poll(1):
                name, *frames = front.recv_multipart()
                messages.append(("client", frames))
                back.send_multipart(frames)
            if back.poll(1):
                messages.append(("server", back.recv_multipart()))
                front.send_multipart([name, *messages[-1][1]])
    return messages, episodes.result()


def new_buffer():
    return ReplayBuffer(20, zoo.Dice().observation_space, zoo.Dice().action_space)


def grpc_channel(server):
    return grpc.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.enable_http_proxy", 0)])


def tap_steps():
    """`(requests, replies, the server's buffer)`."""
    requests, replies, stored_one = [], [], threading.Semaphore(0)

    def noted(stream):
        for request in stream:
            requests.append(request)
            yield request

    def relay(stream, _context):
        for reply in channel.stream_stream(STREAM)(noted(stream)):
            replies.append(reply)
            if len(replies) > 1:
                stored_one.release()
            yield reply

    def collect(*step):
        sender.collect(*step)
        assert stored_one.acquire(timeout=WAIT)  # or timing would decide which steps share a message

    handler = grpc.method_handlers_generic_handler(
        "mprunner.Steps", {"Stream": grpc.stream_stream_rpc_method_handler(relay)}
    )
    with (
        StepServer(new_buffer()) as server,
        grpc_channel(server) as channel,
        concurrent.futures.ThreadPoolExecutor(1) as threads,
    ):
        tap = grpc.server(threads, [handler])
        port = tap.add_insecure_port("127.0.0.1:0")
        tap.start()
        try:
            with StepSender("127.0.0.1", port, 5) as sender:
                stored.send_steps(collect)
        finally:
            tap.stop(0).wait()
    return requests, replies, server.buffer
