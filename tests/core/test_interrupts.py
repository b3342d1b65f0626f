"""Ctrl-C: from a terminal, and at every point of a call."""

import contextlib
import dis
import functools
import gc
import itertools
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import mprunner
from mprunner import ClosedError, MultiEpisodeRunner, MultiProcWrapper, WorkerError
from mprunner.workers.objects import MethodCall
from tests.envs import Counting, check_rollout, cycle
from tests.workers.sabotage import Busy, Thing
from tests.workers.watching import START_METHODS, census, children, kill, python, wait_until

PACKAGE = str(Path(mprunner.__file__).parent)

TERMINAL = """
import functools, pathlib, sys, time
import mprunner
from tests.envs import check_rollout, cycle
from tests.workers.sabotage import Busy

folder = pathlib.Path(sys.argv[2])
with mprunner.MultiEpisodeRunner(functools.partial(Busy, folder), start_method=sys.argv[1]) as runner:
    expected = runner.rollout(cycle, 9)
    (folder / "busy").touch()
    try:
        runner.rollout(cycle, 100_000)
    except KeyboardInterrupt:
        print(time.monotonic(), flush=True)
    try:
        print("idle", flush=True)
        sys.stdin.read()
    except KeyboardInterrupt:
        runner.reset(seed=0)
    batch = runner.rollout(cycle, 9)
    check_rollout(batch)
    print(batch.obs.tobytes() == expected.obs.tobytes())
"""


@pytest.mark.parametrize("method", START_METHODS)
def test_terminal_gives_one_interrupt_and_no_worker_traceback(method, tmp_path):
    with python("-c", TERMINAL, method, tmp_path) as parent:
        wait_until((tmp_path / "stepping").exists)
        sent = time.monotonic()
        os.killpg(parent.pid, signal.SIGINT)
        assert float(parent.stdout.readline()) - sent < 1
        assert parent.stdout.readline() == "idle\n"
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.communicate(timeout=60) == ("True\n", "")


def test_signal_sent_to_a_worker_itself_is_ignored():
    with MultiProcWrapper([Thing]) as wrapper:
        assert wrapper.exec_remote("run", (lambda: signal.raise_signal(signal.SIGINT) or 7,)) == [7]


SUSPENDED_AT = ("RETURN_GENERATOR", "YIELD_VALUE")


