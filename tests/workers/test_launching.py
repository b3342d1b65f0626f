"""Every start method, from every kind of program."""

import json
import os
import sys
import textwrap

import pytest

from tests.workers.watching import PROMPTLY, START_METHODS, environment, is_gone, output_of, wait_until

DEFINITIONS = """
import dataclasses, sys
import gymnasium as gym, numpy as np
import mprunner

SCALE = 10

class Jammed(Exception):
    def __init__(self, joint, angle):
        super().__init__(f"{joint} at {angle}")

@dataclasses.dataclass
class Reading:
    value: int

class Walk(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1000, (1,)), gym.spaces.Discrete(3)
    def __init__(self, start=0):
        self.start = start
    def reset(self, *, seed=None, options=None):
        self.at = self.start
        return np.float32([self.at]), {}
    def step(self, action):
        if action == 2:
            raise Jammed("knee", 7)
        self.at += SCALE * int(action)
        return np.float32([self.at]), 0.0, False, False, {}
    def read(self, offset):
        return Reading(self.at + offset.value), "torch" in sys.modules

def check(method):
    env_id = f"Walk_{method}-v0"
    gym.register(env_id, Walk, kwargs={"start": 1}, disable_env_checker=True)
    envs = [env_id, lambda: gym.make(env_id, start=2), Walk, lambda: Walk(3)]
    with mprunner.MultiEpisodeRunner(envs, n_runners=4, n_workers=1, start_method=method) as runner:
        batch = runner.rollout(lambda obs: np.ones(len(obs), int), 2)
        assert batch.next_obs[..., 0].tolist() == [[11, 12, 10, 13], [21, 22, 20, 23]]
        assert runner.call("read", Reading(100), envs=[3]) == [(Reading(123), False)]
        try:
            runner.rollout(lambda obs: [2], 1)
        except Jammed as error:
            assert str(error) == "knee at 7"
        else:
            raise AssertionError
    assert Walk.step.__globals__ is globals() and "torch" not in sys.modules
    print(method)
"""
CALLS = f"for method in {START_METHODS}:\n    check(method)\n"
PRINTED = "".join(f"{method}\n" for method in START_METHODS)
SLOW = """
import time
def slow(obs):
    if obs[0, 0] == 0:
        print("acting", flush=True)
    time.sleep(0.01)
    return [1]
runner = mprunner.MultiEpisodeRunner(Walk, n_runners=1)
runner.rollout(slow, 100_000)
"""


@pytest.mark.parametrize("kind", ["guarded", "unguarded", "-c"])
def test_script_runs_once(kind, tmp_path):
    calls = 'if __name__ == "__main__":\n' + textwrap.indent(CALLS, "    ") if kind == "guarded" else CALLS
    source = f'print("top")\n{DEFINITIONS}\n{calls}'
    (tmp_path / "train.py").write_text(source)
    assert output_of(*(["-c", source] if kind == "-c" else ["train.py"]), cwd=tmp_path) == "top\n" + PRINTED


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_pytest(mode, tmp_path):
    folder = tmp_path / "some-checks"  # no package could have this name
    folder.mkdir()
    (tmp_path / "pytest.ini").touch()
    source = f"{DEFINITIONS}\ndef test_it():\n{textwrap.indent(CALLS, '    ')}"
    (folder / "test_walk.py").write_text(source)
    command = ["-P", "-m", "pytest", "-qs", "-p", "no:cacheprovider", f"--import-mode={mode}"]
    out = output_of(*command, cwd=tmp_path, env=environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS=""))
    assert PRINTED in out
    assert "1 passed" in out


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    from jupyter_client import KernelManager

    spec = tmp_path / "kernels" / "here" / "kernel.json"
    spec.parent.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": argv, "display_name": "here", "language": "python"}))
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager = KernelManager(kernel_name="here", transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(env=environment(), cwd=tmp_path)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(100)
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.needs_extras
def test_jupyter_kernel(kernel):
    manager, client = kernel

    def cell(source, error=None, on_text=None):
        texts = []

        def note(message):
            if message["msg_type"] == "stream":
                texts.append(message["content"]["text"])
                if on_text is not None and texts[-1].strip():
                    on_text()

        reply = client.execute_interactive(source, output_hook=note, timeout=100, stop_on_error=False)["content"]
        assert reply.get("ename") == error, "\n".join(reply.get("traceback", ()))
        return "".join(texts)

    cell(DEFINITIONS)
    assert cell(CALLS) == PRINTED
    cell(SLOW, "KeyboardInterrupt", manager.interrupt_kernel)  # once the worker's output has reached the cell
    pids = cell("print(*runner.pids)").split()
    assert cell("runner.reset(); print(runner.rollout(lambda obs: [1], 2).next_obs.max())") == "20.0\n"
    os.kill(manager.provisioner.pid, 9)
    wait_until(lambda: all(is_gone(int(pid)) for pid in pids), PROMPTLY)
