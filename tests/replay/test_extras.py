"""Extras, `gather`, and the index that `fill` gives."""

import copy
import dataclasses
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from mprunner import MultiEpisodeRunner, Policy, SpaceMismatch, tree
from mprunner.replay import ReplayBuffer
from tests.envs import Counting
from tests.replay.model import assert_same, buffer_for, everything
from tests.replay.test_fill import native

NAMES = ("twice", "parts", "parts.step", "inputs.action_mask", "inputs.prev_action", "info.cost", "info.task.goal")
INFO_KEYS = ["cost", ("task", "goal")]


class Telling(Counting):
    def info(self):
        mask = np.arange(3) != self.t % 3
        return {"action_mask": mask, "cost": self.t / 2, "task": {"goal": np.int16([self.episode, self.t])}}

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()


def answer(obs, action_mask, prev_action):
    return {"action": action_mask.argmax(1), "twice": 2 * obs, "parts": {"step": obs[:, 2], "tag": obs[:, 0]}}


POLICY = Policy(answer).with_inputs("action_mask", "prev_action")


def check(rows):
    """`rows` may span several steps, and their extras are the first one's."""
    obs, extras = rows.obs, rows.extras
    assert tuple(extras) == NAMES
    assert_same(
        [extras[name] for name in NAMES],
        [
            2 * obs,
            {"step": obs[..., 2], "tag": obs[..., 0]},
            obs[..., 2],
            np.arange(3) != obs[..., 2:3] % 3,
            obs[..., 3].astype(np.int64) * (obs[..., 2] > 0),
            (obs[..., 2].astype(float) + 1) / 2,
            np.stack([obs[..., 1], obs[..., 2] + 1], -1).astype(np.int16),
        ],
    )


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Telling, {"n_workers": 0}),
        (Telling, {"n_runners": 3, "envs_per_runner": 2, "n_workers": 2}),
        (Telling, {"inference": "central", "cohorts": 2}),
        (Telling, {"start_method": "spawn", "n_workers": 1, "info_keys": ["action_mask"]}),
        *[(native(mode, Telling), {"native": True, "envs_per_runner": 2}) for mode in AutoresetMode],
    ],
)
def test_fill_stores_outputs_inputs_and_infos(env, options):
    with MultiEpisodeRunner(env, **options) as runner:
        buffer = buffer_for(runner, 3000, n_step=3, extras=NAMES)
        for steps in (1, 1, 1, 1, 1, 1, 1, 1, 450, 7, 450, 450, 450):
            check(buffer.gather(runner.fill(buffer, POLICY, steps).index))
    check(everything_with_extras(buffer))
    check(buffer.sample_sequences(8, 20))


def everything_with_extras(buffer):
    return buffer.gather(everything(buffer).index)


@pytest.mark.parametrize("kind", ["rollout", "tensors", "history", "episode"])
def test_add_stores_them_too_and_a_file_keeps_them(kind, tmp_path):
    with MultiEpisodeRunner(Telling, info_keys=INFO_KEYS) as runner:
        buffer = buffer_for(runner, 25, extras=NAMES)
        for _ in range(2):
            results = {
                "rollout": lambda: [runner.rollout(POLICY, 40)],
                "tensors": lambda: [runner.rollout(POLICY, 9).torch()],
                "history": lambda: runner.reset() or runner.collect(POLICY, store=True),
                "episode": lambda: runner.episodes(POLICY, 4),
            }
            for result in results[kind]():
                buffer.add(result)
            buffer.save(tmp_path / "buffer")
            buffer = ReplayBuffer.load(tmp_path / "buffer")
            check(everything_with_extras(buffer))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("logprob", r"'logprob', which is missing.*policy to return it.*\['twice', 'parts'\]"),
        ("inputs.env_id", r"with_inputs\('env_id'\)"),
        ("info.price", "'info.price', which is missing"),
        ("info.episode", "missing from the info of some steps"),
        ("info.word", "expected numbers"),
    ],
)
@pytest.mark.parametrize("way", ["fill", "add"])
def test_a_missing_one_is_an_error_and_stores_nothing(name, message, way):
    class Wordy(Telling):
        def info(self):
            return super().info() | {"word": "hello"}

    def make():
        return gym.wrappers.RecordEpisodeStatistics(Wordy())

    with MultiEpisodeRunner(make, info_keys=["episode", "word"]) as runner:
        buffer = buffer_for(runner, 100, extras=["twice", name])
        with pytest.raises(SpaceMismatch, match=message):
            runner.fill(buffer, POLICY, 20) if way == "fill" else buffer.add(runner.rollout(POLICY, 20))
        assert len(buffer) == 0


