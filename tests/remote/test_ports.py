"""Servers' ports beside forked workers, and a client behind a tunnel."""

import contextlib
import os
import socket
import threading
import time

import pytest

from mprunner import MultiEpisodeRunner
from mprunner.remote import RemoteEnvClient, RemoteEnvServer, StepServer
from tests.envs import Counting, cycle
from tests.remote.test_safety import HOST, small_buffer
from tests.workers.watching import wait_until


def test_a_forked_worker_keeps_no_servers_port():
    envs, steps = RemoteEnvServer(), StepServer(small_buffer())
    steps.start()
    ports = envs.get_address_port()[1], steps.port
    with socket.create_server((HOST, 0)) as users, MultiEpisodeRunner(Counting) as runner:
        runner.set_attr("look", lambda fd: os.fstat(fd).st_ino)
        assert runner.call("look", users.fileno()) == [os.fstat(users.fileno()).st_ino] * 2
        envs.close()
        steps.stop()
        for port in ports:
            socket.create_server((HOST, port)).close()


class Tunnel(contextlib.ExitStack):
    """Like `ssh -L`, it accepts every connection, and hangs up while it has no `target`."""

    def __init__(self):
        super().__init__()
        self.listener, self.target, self.hang_ups = self.enter_context(socket.create_server((HOST, 0))), None, 0
        self.port = self.listener.getsockname()[1]
        self._run(self._accept)
        self.callback(self.listener.shutdown, socket.SHUT_RDWR)

    def _run(self, work, *args):
        def quietly():
            with contextlib.suppress(OSError):
                work(*args)

        threading.Thread(target=quietly, daemon=True).start()

    def _accept(self):
        while True:
            near = self.enter_context(self.listener.accept()[0])
            if self.target is None:
                near.close()
                self.hang_ups += 1
                continue
            far = self.enter_context(socket.create_connection(self.target))
            self._run(self._carry, near, far)
            self._run(self._carry, far, near)

    def _carry(self, source, target):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def test_a_client_keeps_trying_a_tunnel_until_its_timeout():
    with Tunnel() as tunnel, RemoteEnvClient(Counting(), HOST, tunnel.port, timeout=0.6) as client:
        began = time.monotonic()
        with pytest.raises(TimeoutError, match="no server"):
            client.connect()
        assert time.monotonic() - began >= 0.6 and tunnel.hang_ups


def test_a_client_gets_through_once_the_tunnel_leads_somewhere():
    def play():
        client.connect()
        client.run()

    with Tunnel() as tunnel, RemoteEnvClient(Counting(), HOST, tunnel.port, timeout=60) as client:
        (thread := threading.Thread(target=play)).start()
        wait_until(lambda: tunnel.hang_ups >= 4)
        with RemoteEnvServer() as server:
            tunnel.target = server.get_address_port()
            assert len(next(server.episodes(cycle, 1, timeout=60))) == 3
        thread.join()
