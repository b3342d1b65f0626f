"""A worker imports each module and loads each policy once, which must not show in any runner's random numbers."""

import importlib
import random
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch

from mprunner import MultiEpisodeRunner
from tests.reference import assert_same

SOURCE = """
import random
import numpy as np
import torch

{on_import}


class Noisy(torch.nn.Linear):
    def forward(self, obs):
        return torch.randn(len(obs), 1) + float(np.random.rand() + random.random())


class Setting:
    pass
"""
ON_IMPORT = {
    "draws": "torch.nn.Linear(3, 1), np.random.rand(), random.random()",
    "seeds": "torch.manual_seed(0), np.random.seed(0), random.seed(0)",
}


def noise(obs):
    return torch.randn(len(obs), 1) + float(np.random.rand() + random.random())


def plain_batch(steps=6):
    with MultiEpisodeRunner("Pendulum-v1", n_runners=3, n_workers=0) as runner:
        return runner.rollout(noise, steps).copy()


@pytest.fixture(params=ON_IMPORT)
def unimported(request, tmp_path, monkeypatch):
    name = f"module_that_{request.param}"
    (tmp_path / f"{name}.py").write_text(SOURCE.format(on_import=ON_IMPORT[request.param]))
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    sys.modules.pop(name, None)


@pytest.mark.parametrize("n_workers", [1, 3])
def test_a_policy_from_a_module_that_the_workers_lack(unimported, n_workers):
    with MultiEpisodeRunner("Pendulum-v1", n_runners=3, n_workers=n_workers) as runner:
        batch = runner.rollout(importlib.import_module(unimported).Noisy(3, 1), 6)
    assert_same(batch.action, plain_batch().action)


def test_a_value_from_such_a_module(unimported):
    with MultiEpisodeRunner("Pendulum-v1", n_runners=3, n_workers=2) as runner:
        runner.set_attr("setting", importlib.import_module(unimported).Setting())
        assert_same(runner.rollout(noise, 6).action, plain_batch().action)


@pytest.mark.parametrize("n_workers", [0, 2])
def test_an_import_in_the_middle_of_a_step(unimported, n_workers):
    class Importing(gym.Wrapper):
        def step(self, action):
            importlib.import_module(unimported)
            return super().step(action)

    with MultiEpisodeRunner(lambda: Importing(gym.make("Pendulum-v1")), n_runners=3, n_workers=n_workers) as runner:
        assert_same(runner.rollout(noise, 6).action, plain_batch().action)


def test_the_users_own_imports_still_seed_their_own_streams(unimported):
    plain_batch()
    before = random.getstate()
    importlib.import_module(unimported)
    assert random.getstate() != before


class Rebuilt:
    def __init__(self):
        self.network = torch.nn.Linear(3, 1)

    def __call__(self, obs):
        return noise(obs)

    def __setstate__(self, state):
        self.__init__()
        self.network.load_state_dict(state["network"].state_dict())


@pytest.mark.parametrize("n_workers", [0, 1, 3])
def test_a_policy_that_draws_while_it_is_loaded(n_workers):
    with MultiEpisodeRunner("Pendulum-v1", n_runners=3, n_workers=n_workers) as runner:
        policy = Rebuilt()
        actions = np.concatenate([runner.rollout(policy, 2).action for _ in range(3)])
    assert_same(actions, plain_batch().action)


PROGRAM = """
import sys
from mprunner import MultiEpisodeRunner

def noise(obs):
    import torch
    return torch.randn(len(obs), 1)

for n_workers in (1, 0):
    assert "torch" not in sys.modules
    with MultiEpisodeRunner("Pendulum-v1", n_runners=2, n_workers=n_workers) as runner:
        print(runner.rollout(noise, 3).action.tolist())
"""


def test_torch_has_the_runners_stream_as_soon_as_a_policy_imports_it():
    with MultiEpisodeRunner("Pendulum-v1", n_runners=2, n_workers=0) as runner:
        expected = runner.rollout(lambda obs: torch.randn(len(obs), 1), 3).action.tolist()
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert printed.splitlines() == [str(expected)] * 2
