"""Leases, the order of calls, `send` and `recv`, and arguments."""

import gc
import multiprocessing
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import mprunner.vector
from mprunner import EpisodeEnded, RingFull, SpaceMismatch
from mprunner.vector import ShmVectorEnv, make_vec
from tests.envs import Counting
from tests.vector.envs import Noisy, Troubled, assert_same, box
from tests.vector.test_like_sync import SPACES

ZEROS = np.zeros(4, np.int64)


@pytest.fixture
def gated():
    """Four envs in two workers. Env 3 does not finish its first step before `release()`."""
    gate, key = os.pipe()
    with ShmVectorEnv([Troubled] * 4, n_workers=2, start_method="fork") as envs:
        envs.reset(seed=0)
        envs.set_attr("gate", gate)
        envs.call("arm", 3, "wait")
        yield envs, lambda: os.write(key, b"x")
        os.write(key, b"x")
    os.close(gate)
    os.close(key)


def test_public_names_and_no_torch():
    assert mprunner.vector.__all__ == ["ShmVectorEnv", "make_vec"]
    script = (
        "import sys, mprunner; mprunner.vector.make_vec('CartPole-v1', 2).reset(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_workers_end_on_close():
    envs = ShmVectorEnv([Counting] * 64, n_workers=3)
    pids = envs.pids
    assert len(pids) == 3
    obs, _ = envs.reset(seed=0)
    envs.close()
    envs.close()
    assert not any(map(psutil.pid_exists, pids))
    assert obs[:, 0].tolist() == list(range(64))
    for call in (envs.reset, envs.step_wait, envs.render, envs.recv, lambda: envs.step(ZEROS)):
        with pytest.raises(ClosedEnvironmentError):
            call()


def test_max_concurrency_bounds_the_workers():
    with ShmVectorEnv([Counting] * 4, False, False, max_concurrency=3, n_workers=4) as envs:
        assert len(envs.pids) == 3


def test_a_dropped_vector_env_closes_its_envs(tmp_path):
    class Closing(Counting):
        def close(self):
            with open(tmp_path / "closed", "a") as file:
                file.write("x")

    envs = ShmVectorEnv([Closing] * 3, n_workers=2)
    pids = envs.pids
    del envs
    gc.collect()
    assert not any(map(psutil.pid_exists, pids))
    assert (tmp_path / "closed").read_text() == "xxx"


def test_only_held_observations_take_memory_and_a_full_ring_loses_no_step():
    with ShmVectorEnv([lambda: Counting(length=999)] * 4, max_bytes=64 * 8) as envs:
        envs.reset(seed=0)
        rest = [envs.step(ZEROS)[1:] for _ in range(50)]
        held = []
        with pytest.raises(RingFull):
            for _ in range(9):
                held.append(envs.step(ZEROS)[0])
        assert [obs[0, 2] for obs in held] == list(range(51, 59))
        held.clear()
        assert envs.step(ZEROS)[0][0, 2] == 59
        assert [step[0][0] for step in rest] == list(range(1, 51))


def test_writing_to_observations_changes_no_later_ones():
    with ShmVectorEnv([Counting] * 4) as envs:
        envs.reset(seed=0)[0][:] = -1
        options = {"reset_mask": np.array([True, False, False, False])}
        assert envs.reset(options=options)[0][:, :2].tolist() == [[0, 1], [1, 0], [2, 0], [3, 0]]
        assert "reset_mask" in options


def test_last_observation_and_info_survive_an_env_that_reuses_them():
    class Reusing(Counting):
        def __init__(self):
            super().__init__(length=1)
            self.obs, self.info = np.zeros(4, np.float32), {}

        def observe(self, action):
            self.obs[:], self.info["t"] = super().observe(action), self.t
            return self.obs

        def step(self, action):
            return *super().step(action)[:4], self.info

    with ShmVectorEnv([Reusing], autoreset_mode="SameStep") as envs:
        envs.reset(seed=7)
        obs, *_, info = envs.step([2])
    assert (obs[0].tolist(), info["final_obs"][0].tolist()) == ([7, 1, 0, 0], [7, 0, 1, 2])
    assert info["final_info"]["t"].tolist() == [1]


def test_workers_draw_different_global_numbers_which_a_seed_repeats():
    class Careless(Counting):
        def observe(self, action):
            return np.random.random(4).astype(np.float32)

    with ShmVectorEnv([Careless] * 2, n_workers=2) as envs:
        unseeded, seeded = envs.reset()[0], envs.reset(seed=1)[0]
        assert not (unseeded[0] == unseeded[1]).any()
        assert not (seeded[0] == seeded[1]).any()
        assert_same(envs.reset(seed=1)[0], seeded)


def test_calls_out_of_order_raise_gymnasiums_errors():
    with ShmVectorEnv([Counting] * 4) as envs:
        for early in (lambda: envs.step(ZEROS), lambda: envs.reset(options={"reset_mask": np.arange(4) > 1})):
            with pytest.raises(ResetNeeded):
                early()
        starts = {
            "reset": envs.reset_async,
            "step": lambda: envs.step_async(ZEROS),
            "call": lambda: envs.call_async("t"),
        }
        for name, start in starts.items():
            with pytest.raises(NoAsyncCallError) as caught:
                getattr(envs, f"{name}_wait")()
            assert caught.value.name == name
            start()
            for other in (*starts.values(), lambda: envs.set_attr("t", 0), lambda: envs.send(ZEROS)):
                with pytest.raises(AlreadyPendingCallError) as caught:
                    other()
                assert caught.value.name == name
            getattr(envs, f"{name}_wait")()


def test_a_step_that_timed_out_can_be_waited_for_again(gated):
    envs, release = gated
    envs.step_async(ZEROS)
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0.01)
    release()
    assert envs.step_wait()[0][:, 2].tolist() == [1] * 4


