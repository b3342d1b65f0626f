"""Run by test_devices.py, in an interpreter that may have the pretend device."""

import copy
import itertools
import os

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from mprunner import MultiEpisodeRunner, RunningNorm, gae
from mprunner.replay import ReplayBuffer
from tests.envs import Counting
from tests.policy.pretend_device import DEVICE, traffic
from tests.reference import assert_same, fields

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def central(dtype=np.float32, **options):
    def make():
        space = gym.spaces.Box(0, 200, (4,), dtype)
        return gym.wrappers.TransformObservation(Counting(), lambda obs: (obs % 200).astype(dtype), space)

    return MultiEpisodeRunner(make, n_runners=4, envs_per_runner=2, inference="central", **options)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = RunningNorm(4), nn.Linear(4, 3)

    def forward(self, obs):
        logits = self.layer(self.norm(obs) / 10)
        action = (logits + torch.rand_like(logits)).argmax(1)
        more = {"sign": logits > 0, "half": logits.bfloat16()[:, 1], "same": self.layer.bias[:1].expand(len(obs))}
        return {"action": action, "logits": logits, "more": more}


class Remembering(Agent):
    def initial_state(self, count):
        return {"sum": self.layer.bias.new_zeros(count, 3), "turned": self.layer.bias.new_ones(3, count)}

    def forward(self, obs, state):
        output = super().forward(obs)
        total = state["sum"] + output["logits"] * state["turned"].T
        return output | {"total": total, "state": {"sum": total, "turned": total.tanh().T}}


@pytest.mark.parametrize("kind", [Agent, Remembering])
@pytest.mark.parametrize("options", [{}, {"cohorts": 2}, {"batch": False}, {"dtype": np.float64}])
def test_the_device_gives_what_the_cpu_gives(kind, options):
    agent, runs = kind(), []
    for policy in (agent, copy.deepcopy(agent).to(DEVICE)):
        with central(**options) as runner:
            batch = runner.rollout(policy, 12)
            runs.append([fields(batch), batch.final_state, *map(fields, runner.episodes(policy, 11))])
    assert_same(*runs)


@pytest.mark.parametrize("kind", [Agent, Remembering])
@pytest.mark.parametrize(("dtype", "sent"), [(np.uint8, torch.uint8), (np.float16, torch.float16)])
def test_each_step_sends_the_observations_as_they_are_and_fetches_once(kind, dtype, sent):
    policy, logs = kind().to(DEVICE), []
    with central(dtype) as runner:
        for steps in (1, 10, 30):
            traffic.clear()
            runner.rollout(policy, steps)
            logs.append(traffic.copy())
    assert logs[2].count(("up", sent, 8 * 4)) == 30
    downs = [sum(way == "down" for way, _, _ in log) for log in logs]
    assert downs[2] - downs[1] == 20
    assert sum(entry[:2] == ("up", torch.float32) for entry in logs[2]) <= 4  # the state, as the call begins


def test_a_stream_acts_with_a_copy_on_the_device(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import tests.policy.pretend_device")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.getcwd()}")

    class Telling(Remembering):
        def forward(self, obs, state):
            assert obs.device == self.layer.weight.device == self.home == DEVICE
            return super().forward(obs, state) | {"pid": np.full(len(obs), os.getpid())}

    original, runs = Telling(), []
    for streams in (True, False):
        agent = copy.deepcopy(original).to(DEVICE)
        agent.home, batches = DEVICE, []
        with central(cohorts=2) as runner:
            rollouts = (runner.rollout(agent, 5) for _ in itertools.count())
            source = runner.stream(agent, 5) if streams else (old for old, _ in itertools.pairwise(rollouts))
            for batch in itertools.islice(source, 6):
                batches.append(fields(batch))
                agent.layer.bias.data += 0.1
        assert [os.getpid() in batch["extras"].pop("pid") for batch in batches] == [True] + [not streams] * 5
        runs.append(batches)
    assert_same(*runs)


def test_results_reach_a_device_without_float64():
    with central(np.float64) as runner:
        buffer = ReplayBuffer(100, runner.observation_space, runner.action_space)
        runner.fill(buffer, "random", 5)
        batch = runner.rollout("random", 10)
        others = [*runner.collect("random", 2, store=True), *runner.episodes("random", 1), buffer.sample(4)]
    for result in (batch, *others):
        moved = result.torch(DEVICE)
        assert moved.obs.device == moved.reward.device == DEVICE
        assert_same(moved.obs.cpu().numpy(), result.obs.astype(np.float32))
    moved = batch.torch(DEVICE)
    assert gae(moved, moved.obs[..., 0], lambda obs: obs[..., 0])[0].device == DEVICE


def made_there():
    with DEVICE:
        return RunningNorm(4)


@pytest.mark.parametrize(
    "make", [made_there, lambda: RunningNorm(4).to(DEVICE), lambda: RunningNorm(4).to(DEVICE, torch.float32)]
)
def test_a_running_norm_keeps_its_precision_beside_a_device_without_float64(make):
    norm, expected, rows = make(), RunningNorm(4), np.random.default_rng(0).normal(1e3, 1, (50, 4))
    for one in (norm, expected):
        one.update(rows)
        one.update(torch.tensor(rows, dtype=torch.float32).to(one.shift.device))
    assert norm.shift.device == DEVICE
    assert_same([norm(rows), norm.mean.numpy()], [expected(rows), expected.mean.numpy()])
    loaded = make()
    loaded.load_state_dict(norm.state_dict())
    assert_same([value.numpy() for value in loaded.cpu().buffers()], [value.numpy() for value in expected.buffers()])
