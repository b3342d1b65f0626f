"""What real policies are made of arrives whole and fresh, and what they change in themselves lasts."""

import copy
import functools
import gc
import itertools
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from mprunner import MultiEpisodeRunner, Policy, accelerate
from mprunner.policy.calling import contents_of
from mprunner.policy.publisher import read as read_snapshot
from mprunner.policy.structure import LoadedPolicy
from mprunner.serialize.detector import ChangeDetector
from tests.envs import Counting
from tests.reference import assert_same

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SETTLE = 6  # calls after which both sides trust their detectors


def set_back():
    base = type("Base", (), {"level": 1})
    held = type("Held", (base,), {"level": 0})
    return lambda: held.level, lambda: setattr(held, "level", 1)


def deleted():
    held = type("Held", (), {"level": 0})
    return lambda: getattr(held, "level", 1), lambda: delattr(held, "level")


def renamed_in_a_class():
    held = type("Held", (), {"before": 1})
    return lambda: getattr(held, "after", 0), lambda: (delattr(held, "before"), setattr(held, "after", 1))


def cached():
    levels = [0]
    level = functools.lru_cache(lambda: levels[0])
    return level, lambda: (levels.__setitem__(0, 1), level.cache_clear())


def derived_on_loading():
    class Held:
        def __setstate__(self, state):
            vars(self).update(state, level=int(state["array"][0]))

    held = Held()
    held.array = np.zeros(1)
    return lambda: held.level, lambda: held.array.fill(1)


def read_on_dumping():
    class Held:
        def __getstate__(self):
            return {"level": np.iinfo.__dict__.get("level", 0) + int(getattr(gc, "level", 0))}

    held = Held()
    return lambda: held.level, lambda: setattr(gc, "level", 1)


def attribute_of_a_generator():
    held = type("Held", (random.Random,), {})()
    held.level = 0
    return lambda: held.level, lambda: setattr(held, "level", 1)


def empty_array_reshaped():
    held = np.zeros((0, 0))
    return lambda: held.shape[1], lambda: held.resize((0, 1))


@pytest.mark.parametrize("options", [{"n_workers": 1}, {"n_workers": 0}, {"start_method": "forkserver"}], ids=str)
def test_a_change_that_is_hard_to_see_arrives(options, monkeypatch):
    monkeypatch.setattr(gc, "level", 0, raising=False)
    cases = [set_back, deleted, renamed_in_a_class, cached, derived_on_loading, read_on_dumping]
    with MultiEpisodeRunner(Counting, **options) as runner:
        for case in [*cases, attribute_of_a_generator, empty_array_reshaped]:
            read, change = case()
            policy = functools.partial(lambda read, obs: [read()], read)
            assert not any(runner.rollout(policy, 1).action.any() for _ in range(SETTLE)), case
            change()
            assert runner.rollout(policy, 1).action.all(), case


@pytest.mark.parametrize(("name", "value"), [("__name__", "Other"), ("__bases__", (Exception,))])
def test_a_detector_sees_a_class_get_another_name_or_base(name, value):
    held = type("Held", (ValueError,), {})
    detector = ChangeDetector(held, ())
    assert detector.unchanged()
    setattr(held, name, value)
    assert not detector.unchanged()


