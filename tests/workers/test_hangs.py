"""What a fork leaves behind that would make a worker wait for ever."""

import re
import threading
import time

import pytest

from mprunner import MultiEpisodeRunner, MultiProcWrapper
from mprunner.workers import watchdog
from tests.envs import Counting
from tests.workers.sabotage import Thing
from tests.workers.watching import output_of

HELD_LOCK = """
import threading, gymnasium, mprunner
lock = threading.Lock()
def make_under_lock():
    with lock:
        return gymnasium.make("CartPole-v1")
try:
    with lock:
        mprunner.MultiEpisodeRunner(make_under_lock, n_runners=1)
except mprunner.WorkerTimeout as error:
    print(error)
"""


def test_a_lock_that_was_held_at_the_fork_is_found_without_a_timeout():
    """In a new interpreter, since gRPC, once another test has used it, keeps threads running in every fork."""
    assert re.search(r"(?s)deadlocked.*start_method.*in make_under_lock", output_of("-c", HELD_LOCK))


def test_waiting_for_a_thread_that_will_come_is_no_deadlock(monkeypatch):
    def wait():
        event = threading.Event()
        threading.Timer(0.7, event.set).start()
        return event.wait()

    monkeypatch.setattr(watchdog, "_DEADLOCK_PERIOD", 0.05)
    with MultiProcWrapper([Thing]) as wrapper:
        assert wrapper.exec_remote("run", (wait,)) == [True]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_slow_start_says_where_it_is_and_goes_on(method, monkeypatch, tmp_path):
    def download():
        while not (tmp_path / "done").exists():
            time.sleep(0.01)
        return Counting()

    def note(message):
        if "in download" in message:
            (tmp_path / "done").write_text(message)

    monkeypatch.setattr(watchdog, "START_PATIENCE", 0.5)
    monkeypatch.setattr(watchdog.arguments, "warn", note)
    with MultiEpisodeRunner(download, n_runners=1, start_method=method) as runner:
        assert runner.rollout("random", 2).done.shape == (2, 1)
    assert "the start of worker 0 (env 0) has made no progress" in (tmp_path / "done").read_text()


JAX_ENV = """
import warnings, gymnasium as gym, jax, numpy as np, mprunner
warnings.simplefilter("ignore")
square, large = jax.jit(lambda x: x @ x), np.ones((500, 500), np.float32)
square(large).block_until_ready()
for work in (lambda: jax.numpy.tanh(1.5), lambda: square(large)):  # the first is compiled, and the second only run
    def make():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: float(np.sum(np.asarray(work()))))
    try:
        mprunner.MultiEpisodeRunner(make, n_runners=1).rollout("random", 2)
    except (RuntimeError, mprunner.WorkerTimeout) as error:
        print(type(error).__name__, "start_method" in str(error))
"""


@pytest.mark.needs_extras
def test_an_env_that_uses_jax_after_the_parent_has_is_told_the_way():
    assert output_of("-c", JAX_ENV) == "RuntimeError True\nWorkerTimeout True\n"
