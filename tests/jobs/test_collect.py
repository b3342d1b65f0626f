import pickle
import time

import gymnasium as gym
import numpy as np
import pytest
import torch

from mprunner import BaseLearner, ClosedError, EpisodeEnded, EpisodeRunner, MultiEpisodeRunner, RingFull, make_runner
from tests.envs import Counting, cycle
from tests.reference import assert_same, fields, plain_loop

SPACES = Counting().observation_space, Counting().action_space


class Learner(BaseLearner):
    def act(self, obs):
        assert obs.dtype == torch.float32
        return (obs[:, :1] + obs[:, 2:3]).long() % 3


@pytest.mark.parametrize(
    ("steps", "n_runners", "width", "n_workers"), [(1, 1, 1, None), (3, 6, 1, None), (20, 3, 2, 2), (None, 2, 3, 0)]
)
def test_the_classic_loop_equals_a_plain_loop(steps, n_runners, width, n_workers):
    seen = [[] for _ in range(n_runners * width)]
    with MultiEpisodeRunner(Counting, 6, n_runners, envs_per_runner=width, n_workers=n_workers) as runner:
        for _ in range(12):
            histories = runner.collect(Learner(*SPACES), steps=steps, store=True)
            merged = EpisodeRunner.merge_histories(*SPACES, *histories)
            for at, field in enumerate(merged):
                assert type(field) is np.ndarray and field.flags.c_contiguous
                assert all(np.shares_memory(field, history[at]) for history in histories)
                assert_same(field, np.concatenate([history[at] for history in histories]))
            for env, done in enumerate(runner.is_done()):
                seen[env].append(histories[env])
                assert done == histories[env].done[-1, 0]
                if done:
                    runner.reset(env)
    for env, histories in enumerate(seen):
        whole = EpisodeRunner.merge_histories(*SPACES, *histories)
        expected = plain_loop(Counting, cycle, [env + 1], len(whole.obs), max_steps=6)
        for name in ("action", "reward", "terminated", "truncated", "first"):
            assert_same(getattr(whole, name), np.array(expected[name]))
        assert_same(whole.obs, np.array(expected["obs"])[:, 0])
        assert_same(whole.next_obs, np.array(expected["next_obs"])[:, 0])
        assert_same(whole.done, (whole.terminated | whole.truncated).astype(np.int64))


def test_long_episodes_grow_in_chunks_with_their_extras():
    makers = [lambda length=length: Counting(length) for length in (700, 2, 64, 129)]
    with MultiEpisodeRunner(makers, envs_per_runner=2) as runner:
        histories = runner.collect(lambda obs: {"action": cycle(obs), "t": obs[:, 2]}, store=True)
    for history, length in zip(histories, (700, 2, 64, 129), strict=True):
        assert history.extras["t"].tolist() == history.obs[:, 2].tolist() == list(range(length))
        assert history.next_obs[:, 2].tolist() == list(range(1, length + 1))


def test_extras_of_an_earlier_policy_do_not_linger():
    with MultiEpisodeRunner(lambda: Counting(100)) as runner:
        for value in (1, 2, 2.5):
            histories = runner.collect(lambda obs, v=value: {"action": cycle(obs), "v": [v]}, 2, store=True)
            assert [history.extras["v"].tolist() for history in histories] == [[value] * 2] * 2
        assert runner.collect(cycle, 2, store=True)[0].extras == {}


def test_an_ended_episode_is_refused_before_anything_steps():
    with MultiEpisodeRunner(Counting) as runner:
        assert runner.collect(cycle, 4) == [None, None]
        with pytest.raises(EpisodeEnded, match=r"envs \[0\]"):
            runner.collect(cycle, 1)
        assert runner.get_attr("t") == [4, 4]
        stats = runner.get_stats()
        assert runner.rollout(cycle, 1).first.tolist() == [[True, False]]
    assert (stats[1]["steps"], stats[1]["episode_length"], stats[1]["episode_return"]) == (4, 4, pytest.approx(10.8))
    assert stats[1]["duration"] == pytest.approx(sum(stats[1][f"{part}_time"] for part in ("env", "policy", "wait")))


def test_an_endless_episode_stops_at_max_bytes():
    with (
        MultiEpisodeRunner(lambda: Counting(10**9), max_bytes=100_000) as runner,
        pytest.raises(RingFull, match="max_bytes"),
    ):
        runner.collect(cycle, store=True)


def test_other_sources_are_concatenated():
    empty = EpisodeRunner.init_run_history(*SPACES)
    assert [(field.shape, field.dtype.name) for field in empty] == [
        ((0, 4), "float32"), ((0, 1), "int64"), ((0, 1), "float64"), ((0, 4), "float32"), ((0, 1), "int64"),
    ]  # fmt: skip
    with MultiEpisodeRunner(Counting) as runner:
        one, two = runner.collect(cycle, store=True)
    assert np.shares_memory(EpisodeRunner.merge_histories(*SPACES, empty, one, two).obs, two.obs)
    for sources in [
        (two, one),
        (tuple(two), [field.tolist() for field in one]),
        (pickle.loads(pickle.dumps(two)), one.copy()),
    ]:
        merged = EpisodeRunner.merge_histories(*SPACES, *sources)
        assert_same(tuple(merged), tuple(np.concatenate(pair) for pair in zip(two, one, strict=True)))
        assert not np.shares_memory(merged.obs, one.obs)
    with pytest.raises(TypeError, match="store=True"):
        EpisodeRunner.merge_histories(*SPACES, None)


def test_a_lone_runner_equals_the_first_of_many():
    def policy(obs):
        return np.random.randint(2, size=len(obs))

    with MultiEpisodeRunner("CartPole-v1", base_seed=4) as many, make_runner("CartPole-v1", seed=5) as one:
        assert_same(fields(one.collect(policy, store=True)), fields(many.collect(policy, store=True)[0]))
        assert one.is_done() and many.exec_remote("is_done") == [True, True]
        with pytest.raises(EpisodeEnded):
            one.collect(policy)
        one.reset(), many.exec_remote("reset", proc=1)
        assert many.is_done() == [True, False]
        assert one.act(lambda obs: [1]) == 1
        assert one.get_stats()["episode_length"] == 0
    one.stop()
    with pytest.raises(ClosedError):
        one.collect(policy)


def test_rendering_is_paced():
    class Shown(Counting):
        frames = ()

        def render(self):
            self.frames += (time.monotonic(),)

    with MultiEpisodeRunner(Shown, n_runners=1) as runner:
        began = time.monotonic()
        runner.collect(cycle, render=True, fps=50)
        (frames,) = runner.get_attr("frames")
    assert len(frames) == 4
    assert frames[-1] - began >= 3 / 50


def test_box_actions_may_have_a_second_axis():
    class Pusher(BaseLearner):
        def act(self, obs):
            return obs[:, None, :1]

    env = gym.make("Pendulum-v1")
    history = EpisodeRunner(env, 3).collect(Pusher(env.observation_space, env.action_space), store=True)
    assert_same(history.action, history.obs[:, :1])
    assert history.torch().truncated[:, 0].tolist() == [False, False, True]


def test_a_learner_saves_and_loads_its_modules(tmp_path):
    one, other = Learner(*SPACES), Learner(*SPACES)
    one.net, other.net = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    one.save(tmp_path / "learner")
    other.eval().load(tmp_path / "learner")
    assert torch.equal(one.net.weight, other.net.weight)
    assert (other.training, other.net.training, other.is_cuda) == (False, False, False)
    with pytest.raises(ValueError, match="attributes"):
        Learner(*SPACES).load(tmp_path / "learner")
