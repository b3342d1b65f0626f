"""`stream` under central inference: a copy acts while the user learns, and gives the policy's own bits."""

import collections
import importlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import SAC

from mprunner import MultiEpisodeRunner, Policy, WorkerDied, accelerate
from tests.envs import Counting, check_rollout, cycle
from tests.reference import assert_same, fields
from tests.test_multi import Lstm
from tests.workers.watching import children

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SCHEDULE = {"epsilon": 0.0}
LOCK, PASSES = threading.Lock(), multiprocessing.Value("q")


def central(env=Counting, **options):
    return MultiEpisodeRunner(env, **{"n_runners": 4, "envs_per_runner": 2, "inference": "central"} | options)


class Sampling(torch.nn.Module):
    def __init__(self, width=8):
        super().__init__()
        layers = torch.nn.Linear(4, width), torch.nn.Dropout(), torch.nn.Linear(width, width), torch.nn.Linear(width, 3)
        self.net = torch.nn.Sequential(*layers)

    def forward(self, obs):
        logits = self.net(obs).tanh()
        logits = logits + torch.randn_like(logits)
        return {"action": torch.distributions.Categorical(logits=logits).sample(), "logits": logits}


class Exploring(torch.nn.Linear):
    """It reads a global of an importable module, and only later begins to draw from numpy's and Python's streams."""

    def forward(self, obs):
        with LOCK:
            if SCHEDULE["epsilon"] and random.random() < SCHEDULE["epsilon"]:
                return np.random.randint(3, size=len(obs))
            return super().forward(obs).argmax(1)


