"""Running out of memory or descriptors, and leaking neither."""

import contextlib
import errno
import itertools
import mmap
import os
import resource
import socket
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest

from mprunner import MultiEpisodeRunner, MultiProcWrapper, RingFull, WorkerDied
from mprunner.shm import system
from tests.envs import Counting, check_rollout, cycle
from tests.workers.sabotage import Thing
from tests.workers.watching import census, output_of


class Frames(gym.Env):
    """Each frame, of 256 KiB, is filled with the number of its step."""

    observation_space, action_space = gym.spaces.Box(0, 255, (512, 512), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros((512, 512), np.uint8), {}

    def step(self, action):
        self.t += 1
        return np.full((512, 512), self.t % 256, np.uint8), 0.0, False, False, {}


def check_frames(batch):
    steps = (int(batch.obs[0, 0, 0, 0]) + np.arange(len(batch.obs))).astype(np.uint8)[:, None, None, None]
    assert (batch.obs == steps).all()
    assert (batch.next_obs == steps + np.uint8(1)).all()


@contextlib.contextmanager
def limited(kind, soft, pid=0):
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (soft, before[1]))
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, kind, before)


def descriptors_left(count, pid="self"):
    """A limit under which the process can open `count` more files."""
    folder = Path(f"/proc/{pid}/fd")
    used = {int(name) for name in os.listdir(folder) if (folder / name).is_symlink()}
    soft = next(itertools.islice((fd for fd in itertools.count() if fd not in used), count, None))
    return limited(resource.RLIMIT_NOFILE, soft, 0 if pid == "self" else pid)


def hold_until_it_fails(runner, held):
    for _ in range(100):
        held.append(runner.rollout("random", 4))


def check_recovery(runner, held):
    assert held
    for batch in held:
        check_frames(batch)
    held.clear()
    runner.reset()
    check_frames(runner.rollout("random", 4))


def test_small_max_bytes_says_what_is_held():
    with MultiEpisodeRunner(Frames, max_bytes=14 << 20) as runner:
        held = []
        with pytest.raises(RingFull, match=r"max_bytes is 14 MiB\. 3 earlier results hold 12 MiB.*\.copy\(\)"):
            hold_until_it_fails(runner, held)
        check_recovery(runner, held)


@pytest.mark.parametrize("call", ["collect", "episodes"])
def test_episode_that_never_ends_stops_at_max_bytes(call):
    with MultiEpisodeRunner(Frames, max_bytes=14 << 20) as runner:
        held = [runner.rollout("random", 4)]
        with pytest.raises(RingFull, match="max_bytes"):
            runner.collect("random", store=True) if call == "collect" else next(runner.episodes("random", 1))
        check_recovery(runner, held)


@pytest.mark.parametrize("max_bytes", [None, 10**30])
@pytest.mark.parametrize("steps", [10**12, 10**40])
def test_absurd_request_is_refused_at_once(steps, max_bytes):
    with MultiEpisodeRunner(Counting, max_bytes=max_bytes) as runner:
        with pytest.raises(RingFull, match="TiB"):
            runner.rollout(cycle, steps)
        assert runner.rollout(cycle, 2).obs[:, :, 2].tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("where", ["parent", "worker"])
@pytest.mark.parametrize("what", ["memory", "descriptors"])
def test_limit_gives_a_clear_error_and_keeps_held_results(what, where):
    with MultiEpisodeRunner(Frames) as runner:
        held, pid = [runner.rollout("random", 4)], os.getpid() if where == "parent" else runner.pids[1]
        if what == "memory":
            limit = limited(resource.RLIMIT_AS, psutil.Process(pid).memory_info().vms + (20 << 20), pid)
        else:
            limit = descriptors_left(4, pid)
        text = "(?i)allocate" if what == "memory" else "(?i)too many open files"
        with pytest.raises(RingFull if where == "parent" else (OSError, MemoryError), match=text), limit:
            hold_until_it_fails(runner, held)
        check_recovery(runner, held)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_start_with_any_number_of_descriptors_works_or_leaves_nothing(method):
    before = census()
    for count in itertools.count():
        try:
            with descriptors_left(count), MultiProcWrapper([Thing], start_method=method) as wrapper:
                assert wrapper.exec_remote("get") == [None]
            break
        except (OSError, WorkerDied) as error:
            assert "Too many open files" in str(error)
    del wrapper
    assert count > 5
    assert census() == before


