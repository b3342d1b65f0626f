"""What a training loop leans on: streams, recurrent state, infos, live control and central inference."""

import itertools
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch

from mprunner import MultiEpisodeRunner, SpaceMismatch
from tests.envs import Counting, check_rollout, cycle
from tests.reference import assert_same, fields

PLACES = [{}, {"n_workers": 0}, {"inference": "central"}, {"inference": "central", "batch": False, "n_workers": 1}]


class Stamped:
    stamp = 0

    def __call__(self, obs):
        return {"action": cycle(obs), "stamp": np.full(len(obs), self.stamp)}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("lag", "stamps"), [(0, [0, 1, 2, 3, 4]), (1, [0, 0, 1, 2, 3]), (2, [0, 0, 0, 1, 2])])
def test_the_lag_is_exact(lag, stamps, place):
    policy, batches = Stamped(), []
    with MultiEpisodeRunner(Counting, **place) as runner:
        for batch in itertools.islice(runner.stream(policy, 3, lag), 5):
            batches.append(batch)
            policy.stamp += 1
        after = runner.rollout(policy, 3)
        runner.reset(seed=0)
        whole = runner.rollout(policy, 15)
    assert [np.unique(batch.extras["stamp"]).item() for batch in batches] == stamps
    assert [batch.version for batch in batches] == stamps
    assert_same(np.concatenate([batch.next_obs for batch in batches]), whole.next_obs)
    assert after.first[0].all()


def test_control_calls_in_a_stream_follow_the_batch_in_flight():
    with MultiEpisodeRunner(lambda: Counting(1000)) as runner:
        stream = runner.stream(cycle, 10)
        for expected in (20, 30):
            next(stream)
            with pytest.raises(AttributeError):
                runner.get_attr("missing")
            assert runner.get_attr("t") == [expected] * 2
        runner.reset()
        with pytest.raises(RuntimeError, match="ended by another call"):
            next(stream)


class Counter:
    """Its state counts the episode's steps, which `Counting` observes too."""

    def initial_state(self, count):
        return {"n": np.zeros(count)}

    def __call__(self, obs, state):
        return {"action": cycle(obs), "n": state["n"], "state": {"n": state["n"] + 1}}


@pytest.mark.parametrize("place", PLACES)
def test_state_lasts_across_calls_and_resets_with_episodes(place):
    with MultiEpisodeRunner(Counting, envs_per_runner=2, **place) as runner:
        for steps in (2, 2, 9, 1):
            batch = runner.rollout(Counter(), steps)
            assert batch.extras["n"].tolist() == batch.obs[..., 2].tolist()
            assert batch.initial_state["n"].tolist() == batch.obs[0, :, 2].tolist()
        runner.reset(1)
        for history in runner.collect(Counter(), store=True):
            assert history.extras["n"].tolist() == history.obs[:, 2].tolist()
        for episode in runner.episodes(Counter(), 7):
            assert episode.extras["n"].tolist() == list(range(len(episode)))


class Lstm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(4, 3, num_layers=2)

    def initial_state(self, count):
        return torch.zeros(2, count, 3), torch.zeros(2, count, 3)

    def forward(self, obs, state):
        out, state = self.lstm(obs[None], state)
        return {"action": out[0].argmax(1), "out": out[0], "state": state}


def test_the_learner_recomputes_an_lstm_from_the_initial_state():
    policy = Lstm()
    with MultiEpisodeRunner(Counting, envs_per_runner=2) as runner:
        batches = [runner.rollout(policy, 6).torch() for _ in range(3)]
    for batch in batches:
        state = batch.initial_state
        for step in range(6):
            output = policy(batch.obs[step], tuple(part * ~batch.first[step, :, None] for part in state))
            torch.testing.assert_close(output["out"], batch.extras["out"][step])
            state = output["state"]


def test_a_recurrent_policy_must_return_its_state():
    class Forgetful(Counter):
        def __call__(self, obs, state):
            return cycle(obs)

    with MultiEpisodeRunner(Counting) as runner, pytest.raises(SpaceMismatch, match='"state"'):
        runner.rollout(Forgetful(), 1)


class Talkative(Counting):
    def step(self, action):
        *result, info = super().step(action)
        info["mixed"] = 1 if self.t == 1 else 0.5
        if self.t == 2 and self.tag == 1:
            info |= {"deep": {"vector": np.full(2, 7, np.uint8), "other": 1}, "word": "naïve"}
        return *result, info


