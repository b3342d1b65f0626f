"""The ways in which user code goes wrong, and envs that go wrong on cue.

Processes agree through files in a folder. Workers import this module, so it must stay light.
"""

import ctypes
import functools
import importlib
import itertools
import os
import resource
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.envs import Counting, cycle

FLOOD_LINES = 20_000


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


class ExtraArguments(Exception):
    def __init__(self, joint, angle):
        super().__init__(f"{joint} is at {angle}")
        self.angle = angle


def throw(error):
    raise error


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def sigstop():
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(600)


def endless_loop():
    while True:
        pass


def stuck_in_c():
    """Deadlocks in C while holding the GIL."""
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def flood():
    for stream in (sys.stdout, sys.stderr):
        print(("x" * 99 + "\n") * FLOOD_LINES, end="", file=stream, flush=True)


FAULTS = {
    "exception": lambda: throw(KeyError("no such joint")),
    "unpicklable_exception": lambda: throw(Unpicklable()),
    "extra_arguments": lambda: throw(ExtraArguments("knee", 7)),
    "sys_exit": lambda: sys.exit(3),
    "os_exit": lambda: os._exit(4),
    "segfault": segfault,
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "sigstop": sigstop,
    "endless_loop": endless_loop,
    "stuck_in_c": stuck_in_c,
    "huge_value": lambda: np.zeros(10**7, np.float32),
    "unpicklable_value": threading.Lock,
    "flood": flood,
}
STUCK = ("sigstop", "endless_loop", "stuck_in_c")
MOMENTS = ("import", "construction", "reset", "step", "policy", "write", "idle", "close")


@dataclass(frozen=True)
class Plot:
    """`fault` strikes at `moment`, once after each `arm()`, and not before an episode's step `step`."""

    folder: Path
    fault: str
    moment: str
    step: int = 2

    def arm(self):
        (self.folder / "armed").touch()

    def strike(self, moment, otherwise=None):
        """The fault's value, if it strikes now and has one."""
        if moment != self.moment:
            return otherwise
        try:
            (self.folder / "armed").unlink()
        except FileNotFoundError:
            return otherwise
        (self.folder / "striking").write_text(repr(time.monotonic()))
        (self.folder / "striking").rename(self.folder / "struck")
        value = FAULTS[self.fault]()
        return otherwise if value is None else value

    def has_struck(self):
        return (self.folder / "struck").exists()

    def seconds_since(self):
        return time.monotonic() - float((self.folder / "struck").read_text())

    def make(self):
        """A `Victim`, by way of a module that no process has imported yet."""
        if self.moment == "import":
            sys.path.insert(0, str(self.folder))
            sys.mprunner_test_plot = self
            (self.folder / "simulator.py").write_text("import sys\nsys.mprunner_test_plot.strike('import')\n")
            importlib.invalidate_caches()
            importlib.import_module("simulator")
        value = self.strike("construction")
        return Victim(self) if value is None else value

    def policy(self, obs):
        """`cycle`, which strikes for env 1 of a runner with the default seed."""
        return self.strike("policy", cycle(obs)) if obs[0, 0] == 2 and obs[0, 2] >= self.step else cycle(obs)


class Late:
    """An observation that is computed while its row is written: the action is stored, the rest is not."""

    def __init__(self, compute):
        self.compute = compute

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.compute())


class Victim(Counting):
    def __init__(self, plot):
        super().__init__()
        self.plot = plot
        if plot.moment == "idle":
            signal.signal(signal.SIGUSR1, lambda *_: plot.strike("idle"))

    def reset(self, **kwargs):
        obs, info = super().reset(**kwargs)
        return self.plot.strike("reset", obs), info

    def step(self, action):
        obs, *rest = super().step(action)
        if self.t > self.plot.step and self.plot.moment == "write":
            return Late(functools.partial(self.plot.strike, "write", obs)), *rest
        return self.plot.strike("step", obs) if self.t > self.plot.step else obs, *rest

    def close(self):
        return self.plot.strike("close")


class Busy(Counting):
    """While the file `busy` exists, its steps are slow, and with `blocks` nothing else finishes."""

    def __init__(self, folder, blocks=False):
        super().__init__()
        self.flag, self.blocks = folder / "busy", blocks
        self.block()

    def block(self):
        while self.blocks and self.flag.exists():
            time.sleep(0.005)

    def reset(self, **kwargs):
        self.block()
        return super().reset(**kwargs)

    def step(self, action):
        if self.flag.exists():
            self.flag.with_name("stepping").touch()
            time.sleep(0.01)
        return super().step(action)


class Logged(Counting):
    """Adds a line to the file `closed` each time that it is closed."""

    def __init__(self, folder, on_close=None):
        super().__init__()
        self.folder, self.on_close = folder, on_close

    def close(self):
        if self.on_close is not None:
            self.on_close()
        with open(self.folder / "closed", "a") as file:
            print(self.tag, file=file)


def closed(folder):
    return sorted(map(int, (folder / "closed").read_text().split())) if (folder / "closed").exists() else []


class Thing:
    """An object for `MultiProcWrapper`."""

    def __init__(self, name=None):
        self.name, self.count = name, 0

    def get(self):
        return self.name

    def add(self, amount=1):
        self.count += amount
        return self.count

    def echo(self, *args, **kwargs):
        return args, kwargs

    def run(self, function, *args):
        return function(*args)


def with_full_sockets(monkeypatch, number):
    """Every third send fails with this errno, in this process and in those that it forks."""
    turns = itertools.count()

    def failing(send):
        def call(*args):
            if next(turns) % 3 == 0:
                raise OSError(number, os.strerror(number))
            return send(*args)

        return call

    for name in ("send", "sendmsg"):
        monkeypatch.setattr(socket.socket, name, failing(getattr(socket.socket, name)), raising=False)
