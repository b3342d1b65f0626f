"""`ShmVectorEnv` beside `SyncVectorEnv`, bit for bit."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

from mprunner import Ragged
from mprunner.vector import ShmVectorEnv, make_vec
from tests.vector.envs import INFOS, Noisy, assert_same, box

GRAPH = spaces.Graph(box(3), spaces.Discrete(4))
SPACES = {
    "arrays": (box(2, 3), box(2)),
    "scalars": (spaces.Discrete(7, start=-2), spaces.Discrete(3)),
    "nested": (
        spaces.Dict(a=box(2, dtype=np.uint8), b=spaces.Tuple([spaces.MultiBinary(3), box(dtype=np.float64)])),
        spaces.Tuple([spaces.MultiDiscrete([2, 5]), spaces.Dict(x=box(1), y=spaces.Discrete(2))]),
    ),
    "text": (spaces.Text(6, min_length=0, charset="aé漢🙂"), spaces.Text(4)),
    "graph": (GRAPH, spaces.OneOf([spaces.Discrete(2), box(2)])),
    "mixed": (
        spaces.Dict(image=box(2), runs=spaces.Sequence(spaces.Text(3)), rows=spaces.Sequence(box(2), stack=True)),
        spaces.Dict(key=spaces.Discrete(2), path=spaces.Sequence(box(1), stack=True)),
    ),
}


def random_calls(ours, theirs, rng, count):
    """Make the same random calls on both, and compare all results at the end, when they must still be intact."""
    n, results = theirs.num_envs, []
    ended, disabled = np.zeros(n, bool), theirs.metadata["autoreset_mode"] is AutoresetMode.DISABLED
    theirs.action_space.seed(1)

    def both(name, *args, **kwargs):
        if name in ("step", "reset", "call") and hasattr(ours, "step_async") and rng.random() < 0.3:
            getattr(ours, f"{name}_async")(*args, **kwargs)
            found = getattr(ours, f"{name}_wait")(*[30][: rng.integers(2)])
        else:
            found = getattr(ours, name)(*args, **kwargs)
        results.append((found, copy.deepcopy(getattr(theirs, name)(*copy.deepcopy(args), **copy.deepcopy(kwargs)))))
        return found

    both("reset", seed=5)
    for _ in range(count):
        choice = rng.random()
        seed = [None, int(rng.integers(99)), [None if at % 2 else at for at in range(n)]][rng.integers(3)]
        if (disabled and ended.any()) or choice < 0.08:
            mask = ended | (np.arange(n) == rng.integers(n))
            both("reset", seed=seed, options={"reset_mask": mask, "level": 2})
            ended = ended & ~mask
        elif choice < 0.12:
            both("reset", seed=seed, options=[None, {"level": 1}][rng.integers(2)])
            ended = np.zeros(n, bool)
        elif choice < 0.16:
            both("set_attr", "scale", [2.0, rng.random(n).tolist()][rng.integers(2)])
            both("render")
        elif choice < 0.2:
            both("call", "draw", 2, offset=1)
        else:
            ended = np.logical_or(*both("step", theirs.action_space.sample())[2:4])
            if rng.random() < 0.3:
                both("get_attr", "seen")
    for at, pair in enumerate(results):
        assert_same(*pair, f"call {at}")


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", SPACES)
def test_random_call_sequences(kind, mode):
    for at, infos in enumerate(INFOS):
        env_fns = [lambda infos=infos: Noisy(*copy.deepcopy(SPACES[kind]), infos)] * 5
        theirs = SyncVectorEnv(env_fns, autoreset_mode=mode)
        with ShmVectorEnv(env_fns, autoreset_mode=mode, n_workers=[1, 2, 3, 0][at]) as ours:
            for name in ("observation_space", "action_space", "single_observation_space", "metadata", "render_mode"):
                assert getattr(ours, name) == getattr(theirs, name)
            random_calls(ours, theirs, np.random.default_rng([at, len(kind)]), 30)
            assert ours.np_random_seed == theirs.np_random_seed


def run(envs, steps, action=lambda sample: sample):
    envs.action_space.seed(0)
    results = [envs.reset(seed=1), *(envs.step(action(envs.action_space.sample())) for _ in range(steps))]
    envs.close()
    return results


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_start_methods_know_ids_that_the_parent_registered(method, monkeypatch):
    spec = gym.envs.registration.EnvSpec("OnlyHere-v0", lambda: Noisy(box(2), box(1), "numbers"))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    env_fns = [lambda: gym.make("OnlyHere-v0", disable_env_checker=True)] * 3
    assert_same(run(ShmVectorEnv(env_fns, context=method, n_workers=2), 20), run(SyncVectorEnv(env_fns), 20))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "Taxi-v4", "HalfCheetah-v5"])
def test_real_envs(env_id):
    kwargs = {"max_episode_steps": 15, "wrappers": [gym.wrappers.TimeAwareObservation] * (env_id == "CartPole-v1")}
    assert_same(run(make_vec(env_id, 3, **kwargs), 40), run(gym.make_vec(env_id, 3, "sync", **kwargs), 40))


def test_float64_actions_are_not_rounded_to_the_spaces_float32():
    def finer(sample):
        return sample.astype(np.float64) / 3

    assert_same(run(make_vec("Pendulum-v1", 3), 20, finer), run(gym.make_vec("Pendulum-v1", 3, "sync"), 20, finer))


def test_gymnasiums_vector_wrappers():
    def wrapped(envs):
        envs = wrappers.RecordEpisodeStatistics(wrappers.ClipAction(wrappers.FlattenObservation(envs)))
        return wrappers.DictInfoToList(wrappers.NormalizeReward(wrappers.NormalizeObservation(envs)))

    kwargs = {"id": "Pendulum-v1", "num_envs": 3, "max_episode_steps": 8}
    both = run(wrapped(make_vec(**kwargs)), 30), run(wrapped(gym.make_vec(vectorization_mode="sync", **kwargs)), 30)
    times = [info["episode"].pop("t") for results in both for step in results for info in step[-1] if info]
    assert len(times) == 2 * 3 * 3
    assert_same(*both)


def test_different_bounds_need_the_observation_mode():
    env_fns = [lambda high=high: Noisy(spaces.Box(0, high, (2,)), box(1)) for high in (1, 2)]
    with pytest.raises(RuntimeError, match=r"env 1: .*observation_mode='different'"):
        ShmVectorEnv(env_fns)
    for mode in ("different", (box(2, 2), box(2))):
        ours, theirs = (kind(env_fns, observation_mode=mode) for kind in (ShmVectorEnv, SyncVectorEnv))
        assert ours.observation_space == theirs.observation_space
        assert_same(run(ours, 5), run(theirs, 5))
    with pytest.raises(RuntimeError, match="env 0: expected an observation space with the shapes"):
        ShmVectorEnv(env_fns, observation_mode=(box(2, 3), box(3)))
    with pytest.raises(RuntimeError, match="env 1: expected env 0's action space"):
        ShmVectorEnv([lambda n=n: Noisy(box(1), spaces.Discrete(n)) for n in (2, 3)])


def test_variable_size_observations_are_ragged_and_in_the_batched_space():
    with ShmVectorEnv([lambda: Noisy(spaces.Sequence(box(2), stack=True), box(1))] * 4) as envs:
        obs, _ = envs.reset(seed=0)
        assert isinstance(obs, Ragged)
        assert obs in envs.observation_space
    lengths = [len(item) for item in obs]
    assert np.diff(obs.offsets).tolist() == obs.padded()[1].sum(1).tolist() == lengths
    assert_same(obs.values, np.concatenate(obs))
    assert_same(obs[[3, 1]][0], obs[3])
    assert_same(pickle.loads(pickle.dumps(obs)), obs)


def test_large_variable_size_observations():
    env_fns = [lambda: Noisy(spaces.Dict(n=box(), runs=spaces.Sequence(box(5000), stack=True)), box(1))] * 4
    assert_same(run(ShmVectorEnv(env_fns, n_workers=2), 10), run(SyncVectorEnv(env_fns), 10))


def test_a_custom_space_without_equality():
    class Sets(spaces.Space):
        def sample(self):
            return set(self.np_random.integers(9, size=3).tolist())

    env_fns = [lambda: Noisy(Sets(), box(1))] * 3
    theirs = SyncVectorEnv([lambda space=Sets(): Noisy(space, box(1))] * 3)  # noqa: B008
    assert_same(run(ShmVectorEnv(env_fns), 10), run(theirs, 10))


def test_minigrid_runs_unwrapped():
    env_id = "minigrid:MiniGrid-Fetch-5x5-N2-v0"
    ours, theirs = run(make_vec(env_id, 3), 5)[-1][0], run(gym.make_vec(env_id, 3, "sync"), 5)[-1][0]
    assert ours["mission"] == theirs["mission"]
    assert_same(ours["image"], theirs["image"])