def test_infos_are_stored_with_masks():
    keys = ["t", "mixed", "word", "never", "episode", ("deep", "vector")]
    with MultiEpisodeRunner(lambda: gym.wrappers.RecordEpisodeStatistics(Talkative()), info_keys=keys) as runner:
        for _ in range(3):
            batch = runner.rollout(cycle, 7)
            info, t = batch.info, batch.next_obs[..., 2]
            rare = (t == 2) & (batch.obs[..., 0] == 1)
            assert info["_t"].all() and (info["t"] == t).all()
            assert_same(info["mixed"], np.where(t == 1, 1, 0.5))
            assert_same(info["deep"], {"_vector": rare, "vector": np.stack([rare * np.uint8(7)] * 2, -1)})
            assert info["word"].tolist() == np.where(rare, "naïve", None).tolist()
            assert_same(
                (info["_word"], info["_deep"], info["_never"], info["_episode"]), (rare, rare, rare & False, batch.done)
            )
            assert_same(info["episode"]["l"][batch.done], batch.episode_lengths)
        runner.reset(seed=0)
        histories = runner.collect(cycle, store=True)
        (episode,) = runner.episodes(cycle, 1, seed=[1])
    assert histories[1].info["_word"].tolist() == [False] * 5
    assert histories[0].info["word"].tolist() == episode.info["word"].tolist() == [None, "naïve", None, None]
    assert episode.info["episode"]["r"][-1] == episode.total_reward


def test_attributes_are_reached_through_wrappers():
    with MultiEpisodeRunner(lambda: gym.wrappers.TimeLimit(Counting(), 99), n_runners=3, n_workers=2) as runner:
        runner.set_attr("length", 2)
        runner.set_attr("length", [1, 3], envs=[2, 0])
        assert runner.get_attr("length") == [3, 2, 1]
        assert runner.get_attr("_max_episode_steps", 1) == [99]
        assert [obs.tolist() for obs in runner.call("observe", action=2, envs=[2, 1])] == [[3, 0, 0, 2], [2, 0, 0, 2]]
        assert runner.rollout(cycle, 6).done.sum(0).tolist() == [2, 3, 6]
        with pytest.raises(ValueError, match="runner's own methods"):
            runner.call("reset")


def test_a_list_gives_each_runner_its_own_policy():
    with MultiEpisodeRunner(Counting, n_runners=3, n_workers=1) as runner:
        batch = runner.rollout([lambda obs: [2], Stamped(), lambda obs: [0]], 4)
    assert batch.action.T.tolist() == [[2, 2, 2, 2], [2, 0, 1, 2], [0, 0, 0, 0]]
    assert batch.extras["stamp"].shape == (4, 3)


class Local(torch.nn.Module):
    """Cannot be pickled, and remembers its batch sizes."""

    def __init__(self):
        super().__init__()
        self.lock, self.sizes = threading.Lock(), []

    def forward(self, obs):
        self.sizes.append(len(obs))
        return torch.randint(3, (len(obs),))


@pytest.mark.parametrize(("batch", "sizes"), [(True, [8] * 10), (False, [2] * 40)])
def test_central_inference_calls_the_parents_policy_reproducibly(batch, sizes):
    results = []
    for n_workers in (0, 1, 4):
        policy = Local()
        with MultiEpisodeRunner(
            Counting, n_runners=4, envs_per_runner=2, n_workers=n_workers, inference="central", batch=batch
        ) as runner:
            rollout = runner.rollout(policy, 10)
            assert policy.sizes == sizes
            results.append(
                [
                    fields(one)
                    for one in (rollout, *runner.collect(policy, store=True), *runner.episodes(policy, 11, seed=0))
                ]
            )
            latency = runner.latency()
        check_rollout(rollout)
        assert_same(results[-1], results[0])
    assert len(latency["observers"]) == 4
    for view in (latency["agent"], *latency["observers"]):
        assert list(view["latency"]) == list(view["throughput"]) == [50, 75, 90, 95]
        assert 0 < view["latency"][50] <= view["latency"][95]


def test_a_failing_central_policy_leaves_the_runner_working():
    with MultiEpisodeRunner(Counting, inference="central") as runner:
        with pytest.raises(ZeroDivisionError):
            runner.rollout(lambda obs: 1 // int(2 - obs[0, 2]) * cycle(obs), 5)
        check_rollout(runner.rollout(cycle, 5))
