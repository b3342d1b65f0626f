"""What the stepping loop relies on in a `Binding`, and that a new library needs only one file."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mprunner
from mprunner import Policy
from mprunner.policy.binding import Binding, Setting
from mprunner.spaces import casting

LIBRARY = """
class Grid:
    def __init__(self, values):
        self.values = values

class Model:
    def infer(self, grid):
        return Grid((grid.values[:, 2] > 0).astype(int))

    __call__ = None.__eq__  # not how this library's models are called
"""
ADAPTER = """
import gridlib
from mprunner.policy.adapter import Converters, PolicyAdapter
from mprunner.spaces.casting import ArrayAdapter

class Arrays(ArrayAdapter):
    def matches(self, cls):
        return cls is gridlib.Grid

    def to_numpy(self, value):
        return value.values

class Grids(Converters):
    def for_obs(self, dtype):
        return lambda column: gridlib.Grid(column.copy())

class Models(PolicyAdapter):
    def matches(self, policy):
        return isinstance(policy.obj, gridlib.Model)

    def bind(self, policy, setting):
        call = super().bind(policy, setting)
        call.function, call.converters = policy.obj.infer, Grids()
        return call
"""
PROGRAM = """
import sys, gridlib, mprunner

with mprunner.MultiEpisodeRunner("CartPole-v1", n_runners=2, n_workers=1) as runner:
    batch = runner.rollout(gridlib.Model(), 30)
assert (batch.action == (batch.obs[..., 2] > 0)).all() and 0 < batch.action.mean() < 1
assert "torch" not in sys.modules
"""


def test_a_new_library_is_one_file(tmp_path):
    shutil.copytree(Path(mprunner.__file__).parent, tmp_path / "mprunner")
    (tmp_path / "gridlib.py").write_text(LIBRARY + "\n__version__ = '1.0'")
    (tmp_path / "mprunner/adapters/gridlib.py").write_text(ADAPTER)
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, check=True)


def bound(policy):
    return Binding(Policy(policy), Setting())


def test_a_function_gets_copies_and_text_as_a_tuple():
    binding, column = bound(lambda obs: obs), np.arange(3.0)
    for convert in (binding.obs_converter(column.dtype), binding.input_converter(column.dtype)):
        convert(column)[...] = 9
    assert column.tolist() == [0, 1, 2]
    assert binding.input_converter(np.dtype(object))(np.array(["a", "b"], object)) == ("a", "b")


@pytest.mark.needs_extras
def test_a_module_gets_copies_in_its_own_dtype_and_runs_without_gradients():
    import torch

    network = torch.nn.Linear(1, 1).double()
    network.initial_state = lambda count: network.bias.expand(count) * 2
    binding = bound(network)
    for given, expected in [(np.float32, torch.float64), (np.float64, torch.float64), (np.uint8, torch.uint8)]:
        column = np.zeros((2, 1), given)
        tensor = binding.obs_converter(column.dtype)(column).add_(1)
        assert tensor.dtype == expected and not column.any()
    output = binding.function(tensor.double())
    assert torch.is_grad_enabled() and not output.requires_grad and not binding.initial_state(2).requires_grad
    assert binding.fetch(output) is output and binding.needs_fetching is False
    assert casting.converter_for(type(output)) is torch.Tensor.numpy and casting.converter_for(list) is None
