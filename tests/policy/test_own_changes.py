"""What a policy changes in itself lasts, as in a plain loop with one copy of the policy for each runner."""

import collections
import copy
import dataclasses
import gc
import itertools
import os
import pickle
import signal
import threading
import types
import weakref

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from mprunner import EpisodeRunner, MultiEpisodeRunner, Policy
from mprunner.replay import ReplayBuffer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
RUNNERS = 3


class Clock(gym.Env):
    """Shows a number that differs between envs and steps. Its rewards are the actions."""

    observation_space, action_space = (
        gym.spaces.Box(0, 1e6, (1,), np.float64),
        gym.spaces.Box(-1e9, 1e9, (), np.float64),
    )
    t, fate = 0, None

    def reset(self, *, seed=None, options=None):
        self.number, self.t = seed, 0
        return self.shown(seed, 0), {}

    def step(self, action):
        self.t += 1
        if self.fate and self.t == 7 and os.path.exists(self.fate):
            os.remove(self.fate)
            os.kill(os.getpid(), signal.SIGKILL)
        return self.shown(self.number, self.t), float(action), False, False, {}

    @staticmethod
    def shown(number, t):
        return np.array([(number * t + number) % 7], np.float64)


def runner_of(**options):
    return MultiEpisodeRunner(Clock, **{"n_runners": RUNNERS, "n_workers": 2} | options)


class Plain:
    """The oracle."""

    def __init__(self, policy):
        self.copies, self.t = [copy.deepcopy(policy) for _ in range(RUNNERS)], 0

    def rollout(self, steps):
        actions = []
        for t in range(self.t, self.t + steps):
            batches = (Clock.shown(number, t)[None] for number in range(1, RUNNERS + 1))
            convert = torch.from_numpy if isinstance(self.copies[0], nn.Module) else np.asarray
            with torch.no_grad():
                actions.append([float(one(convert(obs))[0]) for one, obs in zip(self.copies, batches, strict=True)])
        self.t += steps
        return actions


class Counter:
    steps = 0

    def __call__(self, obs):
        self.steps += int(obs[0, 0])
        return [self.steps]


class Noise:
    def __init__(self):
        self.noise, self.rate = np.zeros(1), 0.5

    def __call__(self, obs):
        self.noise = self.rate * self.noise + obs[0]
        return self.noise


class Lazy:
    """Makes an object on its first step, and then changes that in place."""

    stats = None

    def __call__(self, obs):
        if self.stats is None:
            whole = np.zeros((2, 1))
            self.stats = types.SimpleNamespace(whole=whole, row=whole[1], scale=1, seen=collections.Counter())
        self.stats.row += obs[0]
        self.stats.seen[obs[0, 0]] += 1
        return [self.stats.scale * self.stats.whole.sum() + len(self.stats.seen)]


class Containers:
    def __init__(self):
        self.history, self.visits = collections.deque([np.ones(1)], 3), collections.defaultdict(int)
        self.seen, self.order, self.table = set(), collections.OrderedDict(a=1, b=2), {"count": 0, "gain": 1}

    def __call__(self, obs):
        self.history.append(obs[0])
        self.visits[obs[0, 0], 0] += 1
        self.seen.add(obs[0, 0])
        self.table["count"] += self.table["gain"] * obs[0, 0]
        self.order.move_to_end("ab"[int(obs[0, 0]) % 2])
        sums = sum(self.history)[0] + max(self.visits.values()) + len(self.seen) + self.table["count"]
        return [sums * next(iter(self.order.values()))]


class Buffering:
    """Runners replace the list at different times, so that some still have the first."""

    def __init__(self):
        self.buffer, self.sometimes = [0.5], 0

    def __call__(self, obs):
        self.buffer.append(obs[0, 0])
        if obs[0, 0] == 2:
            self.buffer = []
            vars(self).pop("sometimes", None)
        return [sum(self.buffer) + 100 * hasattr(self, "sometimes")]


class Slotted:
    __slots__ = ("last", "ticks")

    def __init__(self):
        self.ticks = (iter([1, 2, 5] * 20),)

    def __call__(self, obs):
        before, self.last = getattr(self, "last", -1), obs[0, 0]
        return [before + 10 * next(self.ticks[0])]


class Long:
    def __init__(self):
        self.memory = [(step,) for step in range(5000)]

    def __call__(self, obs):
        self.memory.append((obs[0, 0],))
        return [self.memory[-2][0] + len(self.memory)]