class OwnGenerator(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.rng = np.random.default_rng(0)

    def forward(self, obs):
        return self.rng.integers(3, size=len(obs))


class Decaying(torch.nn.Linear):
    calls = 0

    def forward(self, obs):
        self.calls += 1
        return np.full(len(obs), self.calls % 3)


class Locking(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.lock = threading.Lock()

    def forward(self, obs):
        return super().forward(obs).argmax(1)


def learn(network):
    """Changes all that a policy may read, with numbers from the user's own streams."""
    SCHEDULE["epsilon"] = random.random()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += torch.randn_like(parameter) * np.random.rand() / 10


def trained(make, wrap, streams, lag=1, env=Counting, **options):
    """Some batches, and the user's next random numbers. Without `streams`, `rollout` makes them in that order."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    SCHEDULE["epsilon"], made = 0.0, make()
    policy, network, found = wrap(made), getattr(made, "policy", made), []
    with central(env, **options) as runner:
        stream = runner.stream(policy, 6, lag) if streams else None
        ahead = collections.deque(runner.rollout(policy, 6) for _ in range(0 if streams else lag))
        for _ in range(4):
            ahead.append(next(stream) if streams else runner.rollout(policy, 6))
            batch = ahead.popleft()
            found.append([fields(batch), batch.initial_state, batch.final_state, batch.inputs])
            learn(network)
    return [*found, torch.rand(2).numpy(), np.random.rand(), random.random()]


def as_it_is(policy):
    return policy


def wanting_inputs(network):
    return Policy(lambda obs, prev_action: network(torch.tensor(obs) + prev_action[0])).with_inputs("prev_action")


CASES = {
    "sampling": (Sampling, as_it_is, {}),
    "large": (lambda: Sampling(1500), as_it_is, {}),
    "lag 3": (Sampling, as_it_is, {"lag": 3}),
    "cohorts": (Sampling, as_it_is, {"cohorts": 2}),
    "spawn": (lambda: Exploring(4, 3), as_it_is, {"start_method": "spawn", "n_workers": 1}),
    "counting": (lambda: Decaying(4, 3), as_it_is, {}),
    "globals": (lambda: Exploring(4, 3), as_it_is, {}),
    "recurrent": (Lstm, as_it_is, {"cohorts": 2, "n_workers": 3}),
    "inputs": (Sampling, wanting_inputs, {}),
    "accelerated": (Sampling, accelerate, {}),
    "unbatched": (OwnGenerator, as_it_is, {"batch": False}),
    "list": (Sampling, lambda one: [one, cycle, one, Policy(one)], {"batch": False}),
    "gSDE": (lambda: SAC("MlpPolicy", "Pendulum-v1", use_sde=True, seed=0), as_it_is, {"env": "Pendulum-v1"}),
    "RecurrentPPO": (lambda: RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0), as_it_is, {"env": "CartPole-v1"}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_stream_gives_the_bits_of_rollouts_and_leaves_the_users_streams_alone(case):
    make, wrap, options = CASES[case]
    assert_same(trained(make, wrap, True, **options), trained(make, wrap, False, **options))


def test_the_copy_follows_autocast():
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert_same(trained(Sampling, as_it_is, True), trained(Sampling, as_it_is, False))


@pytest.mark.parametrize(("make", "reason"), [(OwnGenerator, "a generator of its own"), (Locking, "'lock'")])
def test_a_policy_that_no_copy_can_stand_for_acts_itself_after_a_warning(make, reason):
    with pytest.warns(RuntimeWarning, match=f"nothing overlaps.*{reason}") as caught:
        streamed = trained(make, as_it_is, True)
    assert len(caught) == 1
    assert_same(streamed, trained(make, as_it_is, False))


PROJECT = """
import os, types
import numpy as np
import space.config

def plain(obs):
    return np.full(len(obs), space.config.CHOICE)

def by_environment(obs):
    return np.full(len(obs), int(os.environ["CHOICE"]))

def held(obs):
    return np.full(len(obs), space.config.run.choice)

def logging_later(obs):
    if space.config.CHOICE:
        space.config.run.log.write("")
    return plain(obs)

def importing_late(obs):
    from space import config
    return np.full(len(obs), config.CHOICE)
"""


@pytest.mark.parametrize("name", ["plain", "by_environment", "held", "logging_later", "importing_late"])
def test_a_schedule_in_the_users_own_package_takes_effect(name, tmp_path, monkeypatch):
    (tmp_path / "space").mkdir()
    (tmp_path / "space/config.py").write_text("CHOICE = 0")
    (tmp_path / "space/acting.py").write_text(PROJECT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CHOICE", "0")
    for module in ("space", "space.config", "space.acting"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    policy, config, choices = getattr(importlib.import_module("space.acting"), name), sys.modules["space.config"], []
    with central() as runner, (tmp_path / "log").open("w") as log:
        config.run = types.SimpleNamespace(choice=0, log=log)
        for batch in itertools.islice(runner.stream(policy, 64), 4):
            choices.append(np.unique(batch.action).item())
            os.environ["CHOICE"] = "1"
            config.CHOICE = config.run.choice = 1
    assert choices == [0, 0, 1, 1]


def counted(obs):
    PASSES.value += 1
    return cycle(obs)


def test_the_next_batch_is_collected_while_the_caller_has_control():
    with central() as runner:
        stream = runner.stream(counted, 1000)
        next(stream)
        PASSES.value, deadline = 0, time.monotonic() + 30
        check_rollout(next(stream))
        PASSES.value = 0
        while not PASSES.value:
            assert time.monotonic() < deadline
            time.sleep(0.001)


class Switched:
    def __init__(self):
        self.does, self.count = "nothing", 0

    def __call__(self, obs):
        if self.does == "count":
            self.count += 1
        elif self.does == "raise" and obs[0, 2] == 10:
            raise Refusal("no")
        elif self.does == "die" and obs[0, 2] == 10:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"action": cycle(obs), "pid": np.full(len(obs), os.getpid()), "time": np.full(len(obs), time.time())}


class Refusal(Exception):
    pass


def test_what_the_copy_changes_in_itself_reaches_the_users_policy():
    policy = Switched()
    with central() as runner:
        stream = runner.stream(policy, 4)
        pids = [next(stream).extras["pid"][0, 0] for _ in range(3)]
        policy.does = "count"
        pids += [batch.extras["pid"][0, 0] for batch in itertools.islice(stream, 6)]
        assert policy.count == 5 * 4
        policy.count = 100  # while a batch that began at 20 is in flight
        next(stream), next(stream)
    assert pids[0] == os.getpid() and os.getpid() not in pids[1:] and policy.count == 104


@pytest.mark.parametrize(("does", "error"), [("raise", Refusal), ("die", WorkerDied)])
def test_the_copys_failure_reaches_the_caller(does, error):
    policy = Switched()
    with central(lambda: Counting(100), cohorts=2) as runner:
        workers, stream = children(), runner.stream(policy, 4)
        next(stream)
        policy.does = does
        with pytest.raises(error):
            list(itertools.islice(stream, 3))
        assert children() == workers
        check_rollout(runner.rollout(cycle, 5))


class Fragile(Counting):
    fate = None

    def step(self, action):
        if self.fate == "raise" and self.t == 1:
            raise Refusal("env")
        if self.t == 1 and self.fate and os.path.exists(self.fate):
            os.remove(self.fate)
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


@pytest.mark.parametrize("options", [{}, {"cohorts": 2}, {"batch": False}])
def test_workers_die_and_fail_while_the_copy_acts(options, tmp_path):
    with central(Fragile, max_restarts=1, **options) as runner:
        stream = runner.stream(Switched(), 10)
        next(stream)
        (tmp_path / "die").touch()
        runner.set_attr("fate", str(tmp_path / "die"), envs=[3])
        with pytest.warns(RuntimeWarning, match="restart 1"):
            batches = list(itertools.islice(stream, 4))
        for batch in batches:
            check_rollout(batch)
            assert os.getpid() not in batch.extras["pid"]
        runner.set_attr("fate", "raise", envs=[6])
        with pytest.raises(Refusal, match="env"):
            list(itertools.islice(stream, 3))


def test_a_checkpoint_in_a_stream_follows_the_batch_in_flight():
    policy = Lstm()
    with central(cohorts=2) as runner, central(cohorts=2) as other:
        stream = runner.stream(policy, 5)
        next(stream), next(stream)
        other.load_state_dict(runner.state_dict())
        next(stream)
        assert_same(fields(next(stream)), fields(other.rollout(policy, 5)))


@pytest.mark.parametrize(
    ("policy", "lag", "options"), [(cycle, 0, {}), ("random", 1, {}), (cycle, 1, {"n_workers": 0})]
)
def test_no_process_is_started_where_none_is_needed(policy, lag, options):
    with central(**options) as runner, warnings.catch_warnings(action="error"):
        workers = children()
        check_rollout(next(itertools.islice(runner.stream(policy, 3, lag), 2, None)))
        assert children() == workers


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("seed", range(4))
def test_extras_in_a_changing_order_do_not_stop_a_stream_from_overlapping(seed):
    def policy(obs):
        extras = [("a", obs[:, 0]), ("b", obs[:, 1])]
        return dict([("action", (obs[:, 2] > 0).astype(int)), *(extras if obs[0, 2] > 0 else extras[::-1])])

    with MultiEpisodeRunner("CartPole-v1", n_runners=1, inference="central", base_seed=seed) as runner:
        for _, batch in zip(range(8), runner.stream(policy, 40), strict=False):
            assert np.array_equal(batch.extras["a"], batch.obs[..., 0])
