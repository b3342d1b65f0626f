"""Runners beside other runners, threads, forks and torch."""

import itertools
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mprunner import ClosedError, MultiEpisodeRunner, MultiProcWrapper, WorkerDied
from tests.envs import Counting, check_rollout, cycle
from tests.workers.sabotage import Thing
from tests.workers.watching import START_METHODS, is_gone, output_of


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_runners_stop_in_any_order(order):
    runners = {at: MultiEpisodeRunner(Counting, base_seed=10 * at) for at in range(3)}
    for at in order:
        pids = runners[at].pids
        runners.pop(at).stop()
        assert all(map(is_gone, pids))
        for other, runner in runners.items():
            batch = runner.rollout(cycle, 8)
            check_rollout(batch)
            assert batch.obs[0, 0, 0] == 10 * other + 1


def collect(method="fork"):
    with MultiEpisodeRunner(Counting, start_method=method) as runner:
        check_rollout(batch := runner.rollout(cycle, 8))
    return batch.obs.shape


@pytest.mark.parametrize("method", START_METHODS)
def test_runner_lives_in_a_daemonic_multiprocessing_child(method):
    child = multiprocessing.get_context("fork").Process(target=collect, args=(method,), daemon=True)
    child.start()
    child.join(100)
    assert child.exitcode == 0


def test_runner_lives_in_a_worker():
    with MultiProcWrapper([Thing]) as wrapper:
        assert wrapper.exec_remote("run", (lambda: collect(),)) == [(8, 2, 4)]


def test_object_may_use_multiprocessing():
    def squares():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.map(abs, [-1, -2])

    with MultiProcWrapper([Thing]) as wrapper:
        assert wrapper.exec_remote("run", (squares,)) == [[1, 2]]


def test_forked_child_can_neither_use_nor_stop_its_parents_runner():
    def meddle():
        with pytest.raises(ClosedError, match="belong to process"):
            runner.rollout(cycle, 1)
        runner.stop()

    with MultiEpisodeRunner(Counting) as runner:
        child = multiprocessing.get_context("fork").Process(target=meddle)
        child.start()
        child.join(60)
        assert child.exitcode == 0
        check_rollout(runner.rollout(cycle, 8))


def test_workers_outlive_the_thread_that_started_them():
    runners = []
    thread = threading.Thread(target=lambda: runners.append(MultiEpisodeRunner(Counting)))
    thread.start()
    thread.join()
    with runners[0] as runner:
        check_rollout(runner.rollout(cycle, 8))


def test_threads_start_and_stop_runners_side_by_side():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(collect, ["fork"] * 12)) == [(8, 2, 4)] * 12


def test_death_is_noticed_by_a_program_that_ignores_sigchld():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with MultiProcWrapper([Thing] * 2) as wrapper, pytest.raises(WorkerDied, match="worker 1"):
            wrapper.exec_remote("run", (os._exit, 1), proc=1)
    finally:
        signal.signal(signal.SIGCHLD, before)


PRINTING = """
import io, os, sys, threading
import mprunner
from tests.workers.sabotage import Thing

parent, inside, forked = os.getpid(), threading.Event(), threading.Event()
class Terminal(io.FileIO):
    def write(self, data):
        if os.getpid() == parent:
            inside.set()
            forked.wait()
        return super().write(data)
sys.stdout = io.TextIOWrapper(io.BufferedWriter(Terminal(1, "w", closefd=False)))
def print_in_a_thread():
    threading.Thread(target=print, args=("parent",), kwargs={"flush": True}).start()
    inside.wait()
os.register_at_fork(before=print_in_a_thread, after_in_parent=forked.set)
with mprunner.MultiProcWrapper([Thing], timeout=10) as wrapper:
    wrapper.exec_remote("run", (print, "worker"))
"""


def test_fork_while_another_thread_is_printing():
    assert sorted(output_of("-c", PRINTING).split()) == ["parent", "worker"]


TORCH = """
import threading, numpy as np, torch, mprunner
from tests.envs import Counting, check_rollout

torch.set_num_threads(4)
big = torch.randn(700, 700)
(big @ big).exp().sum(), np.ones((700, 700)) @ np.ones((700, 700))
class Net(torch.nn.Module):
    def forward(self, obs):
        (torch.ones(300, 300) @ torch.ones(300, 300)).exp().sum(), np.ones((300, 300)) @ np.ones((300, 300))
        return torch.full((len(obs),), torch.get_num_threads())
done = threading.Event()
def train():
    while not done.wait(0.001):
        (big[:200] @ big).exp().sum()
thread = threading.Thread(target=train)
thread.start()
try:
    for _ in range(3):
        with mprunner.MultiEpisodeRunner(Counting, timeout=30) as runner:
            batch = runner.rollout(Net(), 3)
        check_rollout(batch)
        print(batch.action.max(), torch.get_num_threads())
finally:
    done.set()
"""


@pytest.mark.needs_extras
def test_fork_after_and_during_large_torch_operations():
    assert output_of("-c", TORCH) == "1 4\n" * 3