def test_a_reset_drops_a_step_that_timed_out(gated):
    envs, release = gated
    envs.step_async(ZEROS)
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0)
    release()
    assert envs.reset(seed=10)[0][:, :3].tolist() == [[10 + env, 0, 0] for env in range(4)]


def test_recv_does_not_wait_for_a_slow_env(gated):
    envs, release = gated
    envs.send(np.array([0, 1, 2, 0]))
    obs, *_, info = envs.recv(3)
    assert (info["env_id"].tolist(), obs[:, 3].tolist(), info["t"].tolist()) == ([0, 1, 2], [0, 1, 2], [1, 1, 1])
    with pytest.raises(multiprocessing.TimeoutError):
        envs.recv(timeout=0.01)
    for wrong in (lambda: envs.send([0, 0], [0, 3]), lambda: envs.step(ZEROS)):
        with pytest.raises(AlreadyPendingCallError):
            wrong()
    with pytest.raises(ValueError, match="min_ready: expected at most the 1 envs"):
        envs.recv(2)
    envs.send([2, 1], [1, 0])
    assert envs.recv(2)[0].tolist() == [[0, 0, 2, 1], [1, 0, 2, 2]]
    release()
    assert envs.recv()[4]["env_id"].tolist() == [3]
    with pytest.raises(NoAsyncCallError):
        envs.recv()
    assert envs.step(ZEROS)[0][:, 2].tolist() == [3, 3, 2, 2]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("kind", ["arrays", "text"])
def test_send_and_recv_give_each_env_its_own_trajectory(kind, mode):
    env_fns = [lambda: Noisy(SPACES[kind][0], box(1), "numbers")] * 5
    singles = [SyncVectorEnv(env_fns[:1], autoreset_mode=mode) for _ in env_fns]
    for seed, single in enumerate(singles):
        single.reset(seed=seed)
    rng, ids = np.random.default_rng(0), np.arange(5)
    with ShmVectorEnv(env_fns, autoreset_mode=mode, n_workers=2) as envs:
        envs.reset(seed=0)
        for _ in range(40):
            envs.send(np.ones((len(ids), 1), np.float32), rng.permutation(ids))
            *batch, info = envs.recv(int(rng.integers(1, 4)))
            ids = info["env_id"]
            for row, env in enumerate(ids):
                *expected, alone = singles[env].step(np.ones((1, 1), np.float32))
                assert_same([field[row] for field in batch], [field[0] for field in expected])
                assert_same(
                    {key: info[key][row] for key in alone if key != "final_info"},
                    {key: alone[key][0] for key in alone if key != "final_info"},
                )
        assert_same(envs.reset(seed=3), SyncVectorEnv(env_fns).reset(seed=3))
        envs.step(np.ones((5, 1), np.float32))


