import gc
import os
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from mprunner import ClosedError, MultiEpisodeRunner, SpaceMismatch, ThreadEnvironment, TimeStep
from mprunner.envs import thread
from mprunner.envs.thread import TensorSpec
from tests.envs import Counting, check_rollout, cycle


class Tied(Counting):
    """Like an OpenGL context: works only on the thread that made it, and logs its calls."""

    def __init__(self, log=None):
        super().__init__()
        self.thread, self.log, self.gravity = threading.current_thread(), [] if log is None else log, 10
        assert self.thread is not threading.main_thread()

    def touch(self, name):
        assert threading.current_thread() is self.thread
        self.log.append(name)
        return name

    def reset(self, **kwargs):
        self.touch("reset")
        return super().reset(**kwargs)

    def step(self, action):
        self.touch("step")
        if self.gravity < 0:
            raise FloatingPointError("fell upwards")
        return super().step(action)

    def render(self):
        return self.touch("render")

    def close(self):
        self.touch("close")

    @property
    def pixels(self):
        return self.touch("pixels")


class Nested(gym.Env):
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (2, 2), np.uint8), rest=spaces.Tuple([spaces.Discrete(3, start=1), spaces.Text(9)])
    )
    action_space = spaces.Dict(keys=spaces.MultiDiscrete([2, 3]), move=spaces.Box(-1, 1, (2,)))

    def reset(self, **kwargs):
        self.image = np.zeros((2, 2), np.uint8)
        return {"image": self.image, "rest": (1, "go")}, {}

    def step(self, action):
        self.image += 1
        self.action = action
        info = {"lives": 3, "body": {"at": np.ones(2, np.float32)}, "name": "ant"}
        return {"image": self.image, "rest": (2, "on")}, np.array([0.5]), False, False, info


NESTED_ACTION = {"keys": torch.tensor([[1, 2]]), "move": torch.tensor([[0.5, -1.0]], requires_grad=True)}
ONE = torch.tensor([1])


def test_public_names():
    assert thread.__all__ == ["TensorSpec", "ThreadEnvironment", "TimeStep"]
    assert " ".join(TimeStep._fields) == "step_type reward discount observation prev_action env_id env_info"
    assert (TimeStep.FIRST, TimeStep.MID, TimeStep.LAST) == (0, 1, 2)
    assert (ThreadEnvironment.batched, ThreadEnvironment.batch_size) == (True, 1)


def test_everything_happens_on_the_envs_thread():
    log = []
    env = ThreadEnvironment(lambda: gym.Wrapper(Tied(log)))
    env.reset()
    env.step(ONE)
    assert (env.render(), env.pixels, env.touch("method")) == ("render", "pixels", "method")
    home = env.thread
    env.close()
    env.close()
    assert log == ["reset", "step", "render", "pixels", "method", "close"]
    assert not home.is_alive()
    with pytest.raises(ClosedError):
        env.step(ONE)


def test_episodes_reset_themselves_and_only_termination_has_no_discount():
    with ThreadEnvironment(lambda: Counting(length=2)) as env:
        env.seed(10)
        steps = [env.step(torch.tensor([2])) for _ in range(7)]
    joined = TimeStep(*(torch.cat(field) for field in zip(*(step[:-1] for step in steps), strict=True)), {})
    assert joined.step_type.tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert joined.discount.tolist() == [1, 1, 0, 1, 1, 1, 1]
    assert joined.reward.tolist() == [0, 2, 3, 0, 2, 3, 0]
    assert joined.prev_action.tolist() == [0, 2, 2, 0, 2, 2, 0]
    assert joined.env_id.tolist() == [0] * 7
    assert joined.observation[3:5].tolist() == [[10, 1, 0, 0], [10, 1, 1, 2]]
    assert [step.env_info["t"].item() for step in steps[1:]] == [1, 2, 0, 1, 2, 0]


def test_matches_a_plain_env_also_after_asking_for_the_info_spec():
    plain = gym.make("Pendulum-v1")
    with ThreadEnvironment("Pendulum-v1") as env:
        env.seed(3)
        assert env.env_info_spec() == {}
        np.testing.assert_array_equal(env.reset().observation[0], plain.reset(seed=3)[0])
        for torque in np.linspace(-2, 2, 5, dtype=np.float32)[:, None]:
            obs, reward, *_ = plain.step(torque)
            step = env.step(torch.tensor(torque)[None])
            np.testing.assert_array_equal(step.observation[0], obs)
            assert step.reward.item() == np.float32(reward)