def test_large_message_without_a_descriptor_fails_that_call_only():
    with MultiProcWrapper([Thing]) as wrapper:
        for pid, call in itertools.product(
            ["self", *wrapper.pids], [("echo", [bytes(10**6)]), ("run", [bytes, 10**6])]
        ):
            with pytest.raises(OSError, match="Too many open files"), descriptors_left(0, pid):
                wrapper.exec_remote(*call)
            assert wrapper.exec_remote("run", (len, bytes(10**6))) == [10**6]


class Failing:
    """Makes the n-th allocation of a kernel resource in this process fail, and with `lasting` all later ones."""

    def __init__(self, patch, n, lasting):
        self.left, self.lasting, self.pid = n, lasting, os.getpid()
        calls = {os: ("posix_fallocate", "pipe", "dup", "fork"), mmap: ["mmap"], socket: ["socketpair"]}
        calls[system._libc] = ["memfd_create"]
        for module, names in calls.items():
            for name in names:
                patch.setattr(module, name, self.wrap(getattr(module, name)))

    def wrap(self, real):
        def allocate(*args, **kwargs):
            self.left -= os.getpid() == self.pid
            if os.getpid() == self.pid and (self.left == -1 or (self.lasting and self.left < 0)):
                raise OSError(errno.ENOMEM, "Cannot allocate memory")
            return real(*args, **kwargs)

        return allocate


@pytest.mark.parametrize("lasting", [False, True])
def test_every_allocation_may_fail(lasting):
    before = census()
    for n in itertools.count():
        held, runner = [], MultiEpisodeRunner(Frames, autostart=False)
        with pytest.MonkeyPatch.context() as patch:
            failing = Failing(patch, n, lasting)
            try:
                runner.start()
                held.append(runner.rollout("random", 1))
                held.append(runner.rollout(lambda obs: {"action": [0], "corner": obs[:, 0]}, 2, next_obs=False))
                runner.set_attr("ballast", bytes(10**5))
                runner.collect("random", 2, store=True)
            except (OSError, RingFull) as error:
                assert "Cannot allocate memory" in str(error)
        if held:
            check_recovery(runner, held)
        runner.stop()
        del runner
        if failing.left >= 0:
            break
    assert n > 20
    assert census() == before


CYCLES = """
import pathlib, psutil, mprunner
from tests.envs import Counting, check_rollout, cycle
from tests.workers.watching import census

def run(method):
    runner = mprunner.MultiEpisodeRunner(Counting, start_method=method, timeout=60)
    check_rollout(runner.rollout(cycle, 4))
    runner.stop()
def count():
    maps = pathlib.Path("/proc/self/maps").read_text().splitlines()
    # The allocators' anonymous arenas come and go.
    return census(), sum("/" in line for line in maps), psutil.Process().num_threads()
run("fork")
before = count()
for method in ["spawn", "forkserver"] + ["fork"] * 200:
    run(method)
assert count() == before, (count(), before)
"""


def test_200_starts_and_stops_leave_nothing():
    assert output_of("-W", "error", "-c", CYCLES) == ""


def test_dropped_results_and_failed_calls_use_constant_memory():
    def run(calls):
        for at in range(calls):
            runner.rollout(cycle, 1 + at % 7)
            with pytest.raises(ZeroDivisionError):
                runner.rollout(lambda obs: 1 / 0, 500)
        return census(), [psutil.Process(pid).num_fds() for pid in runner.pids if runner.get_attr("t")]

    with MultiEpisodeRunner(Counting, max_bytes=1 << 19) as runner, warnings.catch_warnings(action="error"):
        assert run(10) == run(100)
        check_rollout(runner.rollout(cycle, 8))
