"""Servers and clients keep talking to those of a release."""

import concurrent.futures

import pytest
import zmq

from mprunner.remote import RemoteEnvClient, RemoteEnvServer, StepServer
from tests.released import conversations, zoo
from tests.released.test_released import RELEASES

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda one: one.name)


def test_the_env_server_talks_to_a_released_client(release):
    with (
        conversations.zmq_socket(zmq.DEALER) as client,
        concurrent.futures.ThreadPoolExecutor(1) as threads,
        RemoteEnvServer(heartbeat=conversations.QUIET) as server,
    ):
        episodes = threads.submit(conversations.play_episodes, server)
        client.connect("tcp://{}:{}".format(*server.get_address_port()))
        for who, frames in release.env_messages:
            if who == "client":
                client.send_multipart(frames)
            else:
                assert client.recv_multipart() == frames
        assert release.digest(episodes.result()) == release.expected["messages"]["episodes"]


def test_the_env_client_talks_to_a_released_server(release):
    with (
        conversations.zmq_socket(zmq.ROUTER) as server,
        concurrent.futures.ThreadPoolExecutor(1) as threads,
        RemoteEnvClient(zoo.Mixed, "127.0.0.1", server.bind_to_random_port("tcp://127.0.0.1"), seed=1) as client,
    ):
        threads.submit(client.run)
        for who, frames in release.env_messages:
            if who == "client":
                name, *found = server.recv_multipart()
                assert found == frames
            else:
                server.send_multipart([name, *frames])


def test_the_step_server_talks_to_a_released_sender(release):
    with StepServer(conversations.new_buffer()) as server, conversations.grpc_channel(server) as channel:
        assert list(channel.stream_stream(conversations.STREAM)(iter(release.requests))) == release.replies
    assert release.digest(server.buffer.sample(40)) == release.expected["messages"]["buffer"]


def test_the_step_sender_sends_what_the_released_one_did(release):
    requests, replies, _ = conversations.tap_steps()
    assert (requests[1:], replies) == (release.requests[1:], release.replies)
    ours, theirs = requests[0], release.requests[0]
    session = theirs.index(b"\xc4\x10") + 2  # msgpack's mark of 16 bytes, which are random
    assert ours[:session] + ours[session + 16 :] == theirs[:session] + theirs[session + 16 :]
