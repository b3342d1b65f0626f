"""A `Mixture` draws a member for each episode, and each member acts as it would alone."""

import builtins
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from mpe2.simple_spread import simple_spread
from pettingzoo.classic.tictactoe import tictactoe
from torch import nn

from mprunner import Mixture, MultiEpisodeRunner, Policy, SpaceMismatch, accelerate
from mprunner.policy.binding import Binding
from tests.reference import assert_same, fields

LAYOUTS = [{}, {"n_workers": 0}, {"inference": "central"}]
OFFSET = 0


class Echo(gym.Env):
    """Shows its step count, takes any number, and ends after three to five steps."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Box(-1e4, 1e4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.end = 0, self.np_random.integers(3, 6)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.full(1, self.t, np.float32), float(action[0]), self.t == self.end, False, {}

    def loads(self):
        return getattr(builtins, "loads_of_members", 0)


class Constant(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = nn.Parameter(torch.tensor([float(value)]))

    def forward(self, obs):
        return obs * 0 + self.value + OFFSET


class Counter(Constant):
    """Counts up from its value, in a state whose batch axis is the second."""

    def initial_state(self, count):
        return self.value.detach().expand(1, count, 1).clone()

    def forward(self, obs, state):
        return {"action": state[0] + obs * 0, "state": state + 1, "counted": state[0, :, 0]}


def test_each_kind_of_member_acts_for_whole_episodes_by_its_weight():
    found = []
    for layout in LAYOUTS:
        with MultiEpisodeRunner(Echo, n_runners=2, envs_per_runner=3, **layout) as runner:
            net = Constant(100)
            first = runner.publish(accelerate(net))
            net.value.data += 100
            stepping = Policy(lambda obs, episode_step: episode_step[:, None] + 600.0).with_inputs("episode_step")
            members = [
                first,
                runner.publish(net),
                accelerate(Counter(300)),
                runner.publish(Counter(400)),
                Constant(500),
            ]
            batch = runner.rollout(Mixture([*members, stepping, Constant(-1)], [1, 1, 1, 1, 1, 3, 0]), 300)
        member, steps = batch.extras["member"], batch.obs[..., 0]
        counts = np.isin(member, (2, 3, 5))
        assert_same(batch.action[..., 0], (100 * (member + 1) + steps * counts).astype(np.float32))
        assert_same(batch.extras["_counted"], np.isin(member, (2, 3)))
        assert_same(batch.extras["counted"], np.where(batch.extras["_counted"], batch.action[..., 0], np.nan))
        assert (member[1:] == member[:-1])[~batch.first[1:]].all()
        np.testing.assert_allclose(
            np.bincount(member[batch.first]) / batch.first.sum(), [1 / 8] * 5 + [3 / 8], atol=0.07
        )
        found.append(member)
    assert_same(found[0], found[1])


class Noisy(Constant):
    def forward(self, obs):
        return self.value + torch.randn_like(obs)


def noisy_pool(runner):
    rng = np.random.default_rng()
    frozen = [accelerate(Noisy(1)), accelerate(Noisy(2)), Counter(30), lambda obs: rng.random((len(obs), 1))]
    return Mixture([*map(runner.publish, frozen), Noisy(3), "random"])


def test_the_bits_do_not_depend_on_cuts_workers_streams_or_a_checkpoint():
    def joined(batches):
        return [np.concatenate(some) for some in zip(*((b.action, b.extras["member"]) for b in batches), strict=True)]

    with MultiEpisodeRunner(Echo, envs_per_runner=2) as runner:
        whole = joined([runner.rollout(noisy_pool(runner), 24)])
    with MultiEpisodeRunner(Echo, envs_per_runner=2, n_workers=1, start_method="spawn") as runner:
        pool = noisy_pool(runner)
        parts = [runner.rollout(pool, steps) for steps in (1, 6, 3)]
        state = runner.state_dict()
    with MultiEpisodeRunner(Echo, envs_per_runner=2) as runner:
        runner.publish(Constant(0))
        runner.load_state_dict(state)
        parts += itertools.islice(runner.stream(noisy_pool(runner), 7), 2)
    assert_same(joined(parts), whole)
    assert len(np.unique(whole[0][whole[1] < 2])) == (whole[1] < 2).sum() > 10


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_running_episode_follows_its_member_through_a_changed_list(layout):
    with MultiEpisodeRunner(Echo, envs_per_runner=8, **layout) as runner:
        snapshots = [runner.publish(Constant(value)) for value in (100, 200)]
        pool = Mixture([*snapshots, Constant(300)])
        before = runner.rollout(pool, 1)
        pool.policies[:0] = [runner.publish(Counter(400))]
        pool.weights = [1, 0, 0, 0]
        after = runner.rollout(pool, 8)
        going_on = after.first.cumsum(0) == 0
        assert (after.action[..., 0] == np.where(going_on, before.action[..., 0], 400 + after.obs[..., 0])).all()
        assert (after.extras["member"] == np.where(going_on, before.extras["member"] + 1, 0)).all()
        assert (runner.rollout(Mixture([Constant(7)]), 1).action == 7).all()
        assert len({before.version, after.version}) == 2


class Loading(Constant):
    def __setstate__(self, state):
        builtins.loads_of_members = getattr(builtins, "loads_of_members", 0) + 1
        super().__setstate__(state)


def test_new_weights_and_new_snapshots_load_nothing_else():
    with MultiEpisodeRunner(Echo, n_runners=1, envs_per_runner=4) as runner:
        pool = Mixture([Loading(1), runner.publish(Loading(2))])
        for _ in range(4):
            runner.rollout(pool, 20)
        (before,) = runner.call("loads", envs=0)
        for weight in range(1, 4):
            members = [*pool.policies, *(runner.publish(Constant(value)) for value in range(weight))]
            runner.rollout(Mixture(members, [weight] + [1] * (weight + 1)), 20)
        assert runner.call("loads", envs=0) == [before]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_snapshot_keeps_the_settings_and_the_classes_that_it_was_frozen_with(layout, monkeypatch):
    class Scripted:
        gain = 10

        def __call__(self, obs):
            return obs * 0 + self.gain

    with MultiEpisodeRunner(Echo, envs_per_runner=4, **layout) as runner:
        members = [runner.publish(Constant(1)), runner.publish(Scripted())]
        monkeypatch.setitem(globals(), "OFFSET", 1000)
        Scripted.gain = 20
        frozen_gain = 20 if layout else 10  # this process has only the one class
        for _ in range(3):
            batch = runner.rollout(Mixture([*members, Constant(1), Scripted()]), 20)
            assert (batch.action[..., 0] == np.array([1, frozen_gain, 1001, 20])[batch.extras["member"]]).all()
    assert (OFFSET, Scripted.gain) == (1000, 20)


def test_a_live_member_keeps_what_it_changes_and_a_snapshot_does_not():
    class Stepping:
        def __init__(self):
            self.calls = 0

        def __call__(self, obs):
            self.calls += 1
            return obs * 0 + self.calls

    with MultiEpisodeRunner(Echo, n_runners=1) as runner:
        live = Stepping()
        for member, expected in ((runner.publish(live), [1, 2]), (live, [5, 6])):
            pool = Mixture([member])
            assert [runner.rollout(pool, 2).action.ravel().tolist() for _ in range(3)][-1] == expected
    assert live.calls == 6


@pytest.mark.parametrize("layout", LAYOUTS)
def test_members_are_evaluated_in_eval_mode(layout):
    dropping = nn.Sequential(Constant(1), nn.Dropout(0.9))
    with MultiEpisodeRunner(Echo, **layout) as runner:
        result = runner.evaluate(Mixture([dropping, runner.publish(dropping)]), 12)
    assert result.returns.tolist() == result.lengths.tolist() and dropping.training


def first_free(obs):
    return obs["action_mask"].argmax(1)


def last_free(obs):
    return 8 - obs["action_mask"][:, ::-1].argmax(1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pool_of_opponents(layout):
    with MultiEpisodeRunner(tictactoe.env, envs_per_runner=2, **layout) as runner:
        pool = Mixture([first_free, runner.publish(last_free), "random"])
        games = list(runner.episodes({"player_1": first_free, "player_2": pool}, 20, seed=0))
        runner.evaluate({"player_1": first_free, "player_2": pool}, 2, deterministic=True)
    replies = {0: set(), 1: set(), 2: set()}
    for game in games:
        (member,) = set(game.extras["player_2"]["member"][game.alive["player_2"]])
        replies[member].add(game.action["player_2"][1])
    assert (replies[0], replies[1]) == ({1}, {8}) and len(replies[2]) > 1 and 0 not in replies[2]


def test_a_team_shares_its_draw_and_knows_its_state_and_its_ids():
    def member(number):
        def act(obs, env_state, agent_id):
            return {"action": agent_id * 0 + number, "seen": env_state[np.arange(len(obs)), 18 * agent_id + 2]}

        return act

    with MultiEpisodeRunner(lambda: simple_spread.parallel_env(max_cycles=3), envs_per_runner=2) as runner:
        batch = runner.rollout(Policy(Mixture(map(member, range(3)))).with_inputs("env_state", "agent_id"), 30)
    state = np.concatenate(list(batch.obs.values()), -1)
    for number, name in enumerate(batch.alive):
        own = batch.agent(name)
        assert_same(own.inputs["env_state"], state)
        assert (own.inputs["agent_id"] == number).all() and (own.extras["seen"] == own.obs[..., 2]).all()
        assert (own.action == own.extras["member"]).all() and (own.action == batch.action["agent_0"]).all()
    assert set(batch.action["agent_0"].ravel()) == {0, 1, 2}


def test_a_published_mixture_stays_as_it_was():
    with MultiEpisodeRunner(Echo, seed=0) as runner:
        pool = Mixture([Constant(1), runner.publish(Constant(2))])
        frozen = runner.publish(pool)
        expected = fields(runner.rollout(pool, 20))
        pool.policies[0].value.data += 5
        pool.policies.pop()
        runner.rollout(pool, 1)
        runner.reset(seed=0)
        assert_same(fields(runner.rollout(frozen, 20)), expected)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Mixture([]), ValueError, "at least one"),
        (lambda: Mixture({"a": "random"}), TypeError, "a list of policies"),
        (lambda: Mixture(["random"], [1, 2]), ValueError, "one for each of the 1 policies"),
        (lambda: Mixture(["random"] * 2, [1, np.nan]), ValueError, "finite"),
        (lambda: Mixture([3]), TypeError, "expected a callable"),
        (lambda: Mixture([Mixture(["random"])]), TypeError, "no Mixture"),
        (lambda: Mixture([lambda obs: {"action": obs, "member": obs}]), SpaceMismatch, "'member' is taken"),
        (lambda: Policy(lambda obs, env_state: obs).with_inputs("env_state"), TypeError, r"a method state\(\)"),
    ],
)
def test_mistakes_are_named(make, error, words):
    with MultiEpisodeRunner(Echo, n_workers=0) as runner, pytest.raises(error, match=words):
        runner.rollout(make(), 2)


def test_a_population_steps_only_the_envs_that_it_wants():
    with MultiEpisodeRunner(Echo, n_runners=1, envs_per_runner=8) as runner:
        both = runner.evaluate({value: Constant(value) for value in (1, 2)}, 1, seed=0)
        assert runner.get_attr("t")[1:] == [0] * 7
        assert both[2].mean == 2 * both[1].mean == runner.evaluate(Constant(2), 1, seed=0).mean


def test_evaluating_a_snapshot_again_binds_its_members_only_once(monkeypatch):
    def member(obs, deterministic=False):
        return np.full((len(obs), 1), deterministic, np.float32)

    bound, bind = [], Binding.__init__
    monkeypatch.setattr(Binding, "__init__", lambda *args: bound.append(bind(*args)))
    with MultiEpisodeRunner(Echo, n_runners=1, n_workers=0) as runner:
        snapshot = runner.publish(Mixture([member]))
        for _ in range(3):
            runner.evaluate(snapshot, 2, deterministic=True)
        before = len(bound)
        runner.evaluate(snapshot, 2, deterministic=True)
        assert len(bound) == before
