"""The three ways to start a worker process.

None uses `multiprocessing`, which runs an unguarded script again under `spawn`, refuses to start
children from a daemonic process, and leaves its fork server running.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from mprunner.errors import WorkerDied
from mprunner.shm import forks
from mprunner.workers import child, system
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
        """Held around the starts of any number of workers."""
        return contextlib.nullcontext()

    def start(self, settings: child.Settings, fds: list[int], recipe: Recipe) -> int:
        """The new worker's pid. The caller still owns `fds`."""
        raise NotImplementedError

    def reap(self, pid: int) -> int | None:
        """The exit code, negative for a signal. None while the process lives."""
        try:
            found, status = os.waitpid(pid, os.WNOHANG)
        except ChildProcessError:
            return UNKNOWN_STATUS if not _exists(pid) else None
        return os.waitstatus_to_exitcode(status) if found else None

    def close(self) -> None:
        """Called once every worker has been reaped."""


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


class Fork(Starter):
    inherits = True

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        with system.one_blas_thread(), forks.own_fork():
            yield

    def start(self, settings: child.Settings, fds: list[int], recipe: Recipe | None) -> int:
        child.flush_output()  # or the child would print the buffered text again
        # A Ctrl-C that reached the child before `main` would make it run the parent's code.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*multi-threaded.*", DeprecationWarning)
                pid = os.fork()
            if pid == 0:
                child.main(settings, fds, recipe)
            return pid
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Spawn(Starter):
    def __init__(self) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, settings: child.Settings, fds: list[int], recipe: Recipe) -> int:
        process = _launch("run_worker", (vars(settings), fds), fds)
        self._processes[process.pid] = process
        return process.pid

    def reap(self, pid: int) -> int | None:
        code = self._processes[pid].poll()
        if code is not None:
            del self._processes[pid]
        return code


class ForkServer(Starter):
    """Spawns one clean interpreter, which imports `preload` once and forks each worker."""

    def __init__(self, preload: str) -> None:
        ours, theirs = system.message_pair()
        self._channel = Channel(ours, blocking=True)
        ours.settimeout(_SERVER_PATIENCE)
        self._asked = 0
        with theirs, contextlib.ExitStack() as on_error:
            on_error.callback(ours.close)
            self._server = _launch("run_server", (theirs.fileno(), preload, os.getpid()), [theirs.fileno()])
            on_error.pop_all()

    def start(self, settings: child.Settings, fds: list[int], recipe: Recipe) -> int:
        return int(self._ask(settings, fds))

    def reap(self, pid: int) -> int | None:
        try:
            code: int | None = self._ask(pid, [])
        except WorkerDied:
            return super().reap(pid)
        return code

    def _ask(self, question: child.Settings | int, fds: list[int]) -> Any:
        self._asked += 1  # a question that Ctrl-C interrupted has left its answer behind
        with contextlib.suppress(ConnectionError, TimeoutError):
            self._channel.send(pickle.dumps((self._asked, question)), fds)
            while message := self._channel.receive()[0]:
                number, answer = pickle.loads(message)
                if number == self._asked and isinstance(answer, OSError):
                    raise answer
                if number == self._asked:
                    return answer
        self._server.kill()
        raise WorkerDied(f"the fork server (pid {self._server.pid}) has died or stopped answering")

    def close(self) -> None:
        self._channel.close()
        self._server.kill()
        self._server.wait()


def _launch(entry: str, args: tuple[Any, ...], fds: list[int]) -> subprocess.Popen[bytes]:
    path = [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]
    path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
    code = _BOOT.format((path, sys.argv, entry, args))
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return subprocess.Popen(
        [sys.executable, *flags, "-c", code],
        pass_fds=fds,
        stdin=subprocess.DEVNULL,
        env=os.environ | child.ONE_THREAD,
        process_group=0,
    )


def run_worker(settings: dict[str, Any], fds: list[int]) -> None:
    child.main(child.Settings(**settings), fds, None)


def run_server(fd: int, preload: str, parent: int) -> None:
    __import__(preload)
    channel, fork = Channel(socket.socket(fileno=fd), blocking=True), Fork()
    channel.socket.settimeout(0.5)  # a child that the user forked may keep the socket open
    os.register_at_fork(after_in_child=channel.close)
    while os.getppid() == parent:
        try:
            message, fds = channel.receive()
        except TimeoutError:
            continue
        if not message:
            break
        number, question = pickle.loads(message)
        try:
            answer: Any = fork.reap(question) if isinstance(question, int) else fork.start(question, fds, None)
        except OSError as error:
            answer = error
        for received in fds:
            os.close(received)
        with contextlib.suppress(ConnectionError):
            channel.send(pickle.dumps((number, answer)))
