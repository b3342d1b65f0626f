"""The exception of a signal handler is never taken for damage in what is being read or saved."""

import signal

from mprunner import MultiEpisodeRunner, datasets
from mprunner.replay import ReplayBuffer
from tests.workers.test_signals import handling, lands_at, preempt


def assert_keeps_its_type(call):
    with handling(signal.SIGUSR1, preempt):
        point = 0
        while lands_at(point, call):
            point += 1 + point // 10  # a checkpoint has thousands
    assert point > 9


def test_in_a_dataset(tmp_path):
    with MultiEpisodeRunner("FrozenLake-v1", n_workers=0) as runner:
        dataset = datasets.record(runner, "random", "lake-v0", episodes=1, root=tmp_path)
    assert_keeps_its_type(lambda: dataset[0])


def test_in_a_replay_file(tmp_path):
    with MultiEpisodeRunner("FrozenLake-v1", n_workers=0) as runner:
        buffer = ReplayBuffer(9, runner.observation_space, runner.action_space)
        runner.fill(buffer, "random", 2)
    buffer.save(tmp_path / "buffer.npz")
    assert_keeps_its_type(lambda: ReplayBuffer.load(tmp_path / "buffer.npz"))


def test_in_the_checkpoint_of_a_runner_without_workers():
    with MultiEpisodeRunner("CartPole-v1", n_runners=1, n_workers=0) as runner:
        state = runner.state_dict()
        assert_keeps_its_type(lambda: runner.load_state_dict(state))
        assert_keeps_its_type(runner.state_dict)
