"""Once JAX has run in a process, every fork there warns. So its cases have a process of their own."""

import subprocess
import sys
from pathlib import Path


def test_jax_policies():
    cases = Path(__file__).with_name("jax_cases.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", str(cases)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_nothing_imports_jax_for_another_policy():
    program = """
import sys, mprunner
with mprunner.MultiEpisodeRunner("CartPole-v1", n_workers=0) as runner:
    runner.rollout(lambda obs: [0], 2)
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