class Interrupt:
    """Sends SIGINT at the n-th point in mprunner at which Python would look for one.

    Those are the start of a function and the return from one written in C.
    """

    def __init__(self, n, within=PACKAGE):
        self.left, self.within, self.pid, self.sent, self.raised = n, within, os.getpid(), False, False

    def __enter__(self):
        sys.setprofile(self.profile)
        return self

    def profile(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(self.within):
            if frame.f_code.co_name in ("spin", "_on_drop", "__del__", "<genexpr>") or os.getpid() != self.pid:
                return  # a wait of any length, and places where Python may discard an exception
            if event == "call" and dis.opname[frame.f_code.co_code[frame.f_lasti]] in SUSPENDED_AT:
                return  # the collector closes an earlier block's generator. Python looks for no signal here
            self.left -= 1
            if self.left < 0:
                sys.setprofile(None)
                self.sent, self.where = True, f"{frame.f_code.co_filename}:{frame.f_lineno}"
                signal.raise_signal(signal.SIGINT)

    def __exit__(self, kind, error, traceback):
        sys.setprofile(None)
        assert self.sent == (kind is KeyboardInterrupt) or (kind and not self.sent), self.where
        return kind is KeyboardInterrupt


def interrupts(stride=1, within=PACKAGE):
    """One `Interrupt` for each point, until a block has run through."""
    gc.collect()  # or an interrupt may land in the finaliser of an earlier test's generator, where Python discards it
    for n in itertools.count(0, stride):
        yield (interrupt := Interrupt(n, within))
        if not interrupt.sent:
            assert n > 10
            return


def in_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    thread.join(30)
    return results[0]


def test_old_reply_is_never_taken_for_a_new_one():
    with MultiProcWrapper([Thing] * 2, timeout=30) as wrapper:
        for n, interrupt in enumerate(interrupts()):
            with interrupt:
                wrapper.exec_remote("echo", ("old",))
            assert in_another_thread(lambda n=n: wrapper.exec_remote("echo", (n,))) == [((n,), {})] * 2


def extras(obs):
    return {"action": cycle(obs), "echo": obs}


CALLS = {
    "rollout": lambda runner: runner.rollout(cycle, 9),
    "two exchanges": lambda runner: runner.rollout(extras, 9, next_obs=False),
    "collect": lambda runner: runner.collect(cycle, store=True),
    "episodes": lambda runner: list(runner.episodes(cycle, 2, seed=0)),
    "stream": lambda runner: next(runner.stream(cycle, 9)),
    "central": lambda runner: runner.rollout(cycle, 2),
}


@pytest.mark.parametrize("call", CALLS)
def test_runner_works_after_an_interrupt_at_any_point(call):
    state = np.random.get_state()[1].tobytes()
    inference = "central" if call == "central" else "local"
    with MultiEpisodeRunner(Counting, max_bytes=1 << 18, inference=inference) as runner:
        first = runner.rollout(cycle, 9)
        expected = first.copy()
        for interrupt in interrupts(1 if call in ("rollout", "stream") else 3):
            with interrupt:
                CALLS[call](runner)
            runner.reset(seed=0)
            batch = runner.rollout(cycle, 9)
            for name in ("obs", "action", "reward", "next_obs", "done", "first"):
                assert getattr(batch, name).tobytes() == getattr(expected, name).tobytes(), interrupt.where
                assert getattr(first, name).tobytes() == getattr(expected, name).tobytes(), interrupt.where
            assert np.random.get_state()[1].tobytes() == state, interrupt.where
            runner.reset()
        check_rollout(in_another_thread(lambda: runner.rollout(cycle, 9)))


@pytest.mark.parametrize("after", [lambda runner: runner.reset(), lambda runner: runner.get_attr("t")])
def test_a_long_job_is_dropped_wherever_an_interrupt_lands(after, tmp_path):
    with MultiEpisodeRunner(functools.partial(Busy, tmp_path)) as runner:
        (tmp_path / "busy").touch()
        snapshot = runner.publish(cycle)
        after_the_job_began = 0
        for interrupt in interrupts():
            with interrupt:
                runner.rollout(snapshot, 100_000)
            in_another_thread(lambda: after(runner))
            after_the_job_began += (tmp_path / "stepping").exists()
            if after_the_job_began == 40:
                break
        assert after_the_job_began == 40


def test_an_interrupt_leaves_the_callers_gradients_on():
    import torch

    policy = torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.Flatten(0))
    policy.register_forward_hook(lambda _, __, output: (output > 0).long())
    with MultiEpisodeRunner(Counting, inference="central") as runner:
        for interrupt in interrupts(1, PACKAGE + "/policy/calling"):
            with interrupt:
                runner.rollout(policy, 1)
            assert torch.is_grad_enabled(), interrupt.where


def test_reply_that_an_interrupt_lost_fails_its_call_instead_of_hanging():
    with MultiProcWrapper([Thing]) as wrapper, wrapper._session as pool:
        call = pool.submit(0, MethodCall(0, "get", None))
        wait_until(pool._workers[0].link.receive)
        with pytest.raises(WorkerError, match="an interrupt cut this call short"):
            pool.results([call])


@pytest.mark.filterwarnings("ignore:restart")
def test_interrupt_during_a_restart_loses_no_worker():
    before = census()
    with MultiEpisodeRunner(Counting, max_restarts=10**6) as runner:
        for interrupt in interrupts(5, PACKAGE + "/workers/p"):
            kill(runner.pids[1])
            with interrupt:
                runner.get_attr("t")
            check_rollout(runner.rollout(cycle, 4))
            assert children() - before["children"] == set(runner.pids)
    del runner
    assert census() == before


def test_interrupt_during_start_or_stop_leaves_nothing():
    before = census()
    for interrupt in interrupts(5, (PACKAGE + "/workers/p", PACKAGE + "/workers/se", PACKAGE + "/workers/st")):
        wrapper = MultiProcWrapper([Thing] * 2, autostart=False)
        with interrupt:
            wrapper.start()
            wrapper.stop()
        with contextlib.suppress(ClosedError):
            assert wrapper.exec_remote("get") == [None] * 2
        wrapper.stop()
        assert children() == before["children"], interrupt.where
    del wrapper
    gc.collect()
    assert census() == before