def test_a_new_number_brings_no_new_weights_while_the_last_snapshot_is_held():
    weights = np.zeros(1)
    policy = functools.partial(lambda obs, level: {"action": [0], "seen": weights + level}, level=0)
    with MultiEpisodeRunner(Counting, n_runners=1, n_workers=1) as runner:
        held = []
        for step in range(2 * SETTLE):
            policy.keywords["level"], weights[0] = step, 100 * (step // 2)
            held.append(runner.publish(policy))
            assert runner.rollout(held[-1], 1).extras["seen"].item() == step + weights[0]
        before, same, new = (read_snapshot(contents_of(one).lease.columns)[0].version for one in held[-4:-1])
        assert before == same != new
        for step in (-1, -3, -2, -4, -3):
            expected = step % len(held) + 100 * (step % len(held) // 2)
            assert runner.rollout(held[step], 1).extras["seen"].item() == expected


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_class_that_the_envs_read_stays_as_they_got_it(method):
    class Config:
        scale = 1.0

    class Refusal(Exception):
        pass

    def policy(obs):
        if Config.scale > 2:
            raise Refusal
        return [int(Config.scale)]

    def make():
        return gym.wrappers.TransformReward(Counting(), lambda _: Config.scale)

    for _ in range(2):  # the second time, the class has been pickled before the fork
        Config.scale = 1.0
        with MultiEpisodeRunner(make, n_runners=1, start_method=method) as runner:
            Config.scale = 2.0
            batch = runner.rollout(policy, 1)
            assert (batch.action.item(), batch.reward.item()) == (2, 1)
            Config.scale = 3.0
            with pytest.raises(Refusal):
                runner.rollout(policy, 1)


class Census(Counting):
    def copies(self):
        """Without a collection, which would hide those that wait for one."""
        held = [one for one in gc.get_objects() if type(one).__name__ == "Heavy"]
        return len(held), len([one for one in gc.get_objects() if type(one) is LoadedPolicy])


@pytest.mark.parametrize("publishes", [False, True])
def test_a_worker_keeps_no_dead_copies_of_the_weights(publishes):
    def make_policy():
        class Heavy:
            def __call__(self, obs):
                return [0]

        heavy = Heavy()
        heavy.weights, heavy.itself = np.zeros(1_100_000), heavy
        return heavy

    gc.collect()
    with MultiEpisodeRunner(Census, n_runners=3, n_workers=1) as runner:
        (_, loaded_before), policy = runner.call("copies")[0], make_policy()
        for policy.epsilon in range(9):
            runner.rollout(runner.publish(policy) if publishes else policy, 1)
        list(runner.episodes(Policy(policy), 1))
        policy.epsilon = None
        list(runner.episodes(policy, 1))
        assert runner.call("copies")[0] == (1, loaded_before + 1)


def test_arrays_and_tensors_that_share_memory_still_do():
    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.flat = torch.zeros(9)
            self.weight, self.rest, self.array = self.flat[1:7].view(2, 3).t(), self.flat[6:], self.flat.numpy()[3:5]

        def forward(self, obs):
            self.flat += torch.arange(9)
            return {"action": [0], "seen": [[*self.weight[2], *self.rest, *self.array]]}

    policy = Flat()
    with MultiEpisodeRunner(Counting, n_workers=1) as runner:
        for base in range(SETTLE):
            policy.flat.fill_(base)
            expected = base + 2 * np.array([3, 6, 6, 7, 8, 3, 4], np.float32)
            assert_same(runner.rollout(policy, 2).extras["seen"][1, 1], expected)


def subclassed(base, *args):
    class Scaled(base):
        def noise(self):
            draw = torch.rand((), generator=self).item() if base is torch.Generator else None
            return self.scale + (draw or (self.random_raw() / 2**64 if base is np.random.PCG64 else self.random()))

    generator = Scaled(*args)
    generator.scale = 10
    return generator


@pytest.mark.parametrize("options", [{}, {"inference": "central", "batch": False}], ids=["local", "central"])
def test_generators_and_their_subclasses_get_streams_in_each_runner(options):
    kinds = [(random.Random,), (np.random.RandomState,), (np.random.Generator, np.random.SFC64()), (torch.Generator,)]
    around_a_subclass = (np.random.Generator, subclassed(np.random.PCG64))
    held = [subclassed(*kind) for kind in (*kinds, (np.random.PCG64,), around_a_subclass)]
    plain = np.random.default_rng(0)

    def policy(obs):
        return {"action": [0], "noise": [[10 + plain.random()] + [generator.noise() for generator in held]]}

    found = []
    for n_workers in (1, 2):
        with MultiEpisodeRunner(Counting, n_workers=n_workers, base_seed=0, **options) as runner:
            found.append(np.concatenate([runner.rollout(policy, 2).extras["noise"] for _ in range(3)]))
    assert_same(*found)
    assert len(np.unique(found[0])) == found[0].size and (found[0] // 1 == 10).all()
    assert plain.random() == np.random.default_rng(0).random()


def test_with_one_batch_for_all_a_central_policys_generators_are_used_as_they_are():
    rng = np.random.default_rng(0)
    with MultiEpisodeRunner(Counting, inference="central") as runner:
        assert_same(
            runner.rollout(lambda obs: rng.integers(3, size=2), 9).action,
            np.random.default_rng(0).integers(3, size=(9, 2)),
        )


class Compiling(gym.Wrapper):
    def graphs(self):
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def compiled_forms():
    def backend(graph, inputs):
        return graph.forward

    class Actor(nn.Linear):
        def forward(self, obs):
            return super().forward(obs).tanh()

    class Decorated(nn.Linear):
        @torch.compile(backend="eager")
        def forward(self, obs):
            return nn.functional.linear(obs, self.weight, self.bias).tanh()

    a, b, c, d, e = (Actor(3, 1) for _ in range(5))
    b.compile(backend="eager")
    decorated, stock = Decorated(3, 1), nn.Sequential(nn.Linear(3, 1), nn.Tanh())
    return {
        "module": (a, torch.compile(a, backend="eager", fullgraph=True)),
        "in place": (b, b),
        "function": (c, torch.compile(lambda obs: c(torch.as_tensor(obs)), backend=backend)),
        "part": (d, nn.Sequential(torch.compile(d, backend="aot_eager"))),
        "method": (e, Policy(with_forward(e, torch.compile(e.forward, backend="eager")))),
        "decorator": (decorated, decorated),
        "stock module": (stock, torch.compile(stock, backend="eager")),
    }


def with_forward(module, forward):
    module.forward = forward
    return module


@pytest.mark.parametrize("form", ["module", "in place", "function", "part", "method", "decorator", "stock module"])
def test_a_compiled_policy_is_compiled_once(form):
    network, policy = compiled_forms()[form]
    with MultiEpisodeRunner(lambda: Compiling(gym.make("Pendulum-v1")), n_workers=1) as runner:
        before = runner.call("graphs")[0]
        for step in range(5):
            network.unused = step // 3  # another structure
            weight, bias = (parameter.data.add_(0.1) for parameter in network.parameters())
            batch = runner.rollout(policy, 2).flat().torch()
            torch.testing.assert_close(batch.action, (batch.obs @ weight.T + bias).tanh())
        assert runner.call("graphs")[0] - before == 1


class Sleeper(nn.Module):
    """Changes itself only while its buffer `awake` is set."""

    def __init__(self, change):
        super().__init__()
        self.change, self.count, self.layer = change, 0, nn.Linear(1, 1)
        self.register_buffer("awake", torch.zeros(1))

    def forward(self, obs):
        seen = self.count + self.layer.bias.item()
        if self.awake:
            self.change(self)
        return {"action": [0], "seen": [seen]}


LATE_CHANGES = {
    "count": lambda policy: setattr(policy, "count", 1),
    "layer.bias": lambda policy: policy.layer.bias.add_(1),
    "layer.weight": lambda policy: setattr(policy.layer.weight, "data", policy.layer.weight + 1),
}


@pytest.mark.parametrize("name", LATE_CHANGES)
def test_a_late_change_lasts(name):
    policy = Sleeper(LATE_CHANGES[name])
    with MultiEpisodeRunner(Counting, n_runners=1, n_workers=1) as runner:
        for step in range(10):
            policy.layer.bias.data.fill_(step)
            runner.rollout(policy, 1)
        policy.awake.fill_(1)
        plain = copy.deepcopy(policy)
        for _ in range(3):
            with torch.no_grad():
                assert runner.rollout(policy, 1).extras["seen"].item() == plain(None)["seen"][0]
            assert policy.count == plain.count
            torch.testing.assert_close(policy.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_policy_that_stays_as_it_is_is_not_walked_again(monkeypatch):
    policy, walks = Sleeper(None), []
    with MultiEpisodeRunner(Counting, n_workers=0) as runner:
        runner.rollout(policy, 1), runner.rollout(policy, 1)
        monkeypatch.setattr(ChangeDetector, "__init__", lambda *_: walks.append(1))
        for step in range(20):
            policy.layer.bias.data.fill_(step // 2)
            assert (runner.rollout(policy, 1).extras["seen"] == step // 2).all()
    assert not walks


def test_snapshots_that_share_a_class_each_keep_their_own_attributes():
    class Level:
        level = 0

        def __call__(self, obs):
            return [self.level]

    with MultiEpisodeRunner(Counting, n_workers=1) as runner:
        first = runner.publish(Level())
        Level.level = 1
        snapshots = first, runner.publish(Level())
        for level in [0] * SETTLE + [1] * SETTLE + [0, 1] * SETTLE:
            assert (runner.rollout(snapshots[level], 1).action == level).all()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_a_library_does_for_itself_is_not_refused():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            norms = [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
            self.net, self.lstm = nn.Sequential(*(norm(nn.Linear(4, 4)) for norm in norms), nn.Dropout()), nn.LSTM(4, 3)
            self.rng, self.nan = np.random.default_rng(), float("nan")

        @functools.cached_property
        def table(self):
            return torch.ones(3)

        def forward(self, obs):
            logits = self.lstm(self.net(obs))[0] * self.table * self.rng.random()
            self.distribution = torch.distributions.Categorical(logits=logits)
            self.eval()
            return self.distribution.sample()

    with MultiEpisodeRunner(Counting) as runner:
        network = Network()
        for _ in range(3):
            assert runner.rollout(network, 2).action.shape == (2, 2)


class Measuring(Counting):
    def private_bytes(self):
        return next(
            int(line.split()[1]) << 10
            for line in Path("/proc/self/status").read_text().splitlines()
            if "RssAnon" in line
        )


class Large(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.head, self.writes = nn.Parameter(torch.ones(8 << 20), False), nn.Linear(1, 1), False

    def forward(self, obs):
        if self.writes:
            self.frozen[-1] += obs[0, 0]
        return {"action": obs[:, 0].long() * 0, "seen": obs[:, :1] * 0 + self.frozen[-1] + self.head.bias}


@pytest.mark.parametrize("wrap", [Policy, accelerate])
def test_large_weights_are_not_copied_into_the_workers_and_every_change_to_them_arrives(wrap):
    network = Large()
    policy, network.head.bias.data[0] = wrap(network), 0
    with MultiEpisodeRunner(Measuring, n_workers=1) as runner:
        runner.rollout(policy, 1)
        before = runner.call("private_bytes")[0]
        network.frozen.data = torch.ones(40 << 20)
        snapshot = runner.publish(policy)
        for step, batch in enumerate(itertools.islice(runner.stream(policy, 1), 6)):
            assert (batch.extras["seen"] == 1 + 3 * max(0, step - 1)).all()
            network.frozen.numpy()[-1] += 1
            network.head.bias.data += 2
        for _ in range(3):
            network.frozen.data[-1] += 1
            assert (runner.rollout(policy, 1).extras["seen"] == (network.frozen[-1] + network.head.bias).item()).all()
        assert (runner.rollout(snapshot, 1).extras["seen"] == 1).all()
        assert runner.call("private_bytes")[0] - before < network.frozen.nbytes / 2


def test_what_one_runner_writes_into_large_weights_reaches_no_other():
    policy = Large()
    policy.head.bias.data[0] = 0
    with MultiEpisodeRunner(Counting, n_workers=1) as runner:
        runner.rollout(policy, 1), runner.rollout(policy, 1)
        policy.writes = True
        assert [runner.rollout(policy, 1).extras["seen"].ravel().tolist() for _ in range(2)] == [[2, 3], [3, 5]]
