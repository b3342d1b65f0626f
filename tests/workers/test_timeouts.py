"""`timeout` measures lack of progress, and nothing else."""

import contextlib
import functools
import importlib
import os
import signal
import time

import pytest

from mprunner import MultiEpisodeRunner, MultiProcWrapper, WorkerTimeout
from tests.envs import Counting, check_rollout, cycle
from tests.workers.sabotage import Busy, Thing
from tests.workers.watching import is_gone, python, wait_until


def test_long_healthy_call_never_trips_it(tmp_path):
    (tmp_path / "busy").touch()
    with MultiEpisodeRunner([Counting, functools.partial(Busy, tmp_path)], timeout=1.5) as runner:
        check_rollout(runner.rollout(cycle, 200))
        assert runner.get_stats()[1]["duration"] > 2


def test_each_method_call_and_construction_is_progress():
    with MultiProcWrapper([lambda: time.sleep(0.1) or Thing()] * 17, n_workers=1, timeout=1.5) as wrapper:
        assert wrapper.exec_remote("run", (time.sleep, 0.1)) == [None] * 17


def test_time_that_the_caller_spends_elsewhere_does_not_count(tmp_path):
    (tmp_path / "busy").touch()
    with MultiEpisodeRunner(functools.partial(Busy, tmp_path), timeout=0.4) as runner:
        for _, batch in zip(range(2), runner.stream(cycle, 8), strict=False):
            check_rollout(batch)
            time.sleep(0.6)
        check_rollout(runner.rollout(cycle, 8))


def test_slow_central_policy_does_not_count():
    with MultiEpisodeRunner(Counting, timeout=0.3, inference="central") as runner:
        check_rollout(runner.rollout(lambda obs: time.sleep(0.5) or cycle(obs), 1))


def test_retrying_an_import_for_ever_is_no_progress():
    def retry():
        while True:
            with contextlib.suppress(ImportError):
                importlib.import_module("a_module_that_is_missing")

    with MultiProcWrapper([Thing], timeout=0.3) as wrapper, pytest.raises(WorkerTimeout, match="in retry"):
        wrapper.exec_remote("run", (retry,))


def test_worker_that_was_stopped_while_idle_is_killed():
    with MultiProcWrapper([Thing], timeout=0.3) as wrapper:
        (pid,) = wrapper.pids
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(TimeoutError, match=r"(?s)worker 0 \(object 0\).*0.3 s.*in _serve") as caught:
            wrapper.exec_remote("echo", (bytes(1 << 14),))
        assert is_gone(pid)
    assert "pytest" not in str(caught.value)  # the frames that it inherited


SUSPENDED = """
import time, mprunner
from tests.workers.sabotage import Thing
def work():
    print(flush=True)
    for _ in range(40):
        time.sleep(0.01)
with mprunner.MultiProcWrapper([Thing], timeout=1) as wrapper:
    print(*wrapper.pids, flush=True)
    wrapper.exec_remote("run", (work,))
"""


def test_suspending_the_whole_job_does_not_count():
    with python("-c", SUSPENDED) as parent:
        pids = [int(parent.stdout.readline()), parent.pid]
        parent.stdout.readline()
        for number, seconds in ((signal.SIGSTOP, 0.15), (signal.SIGCONT, 0)):
            for pid in pids:
                os.kill(pid, number)
                time.sleep(seconds)
            time.sleep(seconds * 7)
        wait_until(lambda: parent.poll() is not None)
        assert (parent.returncode, parent.stderr.read()) == (0, "")
