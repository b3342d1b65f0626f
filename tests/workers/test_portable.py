"""The fallbacks for systems other than Linux, with the Linux-only calls taken away."""

import errno
import fcntl
import os
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest

from mprunner import MultiEpisodeRunner, MultiProcWrapper, WorkerDied, WorkerTimeout
from mprunner.replay import ReplayBuffer
from mprunner.shm import system
from tests.envs import Counting, check_rollout, cycle
from tests.workers.sabotage import Thing, endless_loop, with_full_sockets
from tests.workers.watching import START_METHODS, census, kill, python


@pytest.fixture(autouse=True)
def portable(monkeypatch):
    monkeypatch.setenv("MPRUNNER_PORTABLE", "1")
    monkeypatch.delattr(system, "_libc")
    for name in ("posix_fallocate", "sched_getaffinity"):
        monkeypatch.delattr(os, name)
    monkeypatch.delattr(fcntl, "F_SETSIG")
    monkeypatch.delattr(socket, "SOCK_SEQPACKET")


@pytest.mark.parametrize("method", START_METHODS)
def test_collects_restarts_and_leaves_nothing(method):
    with MultiEpisodeRunner(Counting, n_workers=0) as runner:
        expected = runner.rollout(cycle, 9).obs.tobytes()
    del runner
    before = census()
    with MultiEpisodeRunner(Counting, n_workers=1, start_method=method, max_restarts=1) as runner:
        assert runner.rollout(cycle, 9).obs.tobytes() == expected
        runner.set_attr("ballast", bytes(10**6))
        kill(runner.pids[0])
        with pytest.warns(RuntimeWarning, match="SIGKILL"):
            check_rollout(runner.rollout(cycle, 9000))
        assert runner.get_attr("ballast") == [bytes(10**6)] * 2
    del runner
    assert census() == before


def test_default_is_spawn():
    with MultiProcWrapper([Thing]) as wrapper:
        assert "run_worker" in psutil.Process(wrapper.pids[0]).cmdline()[-1]


def test_death_is_noticed_without_a_hang_up():
    wrapper = MultiProcWrapper([Thing] * 3, n_workers=1, start_method="fork")
    with wrapper, pytest.raises(WorkerDied, match="code 4"):
        wrapper.exec_remote("run", (os._exit, 4))


def test_timeout_shows_the_stack():
    wrapper = MultiProcWrapper([Thing], start_method="fork", timeout=0.3)
    with wrapper, pytest.raises(WorkerTimeout, match="in endless_loop"):
        wrapper.exec_remote("run", (endless_loop,))


def test_full_socket_loses_nothing():
    with MultiProcWrapper([Thing] * 200, n_workers=1, start_method="fork") as wrapper:
        assert wrapper.exec_remote("run", (len, bytes(20_000))) == [20_000] * 200


def test_a_datagram_send_that_does_not_wait_for_room_loses_nothing(monkeypatch):
    """As on macOS, where it fails with ENOBUFS even on a blocking socket."""
    with_full_sockets(monkeypatch, errno.ENOBUFS)
    with MultiProcWrapper([Thing] * 40, n_workers=2, start_method="fork") as wrapper:
        for size in (10, 100_000):
            assert wrapper.exec_remote("run", (bytes, bytes(size))) == [bytes(size)] * 40


def test_mapped_memory_is_no_file_and_is_neither_written_to_nor_locked(monkeypatch):
    """macOS would flush a mapped file, and refuses all but `mmap` and one `ftruncate` on the memory of `shm_open`."""

    def is_shm(fd):
        return os.readlink(f"/proc/self/fd/{fd}").startswith("/dev/shm/mprunner-")

    def refusing(function):
        def call(fd, *args):
            if is_shm(fd):
                raise OSError(errno.ENXIO, "Device not configured")
            return function(fd, *args)

        return call

    for owner, name in ((os, "pwrite"), (os, "pread"), (os, "write"), (os, "read"), (fcntl, "lockf")):
        monkeypatch.setattr(owner, name, refusing(getattr(owner, name)))
    with MultiEpisodeRunner(Counting, inference="central", start_method="fork") as runner:
        batch = runner.rollout(lambda obs: {"action": cycle(obs), "wide": np.ones((len(obs), 50_000))}, 5)
        buffer = ReplayBuffer(100, runner.observation_space, runner.action_space)
        runner.fill(buffer, cycle, 5)
        check_rollout(batch)
        assert batch.extras["wide"].all() and len(buffer) == 10
        mapped = [line for line in Path(f"/proc/{runner.pids[0]}/maps").read_text().splitlines() if "mprunner" in line]
        shared = [line for line in mapped if " rw-s " in line and "memfd:" not in line]
        assert shared and all("/dev/shm/mprunner-" in line and line.endswith("(deleted)") for line in shared)


def test_windows_is_told_of_wsl():
    with python("-c", "import sys; sys.platform = 'win32'; import mprunner") as process:
        assert "ImportError: mprunner does not run on Windows" in (err := process.communicate(timeout=60)[1])
    assert "WSL 2" in err
