"""The three ways to start a worker process.

None uses `multiprocessing` for that, which runs an unguarded script again under `spawn`, refuses to
start children from a daemonic process, and leaves its fork server running.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any

from mprunner import interrupts
from mprunner.errors import WorkerDied
from mprunner.shm import forks
from mprunner.workers import child, output, process_adapter, signals, system
from mprunner.workers.channel import Channel
from mprunner.workers.service import Recipe

UNKNOWN_STATUS = 1 << 16  # someone else reaped the process
_SERVER_PATIENCE = 60.0
_BOOT = """\
import sys
sys.path[:], sys.argv[:], entry, args = {!r}
from mprunner.workers import start
getattr(start, entry)(*args)
"""


class Starter:
    """Starts processes that run `child.main`, and reaps them."""

    inherits = False  # whether a worker gets its recipe without pickling

    def starting(self) -> contextlib.AbstractContextManager[None]:
        """Return a context to hold around the starts of any number of workers."""
        return contextlib.nullcontext()

    def start(self, options: child.ChildOptions, fds: list[int], recipe: Recipe) -> int:
        """Start a worker and return its pid. The caller still owns `fds`."""
        raise NotImplementedError

    def reap(self, pid: int) -> int | None:
        """Return a process's exit code, which is negative for a signal, or None while it lives."""
        try:
            found, status = os.waitpid(pid, os.WNOHANG)
        except ChildProcessError:
            return UNKNOWN_STATUS if system.is_running(pid) is False else None
        return os.waitstatus_to_exitcode(status) if found else None

    def close(self) -> None:
        """Release what the starter holds. The host calls this once every worker has been reaped."""


_fork_lock = threading.RLock()  # the libraries' thread counts belong to the whole process


def _renew_fork_lock() -> None:
    global _fork_lock
    _fork_lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_fork_lock)


class Fork(Starter):
    """Forks each worker from this process."""

    inherits = True

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        process_adapter.adapters()  # imports them once, and not in each worker
        with _fork_lock, system.one_blas_thread(), forks.own_fork():
            yield

    def start(self, options: child.ChildOptions, fds: list[int], recipe: Recipe | None) -> int:
        output.flush()  # or the child would print the buffered text again
        # A signal that reached the child before `main` would make it run the parent's code.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*multi-threaded.*", DeprecationWarning)
                pid = os.fork()
            if pid == 0:
                atexit._clear()  # they are the parent's
                child.main(options, fds, recipe)
            return pid
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Spawn(Starter):
    """Starts a new interpreter for each worker."""

    def __init__(self) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, options: child.ChildOptions, fds: list[int], recipe: Recipe) -> int:
        process = _launch("run_worker", (vars(options), fds), fds)
        self._processes[process.pid] = process
        return process.pid

    def reap(self, pid: int) -> int | None:
        process = self._processes[pid]
        if process.returncode is None:  # an interrupt inside `poll` can leave it locked for ever
            process.returncode = super().reap(pid)
        return process.returncode


class ForkServer(Starter):
    """Spawns one clean interpreter, which imports `preload` once and forks each worker."""

    def __init__(self, preload: str) -> None:
        self._preload, self._asked = preload, 0
        self._server: subprocess.Popen[bytes] | None = None

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        with interrupts.held():
            if self._server is None or self._server.poll() is not None:
                self._start_server()
        self._ask(None, [])  # the wait for its imports, which Ctrl-C may end
        yield

    def _start_server(self) -> None:
        self.close()
        ours, theirs = system.message_pair()
        with theirs, contextlib.ExitStack() as on_error:
            on_error.callback(ours.close)
            self._channel = Channel(ours, blocking=True)
            args = theirs.fileno(), self._preload, os.getpid(), signals.handled_here()
            self._server = _launch("run_server", args, [theirs.fileno()])
            on_error.pop_all()

    def start(self, options: child.ChildOptions, fds: list[int], recipe: Recipe) -> int:
        return int(self._ask(options, fds))

    def reap(self, pid: int) -> int | None:
        if system.is_running(pid):
            return None
        try:
            code: int | None = self._ask(pid, [])
        except WorkerDied:
            return super().reap(pid)
        return code

    def _ask(self, question: child.ChildOptions | int | None, fds: list[int]) -> Any:
        """Have the server fork a worker with these options, or reap this pid. None only waits until it is ready."""
        if self._server is None:
            raise WorkerDied("the fork server has died")
        self._asked += 1  # a question that Ctrl-C interrupted has left its answer behind
        deadline, pid = time.monotonic() + _SERVER_PATIENCE, self._server.pid
        with contextlib.suppress(ConnectionError):
            self._channel.send(pickle.dumps((self._asked, question)), fds)
            while time.monotonic() < deadline:
                if not self._channel.wait(0.2):
                    if super().reap(pid) is None:  # a datagram socket does not tell that its peer has gone
                        continue
                    break
                message = self._channel.receive()[0]
                if not message:
                    break
                number, answer = pickle.loads(message)
                if number == self._asked and isinstance(answer, OSError):
                    raise answer
                if number == self._asked:
                    return answer
        self.close()
        raise WorkerDied(f"the fork server (pid {pid}) has died or stopped answering")

    def close(self) -> None:
        with interrupts.held():
            if self._server is not None:
                server, self._server = self._server, None
                server.kill()  # first, or it would begin to exit and be cut off in an exit handler, such as coverage's
                self._channel.close()
                server.wait()


def _launch(entry: str, args: tuple[Any, ...], fds: list[int]) -> subprocess.Popen[bytes]:
    """Start an interpreter that calls this module's function `entry` with `args`."""
    path = [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]
    path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
    code = _BOOT.format((path, sys.argv, entry, args))
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    with signals.blocked_in_new_programs():
        return subprocess.Popen(
            [sys.executable, *flags, "-c", code],
            pass_fds=fds,
            stdin=subprocess.DEVNULL,
            env=os.environ | process_adapter.ONE_THREAD,
            process_group=0,
        )


def run_worker(options: dict[str, Any], fds: list[int]) -> None:
    """Be a spawned worker. A new interpreter starts here."""
    child.main(child.ChildOptions(**options), fds, None)


def run_server(fd: int, preload: str, parent: int, handled_signals: list[int]) -> None:
    """Be the fork server, until the parent hangs up or is gone. A new interpreter starts here."""
    signals.leave_to(parent, handled_signals)
    __import__(preload)
    process_adapter.adapters()
    channel, fork = Channel(socket.socket(fileno=fd), blocking=True), Fork()
    os.register_at_fork(after_in_child=channel.close)
    while os.getppid() == parent:
        if not channel.wait(0.5):  # a child that the user forked may keep the socket open
            continue
        message, fds = channel.receive()
        if not message:
            break
        number, question = pickle.loads(message)
        try:
            answer: Any = None
            if isinstance(question, child.ChildOptions):
                if len(fds) < 4:
                    raise OSError(errno.EMFILE, "Too many open files in the fork server")
                answer = fork.start(question, fds, None)
            elif question is not None:
                answer = fork.reap(question)
        except OSError as error:
            answer = error
        for received in fds:
            os.close(received)
        with contextlib.suppress(ConnectionError):
            channel.send(pickle.dumps((number, answer)))
