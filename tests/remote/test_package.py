import re
import subprocess
import sys
from pathlib import Path

import pytest
from gymnasium.spaces import Discrete

import mprunner.remote
from mprunner import installing
from mprunner.replay import ReplayBuffer
from tests.envs import Counting

ROOT = Path(__file__).parents[2]


def python(*args):
    return subprocess.run([sys.executable, *args], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_public_names():
    expected = "RefusedError RemoteEnvClient RemoteEnvServer RemoteStep SendError StepData StepSender StepServer"
    assert mprunner.remote.__all__ == [*expected.split(), "make_credentials"]
    assert all(getattr(mprunner.remote, name).__name__ == name for name in mprunner.remote.__all__)


@pytest.mark.parametrize(
    ("missing", "works", "fails"), [("grpc", "RemoteEnvServer", "StepSender"), ("zmq", "StepServer", "RemoteEnvClient")]
)
def test_each_transport_needs_only_its_own_extra(missing, works, fails):
    code = f"""
import sys
sys.modules[{missing!r}] = None
from mprunner.remote import {works}
assert "torch" not in sys.modules
try:
    from mprunner.remote import {fails}
except ModuleNotFoundError as error:
    print(error)
"""
    assert installing.command(missing) in python("-c", code)


def test_the_grpc_example_stores_its_robots_steps():
    assert int(re.search(r"stored (\d+)", python("examples/grpc_steps.py", "--episodes", "20"))[1]) > 2 * 20 * 8


def test_the_zeromq_example_balances_its_poles():
    output = python("examples/zmq_envs.py", "--episodes", "2")
    assert output.count("return 500") == 2 and "ended with [0, 0]" in output


def test_a_sender_that_is_never_stopped_flushes_at_exit():
    with mprunner.remote.StepServer(ReplayBuffer(9, Discrete(2), Discrete(2))) as server:
        python("-c", f"import mprunner.remote as r; r.StepSender('127.0.0.1', {server.port}, 0).collect(1, 1, 1, True)")
    assert len(server.buffer) == 1


def test_servers_that_are_never_stopped_do_not_hold_up_exit(keys):
    code = f"""
import mprunner.remote as r, mprunner.replay, gymnasium.spaces as s
steps = r.StepServer(mprunner.replay.ReplayBuffer(9, s.Discrete(2), s.Discrete(2)))
steps.start()
envs = r.RemoteEnvServer(credentials={str(keys / "server.json")!r})
print(steps.port, envs.get_address_port()[1], flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        steps, envs = map(int, process.stdout.readline().split())
        client = mprunner.remote.RemoteEnvClient(Counting(), "127.0.0.1", envs, credentials=keys / "client.json")
        with client, mprunner.remote.StepSender("127.0.0.1", steps, 0, max_bytes=1) as sender:
            client.connect()
            sender.collect(1, 1, 1, True)
            while len(sender._queue):
                sender._thread.join(0.001)
            try:
                process.communicate(b"\n", timeout=60)
            finally:
                process.kill()
    assert process.returncode == 0
