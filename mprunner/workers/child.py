"""The life of a worker process, from its start to `os._exit`."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import io
import os
import pickle
import select
import signal
import socket
import sys
import traceback
from dataclasses import dataclass
from typing import Any, NoReturn

from mprunner import pickling
from mprunner.shm import Segment
from mprunner.workers import imports, interrupts, system
from mprunner.workers.channel import Channel, Unreadable
from mprunner.workers.pulse import ANSWERED, Pulse, words_of
from mprunner.workers.service import Dispatcher, Recipe, failure_reply
from mprunner.workers.spinner import Spinner

STACK_SIGNAL = signal.SIGUSR2
SEGMENTS = bytes(8)  # starts a message about shared memory, where a request has its call id
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMEXPR")} | {
    "VECLIB_MAXIMUM_THREADS": "1"
}


@dataclass(frozen=True)
class ChildOptions:
    index: int
    control_size: int
    timed: bool
    spins: bool


def main(settings: ChildOptions, fds: list[int], recipe: Recipe | None) -> NoReturn:
    """Serve requests until told to stop. `fds`: socket, lifeline, stack log, control memory."""
    code = 1
    try:
        gc.freeze()  # inherited garbage must not run its finalizers here
        end, lifeline, log, control = fds
        for fd in fds:
            os.set_inheritable(fd, False)
        _detach(lifeline, log)
        memory = Segment(-1, settings.control_size, control).memory
        pulse = Pulse(words_of(memory, settings.index), settings.timed)
        imports.on_every_import(pulse.beat)
        pulse.beat()
        channel = Channel(socket.socket(fileno=end), blocking=True)  # closed by the exit, after the log is written
        _serve(channel, Dispatcher(pulse, recipe), pulse, settings.spins)
        code = 0
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
        _log(fds[2])
    except ConnectionError:
        code = 0  # the parent has gone
    except BaseException:
        _log(fds[2])
    finally:
        flush_output()
        os._exit(code)  # the stack below and the exit handlers belong to the parent


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _log(log: int) -> None:
    os.write(log, traceback.format_exc().encode(errors="replace"))


def _detach(lifeline: int, log: int) -> None:
    """Leave behind what belongs to the parent, and tie this process's life to it."""
    # In a group of its own the worker misses the terminal's Ctrl-C, and one signal ends it
    # together with the processes that its envs start.
    os.setpgid(0, 0)
    system.die_with(lifeline)
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    interrupts.ignore()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    faulthandler.enable(log)
    faulthandler.register(STACK_SIGNAL, log, all_threads=True)
    with open(os.devnull, "rb") as null:
        if null.fileno() != 0:
            os.dup2(null.fileno(), 0)
    _renew_output()
    pickling.become_worker()
    if (process := sys.modules.get("multiprocessing.process")) is not None:
        process.current_process()._config.pop("daemon", None)  # or envs could start no process
        process._children = set()  # type: ignore[attr-defined]
    os.environ.update(ONE_THREAD)
    if "torch" in sys.modules:
        _one_torch_thread(sys.modules["torch"])
    imports.when_torch_loads(_one_torch_thread)


def _renew_output() -> None:
    """A thread that was printing at the fork has left the stream locked, and part of its text in it."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            buffer: Any = stream.buffer  # type: ignore[union-attr]
            if type(buffer) in (io.BufferedWriter, io.BufferedRandom):
                buffer.__init__(buffer.raw)  # in place, since logging handlers refer to it
    with contextlib.suppress(Exception):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _one_torch_thread(torch: Any) -> None:
    torch.set_num_threads(1)  # also what keeps a fork from waiting for the parent's thread pool


def _serve(channel: Channel, dispatcher: Dispatcher, pulse: Pulse, spins: bool) -> None:
    segments: dict[int, Segment] = {}
    poller, spinner = select.poll(), Spinner()
    poller.register(channel.socket, select.POLLIN)
    has_request = functools.partial(poller.poll, 0)
    pid = os.getpid()
    while not dispatcher.stopped:
        if spins:
            spinner.spin(has_request)
        try:
            message, fds = channel.receive()
        except Unreadable as error:
            channel.send(failure_reply(error.head, OSError(*error.args)))
            continue
        if not message:
            return
        if message.startswith(SEGMENTS):
            wanted, new = pickle.loads(message[8:])
            segments = {key: segment for key, segment in segments.items() if key in wanted}
            for fd in fds:
                if new[0] in segments:
                    os.close(fd)
                else:
                    segments[new[0]] = Segment(new[0], new[1], fd)
            continue
        reply = dispatcher.answer(message)
        if os.getpid() != pid:
            return  # user code forked, and its child came back here
        try:
            channel.send(reply)
        except (OSError, MemoryError) as error:
            channel.send(failure_reply(message, error))
        pulse.words[ANSWERED] = pulse.call_id
        del reply
