"""Which modules count as the libraries that have adapters."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys, types, unittest.mock
import gymnasium, numpy as np
import mprunner

{before}

def policy(obs):
    {inside}
    return np.zeros(len(obs), int)

with mprunner.MultiEpisodeRunner("CartPole-v1", n_runners=1) as runner:
    assert runner.rollout(policy, 5).reward.sum() == 5
    runner.load_state_dict(runner.state_dict())
"""
NAMES = ("mujoco", "pygame", "gym", "jax", "torch")


def run(folder, before="", inside="pass"):
    program = PROGRAM.format(before=before, inside=inside)
    return subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("file", ["{}.py", "{}/__init__.py"])
@pytest.mark.parametrize("where", ["before", "inside"])
def test_the_users_own_module_may_have_a_librarys_name(file, where, tmp_path):
    for name in NAMES:
        (tmp_path / file.format(name)).parent.mkdir(exist_ok=True)
        (tmp_path / file.format(name)).write_text("SPEED = 1")
    result = run(tmp_path, **{where: f"import {', '.join(NAMES)}"})
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("module", ["gymnasium", "types.ModuleType(name)", "unittest.mock.MagicMock()"])
def test_an_alias_or_a_stub_is_not_the_library(module, tmp_path):
    result = run(tmp_path, f"sys.modules.update({{name: {module} for name in {NAMES}}})")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(("folder", "source"), [("site-packages", ""), ("checkout", "__version__ = '99'")])
def test_an_adapter_that_fails_against_the_library_itself_is_reported(folder, source, tmp_path):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "jax.py").write_text(source)
    result = run(tmp_path, f"sys.path.insert(0, {folder!r}); import jax")
    assert result.returncode == 1 and "adapters/jax/" in result.stderr
