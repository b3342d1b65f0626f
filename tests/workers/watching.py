"""Looking at processes from outside."""

import contextlib
import gc
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
START_METHODS = ["fork", "spawn", "forkserver"]
PROMPTLY = 20  # seconds: ample on a busy machine, and far below what these tests' stuck envs would take


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.002)
    return value


def is_gone(pid):
    """Whether the process has exited. A zombie holds nothing, and a container's init may never reap it."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(pid):
    os.kill(pid, 9)
    wait_until(lambda: is_gone(pid))


def children():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def census():
    """What this process holds."""
    gc.collect()
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "shared mappings": sum(line.split()[1].endswith("s") for line in maps),
        "threads": threading.active_count(),
        "children": children(),
    }


def environment(**more):
    return os.environ | {"PYTHONPATH": str(ROOT)} | more


@contextlib.contextmanager
def python(*args, **options):
    """An interpreter in a process group of its own, as a shell would start it."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    options = {"env": environment(), "text": True, "process_group": 0} | pipes | options
    with subprocess.Popen([sys.executable, *map(str, args)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(*args, **options):
    """What an interpreter prints. It must succeed, and be silent on stderr."""
    with python(*args, **options) as process:
        out, err = process.communicate(timeout=150)
    assert (process.returncode, err) == (0, ""), out + err
    return out
