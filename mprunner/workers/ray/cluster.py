"""A local Ray cluster that contacts nothing but loopback, for users who have joined none."""

from __future__ import annotations

import contextlib
import os
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mprunner import arguments, installing

NODE_OPTIONS: dict[str, Any] = {"include_dashboard": False, "resources": {"TPU": 0}}
"""Looking for a TPU asks a cloud's metadata service."""

_lock = threading.Lock()
_owned = contextlib.ExitStack()
_users = 0


@contextlib.contextmanager
def loopback_only() -> Iterator[Mapping[str, str]]:
    """Yield the environment variables under which Ray must be started, and keep alive what they name.

    By default Ray probes a public DNS address to learn its own, posts a usage report, and asks
    cloud metadata addresses unless it finds a bootstrap file in the home folder.
    """
    with tempfile.TemporaryDirectory(prefix="mprunner-ray") as home, socket.socket() as nowhere:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        nowhere.bind(("127.0.0.1", 0))  # it never listens, so a report is refused
        variables = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),  # where `pip install --user` puts packages, by default under HOME
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{nowhere.getsockname()[1]}/",
            "no_proxy": ",".join(filter(None, ["127.0.0.1,localhost", os.environ.get("no_proxy")])),
        }
        installing.require("ray", "ray")
        constants: Any = sys.modules["ray._private.ray_constants"]  # read from the environment on import
        enabled, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
        # Ray keeps a cluster's token in the home folder, and remembers the first that it has read.
        tokens = sys.modules["ray._raylet"].AuthenticationTokenLoader.instance()
        tokens.reset_cache()
        try:
            yield variables
        finally:
            tokens.reset_cache()
            constants.ENABLE_RAY_CLUSTER = enabled


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the processes that are started meanwhile."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Use the user's cluster, or else a local one that ends with the last runner on it."""
    global _users
    ray = installing.require("ray", "ray")
    with _lock:
        if not ray.is_initialized():
            if (address := os.environ.get("RAY_ADDRESS", "").strip()) not in ("", "local"):
                arguments.warn(
                    f"RAY_ADDRESS is {address!r}, but this program has joined no cluster, so all workers run on this "
                    "machine. To use that cluster, call ray.init() before you make the runner."
                )
            with contextlib.ExitStack() as stack:
                variables = stack.enter_context(loopback_only())
                stack.callback(ray.shutdown)
                with environment(variables):
                    ray.init(address="local", logging_level="WARNING", **NODE_OPTIONS)
                _owned.push(stack.pop_all())
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _owned.close()
