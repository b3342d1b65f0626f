"""The fallbacks for systems other than Linux, with the Linux-only calls taken away."""

import fcntl
import os
import socket
import time

import psutil
import pytest

from mprunner import MultiEpisodeRunner, MultiProcWrapper, WorkerDied, WorkerTimeout
from mprunner.shm import system
from tests.envs import Counting, check_rollout, cycle
from tests.workers.sabotage import Thing, endless_loop
from tests.workers.watching import START_METHODS, census, kill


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
    with MultiProcWrapper([Thing] * 3, n_workers=1, start_method="fork") as wrapper:
        began = time.monotonic()
        with pytest.raises(WorkerDied, match="code 4"):
            wrapper.exec_remote("run", (os._exit, 4))
        assert time.monotonic() - began < 1


def test_timeout_shows_the_stack():
    wrapper = MultiProcWrapper([Thing], start_method="fork", timeout=0.3)
    with wrapper, pytest.raises(WorkerTimeout, match="in endless_loop"):
        wrapper.exec_remote("run", (endless_loop,))


def test_full_socket_loses_nothing():
    with MultiProcWrapper([Thing] * 200, n_workers=1, start_method="fork") as wrapper:
        assert wrapper.exec_remote("run", (len, bytes(20_000))) == [20_000] * 200