def test_bad_calls_change_nothing():
    with ShmVectorEnv([lambda: Counting(length=2)] * 4, autoreset_mode=AutoresetMode.DISABLED) as envs:
        envs.reset(seed=0)
        for kind, message, call in [
            (SpaceMismatch, r"action: expected shape \(4,\), found shape \(3,\)", lambda: envs.step([0, 0, 0])),
            (SpaceMismatch, "found 0.5", lambda: envs.step(np.full(4, 0.5))),
            (SpaceMismatch, "action", lambda: envs.step(list("left"))),
            (ValueError, "seed: expected 4 seeds", lambda: envs.reset(seed=[1])),
            (TypeError, "seed: expected an integer", lambda: envs.reset(seed=1.5)),
            (TypeError, "reset_mask", lambda: envs.reset(options={"reset_mask": [True] * 4})),
            (ValueError, "reset_mask: expected shape", lambda: envs.reset(options={"reset_mask": np.ones(3, bool)})),
            (ValueError, "at least one True", lambda: envs.reset(options={"reset_mask": np.zeros(4, bool)})),
            (ValueError, "values: expected 4", lambda: envs.set_attr("t", [1, 2])),
            (ValueError, "use its own step", lambda: envs.call("step", 0)),
            (AttributeError, "missing", lambda: envs.get_attr("missing")),
            (IndexError, "env_ids", lambda: envs.send([0], [4])),
            (ValueError, "at most once", lambda: envs.send([0, 0], [1, 1])),
        ]:
            with pytest.raises(kind, match=message):
                call()
        assert [envs.step(ZEROS)[0][0, 1:3].tolist() for _ in range(2)] == [[0, 1], [0, 2]]
        with pytest.raises(EpisodeEnded, match="reset_mask"):
            envs.step(ZEROS)
        assert envs.get_attr("t") == (2,) * 4


@pytest.mark.parametrize(
    ("kind", "message", "arguments"),
    [
        (TypeError, "env_fns: expected a list", {"env_fns": []}),
        (TypeError, "env_fns: expected a list", {"env_fns": Counting}),
        (TypeError, r"env_fns\[0\].*pass a function", {"env_fns": [Counting()]}),
        (ValueError, "the same one twice", {"env_fns": [lambda env=Counting(): env] * 2, "n_workers": 1}),  # noqa: B008
        (ValueError, "autoreset_mode", {"autoreset_mode": "Never"}),
        (ValueError, "observation_mode", {"observation_mode": "equal"}),
        (ValueError, "worker", {"worker": print}),
        (ValueError, "context", {"context": "fork", "start_method": "spawn"}),
        (ValueError, "n_workers", {"n_workers": -1}),
        (ValueError, "max_bytes", {"max_bytes": 0}),
    ],
)
def test_bad_arguments_are_named(kind, message, arguments):
    with pytest.raises(kind, match=message):
        ShmVectorEnv(**{"env_fns": [Counting], **arguments})


def test_make_vec_passes_arguments_on():
    with make_vec("Pendulum-v1", 3, n_workers=1, vector_kwargs={"autoreset_mode": "SameStep"}, g=2.0) as envs:
        assert (envs.get_attr("g"), len(envs.pids)) == ((2.0,) * 3, 1)
        assert envs.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
        assert repr(envs) == "ShmVectorEnv(Pendulum-v1, num_envs=3)"
    with pytest.raises(gym.error.NameNotFound, match="Close ids: CartPole-v1"):
        make_vec("CartPol-v1", 2)


class Doubling(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def changeable(name):
    env = gym.make(name, max_episode_steps=9)
    env.unwrapped.double = lambda: setattr(env, "env", Doubling(env.env))
    return env


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_a_change_to_the_usual_wrappers_counts_from_the_next_step_of_a_long_run(name, mode):
    env_fns = [lambda: changeable(name)] * 3
    plain = SyncVectorEnv(env_fns, autoreset_mode=mode)
    plain.action_space.seed(0)
    with ShmVectorEnv(env_fns, autoreset_mode=mode, n_workers=2) as envs:
        assert_same(envs.reset(seed=1), plain.reset(seed=1))
        for step in range(400):
            for one in (envs, plain):
                if step == 150:
                    one.set_attr("_max_episode_steps", 4)
                if step == 300:
                    one.call("double")
            actions = plain.action_space.sample()
            assert_same(envs.step(actions), plain.step(actions))
        assert envs.get_attr("_elapsed_steps") == plain.get_attr("_elapsed_steps")