@pytest.mark.parametrize("way", ["fill", "add"])
def test_the_first_write_fixes_the_shape_and_a_dtype_widens(way):
    with MultiEpisodeRunner(Counting, n_runners=1) as runner:
        buffer = buffer_for(runner, 9, extras="value")

        def write(value):
            policy = lambda obs: {"action": [0], "value": np.array([value])}  # noqa: E731
            runner.fill(buffer, policy, 1) if way == "fill" else buffer.add(runner.rollout(policy, 1))

        write([3, 4])
        with pytest.raises(SpaceMismatch, match=r"'value': expected shape \[2\] as in its first write, found \[\]"):
            write(5)
        write([0.5, 1e-50])
        write([True, False])
    assert everything_with_extras(buffer).extras["value"].tolist() == [[3, 4], [0.5, 1e-50], [1, 0]]


@pytest.mark.parametrize(("names", "error"), [([3], TypeError), (None, TypeError), (["inputs.mask"], ValueError)])
def test_bad_names_are_refused(names, error):
    with pytest.raises(error, match="extras: expected"):
        ReplayBuffer(9, Counting().observation_space, Counting().action_space, extras=names)


@pytest.mark.parametrize("env", [Counting, native(AutoresetMode.NEXT_STEP)])
def test_fill_says_where_it_wrote_and_gather_reads_that(env):
    options = {"native": env is not Counting, "envs_per_runner": 2}
    with MultiEpisodeRunner(env, **options) as runner, MultiEpisodeRunner(env, n_workers=0, **options) as twin:
        buffer = buffer_for(runner, 50)
        for steps in (1, 9, 5, 12, 1):
            stats, batch = runner.fill(buffer, "random", steps), twin.rollout("random", steps)
            for index in (stats.index, torch.from_numpy(stats.index), pickle.loads(pickle.dumps(stats)).index.tolist()):
                rows = buffer.gather(index)
                assert_same((rows.obs, rows.next_obs), (batch.obs[batch.valid], batch.next_obs[batch.valid]))
                assert_same([rows.index], [stats.index])
    assert dataclasses.asdict(stats)["index"].tolist() == stats.index.tolist()
    assert buffer.gather(stats.index[:2].reshape(2, 1)).obs.shape == (2, 1, 4)
    assert buffer.gather([]).obs.shape == (0, 4)


def test_gather_refuses_a_place_without_a_transition():
    with MultiEpisodeRunner(native(AutoresetMode.NEXT_STEP), native=True, n_runners=1) as runner:
        buffer = buffer_for(runner, 50)
        hole = min(set(range(20)) - set(runner.fill(buffer, "random", 20).index))
    for index in (hole, 20, 50, -1):
        with pytest.raises(IndexError, match=f"no transition at {index}"):
            buffer.gather([0, index])
    with pytest.raises(TypeError, match="expected integers"):
        buffer.gather([True, False])


def test_a_sample_keeps_its_attributes_and_casts_only_floats():
    with MultiEpisodeRunner(Telling, n_workers=0) as runner:
        buffer = buffer_for(runner, 50, extras=NAMES, alpha=1)
        runner.fill(buffer, POLICY, 9)
    buffer.update_priorities(buffer.gather(np.arange(18)), np.arange(18))
    sample = buffer.sample(5)
    assert len(sample) == 7
    for same in (sample.copy(), copy.deepcopy(sample), pickle.loads(pickle.dumps(sample)), sample._replace(reward=0)):
        assert_same((same.extras, same.weight), (sample.extras, sample.weight))
        buffer.update_priorities(same, np.ones(5))
    with pytest.raises(AttributeError, match=r"no weight.*tree map"):
        print(sample._make(sample).weight)
    cast = sample.torch("cpu", torch.float16)
    kinds = [leaf.dtype for leaf in tree.leaves((cast.obs, cast.action, cast.weight, cast.extras["info.cost"]))]
    assert kinds == [torch.float16, torch.int64, torch.float16, torch.float16]
    assert cast.extras["inputs.action_mask"].dtype == torch.bool
    assert buffer.sample_sequences(2, 3).torch(dtype=torch.float64).reward.dtype == torch.float64
    with pytest.raises(TypeError, match="floating"):
        sample.torch(dtype=np.float32)