class Network(nn.Module):
    """It keeps statistics, a hidden state and a view of its weights, and swaps its heads."""

    def __init__(self):
        super().__init__()
        self.norm, self.first, self.second = nn.BatchNorm1d(1), nn.Linear(1, 1), nn.Linear(1, 1)
        self.register_buffer("total", torch.zeros(1))
        self.hidden = self.view = None
        self.double()

    def forward(self, obs):
        if self.view is None:
            self.view, self.hidden = self.first.weight[0], torch.zeros(2, dtype=torch.float64)
            self.part = self.hidden[1:]
        if obs[0, 0] > 3:
            self.first, self.second = self.second, self.first
        self.norm(torch.cat([obs, -2 * obs]))
        self.total = self.total + obs[0]
        self.part += self.first(obs)[0]
        return self.norm.running_var + self.total + self.hidden.sum() + self.view


class Tabular:
    """Keeps a view of its table, and draws from an iterator over an array."""

    def __init__(self):
        self.table, self.last, self.rates = np.ones((7, 2)), None, iter(np.linspace(1, 0, 100))

    def __call__(self, obs):
        if self.last is not None:
            self.last += obs[0, 0] * next(self.rates)
        self.last = self.table[int(obs[0, 0])]
        return [self.table.sum() + self.last[0]]


def local_with_slots():
    @dataclasses.dataclass(slots=True)
    class Local:
        steps: float = 0.0

        def __call__(self, obs):
            self.steps += obs[0, 0]
            return [self.steps]

    return Local()


KINDS = [Tabular, local_with_slots, Counter, Noise, Lazy, Containers, Buffering, Slotted, Long, Network]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("cuts", "workers"), [([24], 2), ([1] * 24, 0), ([1] * 24, 1), ([7, 3, 14], 3)], ids=["24", "1s", "1s'", "7+3+14"]
)
def test_the_bits_are_those_of_a_plain_loop_however_the_steps_are_cut(kind, cuts, workers):
    policy = kind()
    plain = Plain(policy)
    with runner_of(n_workers=workers) as runner:
        for steps in cuts:
            assert runner.rollout(policy, steps).action.tolist() == plain.rollout(steps)
    obs = torch.ones(1, 1, dtype=torch.float64) if kind is Network else np.ones((1, 1))
    with torch.no_grad():
        assert float(policy(obs)[0]) == float(plain.copies[0](obs)[0])


def train(network):
    for parameter in network.parameters():
        parameter.data *= 0.9


WRITES = {
    "a counter": (Counter, lambda policy: setattr(policy, "steps", 1000)),
    "a new array": (Noise, lambda policy: setattr(policy, "noise", np.zeros(1))),
    "into an array": (Noise, lambda policy: policy.noise.fill(0)),
    "another number": (Noise, lambda policy: setattr(policy, "rate", policy.rate * 0.9)),
    "inside what it made": (Lazy, lambda policy: setattr(policy.stats, "scale", policy.stats.scale + 1)),
    "None": (Lazy, lambda policy: setattr(policy, "stats", None)),
    "another key": (Containers, lambda policy: policy.table.update(gain=policy.table["gain"] + 1)),
    "a cleared dict": (Containers, lambda policy: policy.visits.clear()),
    "a cleared deque": (Containers, lambda policy: policy.history.clear()),
    "a new structure": (Buffering, lambda policy: setattr(policy, "name", getattr(policy, "name", "") + "x")),
    "weights": (Network, train),
    "statistics": (Network, lambda policy: policy.norm.reset_running_stats()),
}


@pytest.mark.parametrize("case", WRITES)
@pytest.mark.parametrize("steps", [1, 3])
def test_what_the_user_writes_wins_in_every_runner_and_the_rest_goes_on(case, steps):
    kind, write = WRITES[case]
    policy = kind()
    plain = Plain(policy)
    with runner_of() as runner:
        for call in range(10):
            assert runner.rollout(policy, steps).action.tolist() == plain.rollout(steps)
            if call % 3 != 1:
                for one in (policy, *plain.copies):
                    write(one)


def test_the_users_own_networks_stay_in_their_policy():
    policy = Network()
    parameters = set(policy.parameters())
    with runner_of() as runner:
        for _ in range(5):
            runner.rollout(policy, 1)
            assert set(policy.parameters()) == parameters


def test_it_stays_with_the_object_however_that_is_passed():
    policy, other = Noise(), Noise()
    plain = Plain(policy)
    with runner_of() as runner:
        for given in [policy, Policy(policy), policy.__call__, lambda obs: policy(obs), [policy] * RUNNERS, policy]:
            assert runner.rollout(given, 2).action.tolist() == plain.rollout(2)
            runner.rollout(other, 7)  # after which the envs show the same again