def test_nested_values_and_their_specs():
    with ThreadEnvironment(Nested) as env:
        assert env.env_info_spec() == {
            "lives": TensorSpec((), torch.int64),
            "body": {"at": TensorSpec((2,), torch.float32)},
        }
        assert env.observation_spec() == {
            "image": TensorSpec((2, 2), torch.uint8, np.zeros((2, 2)), np.full((2, 2), 255)),
            "rest": (TensorSpec((), torch.int64, 1, 3), spaces.Text(9)),
        }
        assert env.action_spec()["keys"] == TensorSpec((2,), torch.int64, [0, 0], [1, 2])
        assert env.reward_spec() == TensorSpec((), torch.float32)
        first, second, _ = env.reset(), env.step(NESTED_ACTION), env.step(NESTED_ACTION)
        assert env.action["move"].tolist() == [0.5, -1.0]
    assert first.env_info["body"]["at"].tolist() == [[0, 0]]
    assert first.prev_action["move"].tolist() == [[0, 0]]
    assert second.observation["image"].tolist() == [[[1, 1], [1, 1]]]  # although the env reuses its array
    assert (second.observation["rest"][1], second.env_info["name"]) == (("on",), ("ant",))
    assert (second.reward.tolist(), second.prev_action["keys"].tolist()) == ([0.5], [[1, 2]])


def test_an_action_without_its_leading_one_is_refused_and_the_episode_goes_on():
    with ThreadEnvironment(Counting) as env:
        env.reset()
        with pytest.raises(SpaceMismatch, match=r"action: expected shape \(1,\), found shape \(\)"):
            env.step(torch.tensor(1))
        assert env.step(ONE).observation[0, 2] == 1


def test_exceptions_reach_the_caller_and_the_next_step_resets():
    with ThreadEnvironment(Tied) as env:
        env.reset()
        env.gravity = -1
        with pytest.raises(FloatingPointError, match="fell upwards"):
            env.step(ONE)
        assert not hasattr(env, "no_such_thing")
        assert env.step(ONE).step_type == TimeStep.FIRST


def test_a_failing_constructor_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        ThreadEnvironment(lambda: 1 / 0)
    with pytest.raises(TypeError, match="pass a function that makes one"):
        ThreadEnvironment(Counting())
    assert set(threading.enumerate()) <= before


def test_a_failing_close_raises_once():
    class Broken(Counting):
        def close(self):
            raise OSError("no display")

    env = ThreadEnvironment(Broken)
    with pytest.raises(OSError, match="no display"):
        env.close()
    env.close()


def test_a_dropped_env_is_closed_on_its_thread():
    log = []
    env = ThreadEnvironment(lambda: Tied(log))
    home = env.thread
    del env
    gc.collect()
    home.join(30)
    assert log == ["close"]


def test_a_forked_process_is_refused_rather_than_left_waiting():
    with ThreadEnvironment(Counting) as env:
        if (pid := os.fork()) == 0:
            try:
                env.reset()
            except ClosedError:
                os._exit(7)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


def test_runners_use_it_as_an_ordinary_env():
    with MultiEpisodeRunner(lambda: ThreadEnvironment(Tied).as_gymnasium(), envs_per_runner=2) as runner:
        check_rollout(runner.rollout(cycle, 20))
        runner.set_attr("gravity", -1)
        assert runner.call("touch", "x") == ["x"] * 4
        with pytest.raises(FloatingPointError):
            runner.rollout(cycle, 1)


def test_as_gymnasium_needs_no_torch_and_is_closed_at_exit():
    script = (
        "import sys, gymnasium, mprunner\n"
        "class Loud(gymnasium.Wrapper):\n"
        "    def close(self): print('closed')\n"
        "env = mprunner.ThreadEnvironment(lambda: Loud(gymnasium.make('CartPole-v1'))).as_gymnasium()\n"
        "env.reset(seed=5)\n"
        "print(env.step(0)[1], env.np_random_seed, 'torch' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["1.0", "5", "False", "closed"]
