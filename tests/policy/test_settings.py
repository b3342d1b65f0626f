"""A policy sees the present values of what its code names in the user's own modules."""

import functools
import importlib
import itertools
import sys
import textwrap

import numpy as np
import pytest

from mprunner import EpisodeRunner, MultiEpisodeRunner, Policy, accelerate
from mprunner.policy.tracker import Original
from tests.envs import Counting

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FILES = {
    "__init__": "",
    "late": "LEVEL = 0",
    "config": """
        import argparse, dataclasses, functools, logging, threading
        import numpy as np

        @dataclasses.dataclass
        class Options:
            level: int = 0

        class Base:
            level = 0

        LEVEL, NAME, TABLE, ARRAY, OPTIONS = 0, "", {"level": 0}, np.zeros(1), Options()
        ARGS = argparse.Namespace(level=0, lock=threading.Lock())
        UNNAMED, LOG, NOTHING, HANDLE, ENVS, CALLS = [], logging.getLogger("x"), object(), None, [], 0

        @functools.cache
        def cached():
            return Options()

        def schedule():
            return 0
    """,
    "acting": """
        import functools
        from random import random
        import gymnasium, torch
        from . import config
        from .config import NOTHING, OPTIONS

        PUSH = 0

        def decorated(function):
            return lambda *args: function(*args)

        @decorated
        def helper():
            return PUSH

        def with_default(options=OPTIONS, marker=NOTHING):
            assert marker is NOTHING
            return options.level

        class Agent(config.Base):
            def __call__(self, obs):
                from . import late
                config.LOG.debug("%s", random())
                with config.ARGS.lock:
                    seen = [self.push, self.level, config.LEVEL, len(config.NAME), config.TABLE["level"], late.LEVEL]
                seen += [config.ARRAY[0], config.ARGS.level, config.schedule(), helper(), with_default()]
                seen += [config.cached().level]
                return {"action": [0] * len(obs), "seen": [[float(one) for one in seen]] * len(obs)}

            @property
            def push(self):
                return PUSH

        def counting(obs, memory=[]):
            config.CALLS += 1
            memory.append(0)
            counting.calls = getattr(counting, "calls", 0) + 1
            return {"action": [0], "seen": [[config.CALLS, len(memory), counting.calls]]}

        def give_handle(worker):
            config.HANDLE = 2

        class Registered(gymnasium.Wrapper):
            def __init__(self):
                super().__init__(gymnasium.make("FrozenLake-v1"))
                config.ENVS.append(1)
                config.ARGS.size = 1

        def using_handles(obs):
            return [config.HANDLE + bool(config.ENVS) - config.ARGS.size * config.ARGS.level]

        class Network(torch.nn.Module):
            def forward(self, obs):
                return {"action": obs[:, 0].long() * 0, "seen": obs[:, :1] * 0 + PUSH + OPTIONS.level}
    """,
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    for name, text in FILES.items():
        (tmp_path / f"project/{name}.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("project.acting")
    yield sys.modules["project"]
    for name in [name for name in sys.modules if name.partition(".")[0] == "project"]:
        del sys.modules[name]


def changes_of(project):
    acting, config = project.acting, project.config
    return [
        lambda: setattr(acting, "PUSH", acting.PUSH + 1),
        lambda: setattr(config.Base, "level", config.Base.level + 1),
        lambda: setattr(acting.Agent, "level", 7),
        lambda: delattr(acting.Agent, "level"),
        lambda: setattr(config, "LEVEL", config.LEVEL + 0.5),
        lambda: setattr(config, "NAME", config.NAME + "x"),
        lambda: setattr(config.cached(), "level", config.cached().level + 1),
        lambda: config.TABLE.update(level=config.TABLE["level"] + 1),
        lambda: np.add(config.ARRAY, 1, config.ARRAY),
        lambda: setattr(config.ARGS, "level", config.ARGS.level + 1),
        lambda: setattr(config.OPTIONS, "level", config.OPTIONS.level + 1),
        lambda: setattr(config, "schedule", functools.partial(int, config.schedule() + 1)),
        lambda: setattr(late := importlib.import_module("project.late"), "LEVEL", late.LEVEL + 1),
    ]


@pytest.mark.parametrize("options", [{}, {"n_workers": 0}, {"start_method": "spawn", "n_workers": 1}], ids=str)
def test_each_change_arrives_with_the_next_call(project, options):
    policy, project.config.LEVEL = project.acting.Agent(), 5
    with MultiEpisodeRunner(Counting, **options) as runner:
        for change in changes_of(project) * 2:
            for _ in range(3):
                runner.rollout(policy, 1)
            change()
            assert runner.rollout(policy, 1).extras["seen"][0].tolist() == policy([0, 0])["seen"]


@pytest.mark.parametrize("inference", ["local", "central"])
def test_in_a_stream_it_arrives_with_the_next_batch_that_starts(project, inference):
    policy = project.acting.Agent()
    expected = [policy([0, 0])["seen"]] * 2
    with MultiEpisodeRunner(Counting, inference=inference) as runner:
        for number, (change, batch) in enumerate(zip(changes_of(project) * 2, runner.stream(policy, 2), strict=False)):
            assert batch.extras["seen"][0].tolist() == expected[number]
            change()
            expected.append(policy([0, 0])["seen"])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_snapshot_keeps_its_settings_and_the_users_stay_their_own(project, workers):
    policy, table = project.acting.Agent(), project.config.TABLE
    before = policy([0, 0])["seen"]
    with MultiEpisodeRunner(Counting, n_workers=workers) as runner:
        snapshot = runner.publish(policy)
        for change in changes_of(project):
            change()
            now = policy([0, 0])["seen"]
            assert runner.rollout(snapshot, 1).extras["seen"][0].tolist() == before
            assert runner.rollout(policy, 1).extras["seen"][0].tolist() == now == policy([0, 0])["seen"]
    assert project.config.TABLE is table


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_what_a_policy_keeps_in_its_module_is_each_runners_own(project, workers):
    with MultiEpisodeRunner(Counting, n_workers=workers) as runner:
        for call in range(1, 5):
            assert runner.rollout(project.acting.counting, 1).extras["seen"].tolist() == [[[call] * 3] * 2]
            runner.evaluate(project.acting.counting, 1)
            assert project.config.CALLS == project.acting.counting.calls == call


def test_an_episode_runner_has_them_too(project):
    with EpisodeRunner(Counting()) as runner:
        runner.collect(project.acting.counting, 2)
        project.config.CALLS = 10
        assert runner.collect(project.acting.counting, 1, store=True).extras["seen"].tolist() == [[11, 3, 3]]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_what_a_worker_has_put_there_itself_stays(project, method):
    acting = project.acting
    with MultiEpisodeRunner(
        acting.Registered, worker_init=acting.give_handle, start_method=method, n_workers=1
    ) as runner:
        assert (runner.rollout(acting.using_handles, 2).action == 3).all()
        project.config.ARGS.level = 2  # beside the worker's own attribute
        assert (runner.rollout(acting.using_handles, 2).action == 1).all()
    assert project.config.HANDLE is None


def test_only_what_the_code_names_is_looked_at_and_a_new_number_needs_no_new_pickle(project, monkeypatch):
    policy, pickled = project.acting.Agent(), []
    policy([0])
    with MultiEpisodeRunner(Counting) as runner:
        runner.rollout(policy, 1), runner.rollout(policy, 1)
        monkeypatch.setattr(Original, "__init__", lambda *_: pickled.append(1))
        for project.config.LEVEL in range(3):
            project.config.UNNAMED.append(0)
            assert runner.rollout(policy, 1).extras["seen"][0, 0, 2] == project.config.LEVEL
    assert not pickled


@pytest.mark.parametrize("options", [{}, {"inference": "central"}], ids=str)
def test_an_accelerated_policy_follows_them(project, options):
    policy = accelerate(Policy(project.acting.Network()))
    with MultiEpisodeRunner(Counting, **options) as runner:
        for project.acting.PUSH, project.config.OPTIONS.level in itertools.product([1.5, 2.5], [10.0, 20.0, 30.0]):
            assert (
                runner.rollout(policy, 2).extras["seen"] == project.acting.PUSH + project.config.OPTIONS.level
            ).all()