def test_each_policy_of_a_list_shows_its_first_runners_changes():
    one, other = Counter(), Counter()
    with runner_of() as runner:
        actions = [runner.rollout([one, other, other], 2).action[-1].tolist() for _ in range(2)]
    assert actions == [[3, 6, 9], [10, 13, 16]] and (one.steps, other.steps) == (10, 13)


def test_a_closure_a_class_and_a_keyword_keep_their_changes():
    total = 0

    class Local:
        calls = 0

    def add(number):
        nonlocal total
        total += number

    def policy(obs, log):
        add(obs[0, 0])
        Local.calls += 1
        log.append(0)
        return [total + 100 * Local.calls + 1000 * len(log)]

    log = []
    with runner_of() as runner:
        actions = [runner.rollout(Policy(policy, log=log), 1).action[0].tolist() for _ in range(3)]
    assert actions == [[1101, 1102, 1103], [2203, 2206, 2209], [3306, 3312, 3311]]
    assert (total, Local.calls, log) == (6, 3, [0, 0, 0])


@pytest.mark.parametrize("options", [{}, {"start_method": "spawn", "n_workers": 1}], ids=["fork", "spawn"])
def test_every_collecting_call_goes_on_from_the_last(options):
    policy = Noise()
    plain = Plain(policy)
    with runner_of(**options) as runner:
        buffer = ReplayBuffer(99, runner.observation_space, runner.action_space)
        runner.fill(buffer, policy, 3), plain.rollout(3)
        histories = runner.collect(policy, 2, store=True)
        assert np.array([one.action for one in histories]).T.tolist() == plain.rollout(2)
        for batch in itertools.islice(runner.stream(policy, 2, lag=2), 5):
            assert batch.action.tolist() == plain.rollout(2)


def test_an_episode_runner_does_too_and_its_act_changes_nothing():
    policy = Counter()
    with EpisodeRunner(Clock(), seed=1) as runner:
        assert [runner.collect(policy, 1, store=True).action.item() for _ in range(3)] == [1, 3, 6]
        assert (runner.act(policy), runner.act(policy), policy.steps) == (10, 10, 6)


@pytest.mark.parametrize("case", ["a counter", "into an array", "inside what it made", "another key", "statistics"])
@pytest.mark.parametrize("when", [0, 2])
def test_in_a_stream_a_write_wins_from_the_next_batch_that_starts(case, when):
    kind, write = WRITES[case]
    policy = kind()
    plain = Plain(policy)
    with runner_of() as runner:
        expected = [plain.rollout(2)]
        for number, batch in enumerate(itertools.islice(runner.stream(policy, 2), 6)):
            expected.append(plain.rollout(2))
            assert batch.action.tolist() == expected[number]
            if number == when:
                for one in (policy, *plain.copies):
                    write(one)


@pytest.mark.parametrize("place", ["number", "array", "key"])
def test_so_does_one_to_a_place_that_the_batch_in_flight_changes_first(place):
    class Late:
        def __init__(self):
            self.is_awake, self.number, self.array, self.table = False, 0, np.zeros(1), {"key": 0, "other": 0}

        def __call__(self, obs):
            if self.is_awake:
                self.number, self.array[0] = self.number + 1, self.array[0] + 1
                self.table.update({name: value + 1 for name, value in self.table.items()})
            return {"action": [0], "seen": [[self.number, self.array[0], *self.table.values()]]}

    policy = Late()
    with runner_of() as runner:
        stream = runner.stream(policy, 1)
        next(stream)
        policy.is_awake = True
        next(stream)
        policy.number, policy.array[0], policy.table["key"] = (
            50 * (place == one) for one in ("number", "array", "key")
        )
        next(stream)
        expected = [51 if place == one else 2 for one in ("number", "array", "key", "other")]
        assert next(stream).extras["seen"][0].tolist() == [expected] * RUNNERS


def test_episodes_evaluate_and_a_snapshot_start_from_the_policy_as_given():
    policy = Counter()
    with MultiEpisodeRunner(Clock, 2, n_runners=2) as runner:
        runner.rollout(policy, 1)
        snapshot = runner.publish(policy)
        for _ in range(2):
            assert [one.action.tolist() for one in runner.episodes(policy, 3, seed=[1, 1, 2])] == [
                [2, 4],
                [2, 4],
                [3, 7],
            ]
            assert runner.evaluate(policy, 3, seed=[1, 1, 2]).returns.tolist() == [6, 6, 10]
            runner.reset(seed=0)
            assert runner.rollout(snapshot, 1).action.tolist() == [[2, 3]]
        assert policy.steps == 1


