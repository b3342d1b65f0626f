import concurrent.futures
import contextlib
import socket

import pytest

from mprunner.remote import RemoteEnvClient, RemoteEnvServer, make_credentials


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    """For the channels that tests and their subprocesses open. mprunner's own use none on loopback."""
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    make_credentials(folder)
    return folder


@pytest.fixture(scope="session")
def other_keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other_keys")
    make_credentials(folder)
    return folder


@pytest.fixture
def silent_port():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def server():
    with RemoteEnvServer(heartbeat=0.2) as server:
        yield server


@pytest.fixture
def dial():
    """Runs a client on a thread. Returns the client, with the future of its `run` as `.ended`."""
    with concurrent.futures.ThreadPoolExecutor(16) as threads, contextlib.ExitStack() as clients:

        def dial(server, env, **kwargs):
            client = clients.enter_context(RemoteEnvClient(env, *server.get_address_port(), **kwargs))
            client.connect()
            client.ended = threads.submit(client.run)
            return client

        yield dial
