"""A library that needs something in workers is supported by one new file."""

import shutil

import pytest

from tests.workers.watching import ROOT, environment, output_of

ADAPTER = """
import functools
import physics
from mprunner.workers.process_adapter import ProcessAdapter

def restore(plugins):
    physics.plugins = plugins

class PhysicsProcess(ProcessAdapter):
    def use_one_thread(self):
        physics.threads = 1
    def after_fork(self):
        physics.lock = "free"
    def carried_state(self):
        return functools.partial(restore, physics.plugins)
"""

PROGRAM = """
import sys, mprunner, physics
physics.plugins.append("cloth")
physics.lock = "held"
class Sim:
    def state(self):
        return physics.threads, physics.lock, physics.plugins
with mprunner.MultiProcWrapper([Sim], start_method=sys.argv[1]) as sims:
    print(*sims.exec_remote("state"), Sim().state())
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_one_new_file_sets_a_library_up_in_workers_and_leaves_the_parent_alone(method, tmp_path):
    shutil.copytree(ROOT / "mprunner", tmp_path / "mprunner")
    (tmp_path / "mprunner/adapters/physics.py").write_text(ADAPTER)
    (tmp_path / "physics.py").write_text("threads, lock, plugins = 8, 'free', []\n__version__ = '1.0'")
    output = output_of("-c", PROGRAM, method, cwd=tmp_path, env=environment(PYTHONPATH=str(tmp_path)))
    assert output == "(1, 'free', ['cloth']) (8, 'held', ['cloth'])\n"