def test_a_seeded_reset_starts_every_runner_from_the_users_object():
    policy = Counter()
    with runner_of() as runner:
        runner.rollout(policy, 2)
        runner.reset(seed=0)
        assert runner.rollout(policy, 1).action.tolist() == [[4, 5, 6]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("restored", ["new", "pickled", "gone on"])
def test_it_is_in_checkpoints(kind, restored):
    policy = kind()
    new = copy.deepcopy(policy)
    with runner_of() as runner, runner_of(n_workers=1) as resumed:
        runner.rollout(policy, 2), runner.rollout(policy, 1)
        state, pickled = pickle.loads(cloudpickle.dumps((runner.state_dict(), policy)))
        expected = runner.rollout(policy, 8).action.tolist()
        resumed.load_state_dict(state)
        resumed.load_state_dict(resumed.state_dict())  # before the policy has been passed
        given = {"new": new, "pickled": pickled, "gone on": policy}[restored]
        assert [resumed.rollout(given, 1).action[0].tolist() for _ in range(8)] == expected


def test_a_checkpoint_tells_policies_of_one_class_apart_or_refuses():
    policies = [Noise(), Noise()]
    with runner_of() as runner, runner_of() as resumed:
        for policy in policies:
            runner.rollout(policy, 2)
        state, copies = runner.state_dict(), copy.deepcopy(policies)
        resumed.load_state_dict(state)
        with pytest.raises(ValueError, match="several policies named Noise"):
            resumed.rollout(Noise(), 1)
        for policy, twin in zip(policies[::-1], copies[::-1], strict=True):
            assert resumed.rollout(twin, 2).action.tolist() == runner.rollout(policy, 2).action.tolist()


def test_it_survives_a_restart(tmp_path):
    class Steps:
        count = 0

        def __call__(self, obs):
            self.count += 1
            return [self.count]

    policy = Steps()
    with runner_of(max_restarts=1) as runner:
        runner.rollout(policy, 5)
        (tmp_path / "die").touch()
        runner.set_attr("fate", str(tmp_path / "die"), envs=[2])
        with pytest.warns(RuntimeWarning, match="restart 1"):
            assert runner.rollout(policy, 5).action.T.tolist() == [[6, 7, 8, 9, 10]] * RUNNERS


def test_a_call_that_fails_changes_nothing():
    class Failing(Counter):
        def __call__(self, obs):
            if super().__call__(obs)[0] > self.limit:
                raise OverflowError
            return [self.steps]

    policy = Failing()
    policy.limit = 20
    with runner_of(n_workers=1) as runner:
        runner.rollout(policy, 1)
        with pytest.raises(OverflowError):
            runner.rollout(policy, 9)
        batch = runner.rollout(policy, 1)
        assert (batch.action[0] - batch.obs[0, :, 0]).tolist() == [1, 2, 3]


class Locking:
    def __call__(self, obs):
        self.lock = threading.Lock()
        return [0]


class InASet:
    def __init__(self):
        self.parts = {Counter()}

    def __call__(self, obs):
        return next(iter(self.parts))(obs)


class Rebuilt:
    def __setstate__(self, state):
        self.inner = Counter()

    def __getstate__(self):
        return "something"

    def __call__(self, obs):
        return self.inner(obs)


@pytest.mark.parametrize(
    ("kind", "reason"), [(Locking, "'lock' .* cannot be pickled"), (InASet, "only a set"), (Rebuilt, "only a copy")]
)
def test_what_cannot_be_kept_is_refused(kind, reason):
    with runner_of() as runner, pytest.raises(TypeError, match=reason):
        runner.rollout(kind(), 1)


def test_a_cache_that_pickles_leave_out_is_made_again():
    class Caching(Counter):
        def __getstate__(self):
            return {name: value for name, value in vars(self).items() if name != "lock"}

        def __call__(self, obs):
            self.lock = threading.Lock()
            return super().__call__(obs)

    policy = Caching()
    with runner_of() as runner:
        assert [runner.rollout(policy, 1).action[0].tolist() for _ in range(2)] == [[1, 2, 3], [3, 6, 9]]


def test_a_scripted_module_that_changes_itself_is_refused():
    with pytest.warns((DeprecationWarning, FutureWarning)):
        network = torch.jit.script(nn.Sequential(nn.BatchNorm1d(1), nn.Flatten(0)).double())
    with runner_of(envs_per_runner=2) as runner, pytest.raises(TypeError, match="cannot be kept"):
        runner.rollout(network, 1)


@pytest.mark.parametrize("kind", [Noise, Containers])
def test_a_policy_that_the_user_has_dropped_is_not_kept(kind):
    policy = kind()
    alive = weakref.ref(policy)
    with runner_of() as runner:
        runner.rollout(policy, 2)
        del policy
        for _ in range(3):
            runner.rollout(lambda obs: [0], 1)
            gc.collect()
        assert alive() is None and not runner._collector.snapshot_store.kept.places
