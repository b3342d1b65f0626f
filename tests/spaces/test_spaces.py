import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from mprunner import EpisodeRunner, MultiEpisodeRunner, Ragged, SpaceMismatch
from tests.envs import Counting
from tests.reference import assert_matches, assert_same, pick, plain_loop, stack


class Sampled(gym.Env):
    """Observes samples of its space, and keeps a log of what it gave and got."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.actions.append(action)
        return self.observation_space.sample(), 1.0, self.np_random.random() < 0.3, False, {}


DTYPES = [np.float16, np.float32, np.float64, np.uint8, np.int16, np.int64, np.bool_]
fixed = st.one_of(
    st.builds(
        lambda shape, dtype: spaces.Box(0, 1, shape, dtype),
        st.sampled_from([(), (1,), (2, 3)]),
        st.sampled_from(DTYPES),
    ),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.sampled_from([spaces.MultiDiscrete([[2, 3], [4, 5]]), spaces.MultiBinary(3)]),
)


def containers(inner):
    parts = st.lists(inner, min_size=1, max_size=3).map(lambda some: [copy.deepcopy(part) for part in some])
    return st.one_of(
        parts.map(spaces.Tuple),
        parts.map(lambda some: spaces.Dict(dict(zip(["z", "action", "#"], some, strict=False)))),
        parts.map(spaces.OneOf),
        st.builds(spaces.Sequence, inner, stack=st.booleans()),
    )


graphs = st.builds(spaces.Graph, fixed, st.none() | fixed)
any_space = st.recursive(
    fixed | graphs | st.just(spaces.Text(5, min_length=0, charset="aß語🙂\0")), containers, max_leaves=4
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(any_space, st.sampled_from(["local", "central"]))
def test_what_comes_out_equals_what_the_env_gave(space, inference):
    def make():
        return Sampled(space, space)

    def echo(obs):
        return obs

    expected = [plain_loop(make, echo, seeds, 5) for seeds in ([1, 2], [3, 4])]
    with MultiEpisodeRunner(
        make, envs_per_runner=2, inference=inference, n_workers=2 * (inference == "local")
    ) as runner:
        batch = runner.rollout(echo, 5)
        assert_same(runner.get_attr("actions", 0)[0], [row[0] for row in expected[0]["obs"]])
        runner.reset(seed=0)
        histories = runner.collect(echo, 5, store=True)
        (episode,) = runner.episodes(echo, 1, seed=[1])
    assert_matches(batch, expected[0], slice(0, 2))
    assert_matches(pickle.loads(pickle.dumps(batch)).copy(), expected[1], slice(2, 4))
    merged = EpisodeRunner.merge_histories(space, space, *reversed(histories))
    rows = [(step, env) for env in reversed(range(4)) for step in range(len(histories[env].reward))]
    for at, row in enumerate(rows):
        assert_same(pick(merged.next_obs, at), pick(batch.next_obs, row))
    for step in range(min(5, len(episode))):
        assert_same(pick(episode.obs, step + 1), pick(batch.next_obs, (step, 0)))
        assert_same(pick(episode.action, step), pick(batch.obs, (step, 0)))


class Scripted(Counting):
    def __init__(self, space, *observations):
        super().__init__(10**6)
        self.observation_space, self.observations = space, observations

    def observe(self, action):
        return self.observations[self.t % len(self.observations)]


def observed(space, *observations, policy="random"):
    with MultiEpisodeRunner(lambda: Scripted(space, *observations)) as runner:
        return runner.rollout(policy, len(observations))


def test_ragged_values_offsets_and_padding():
    batch = observed(spaces.Sequence(spaces.Discrete(9), stack=True), np.array([1, 2]), [], np.array([3]))
    ragged = batch.obs
    assert isinstance(ragged, Ragged) and ragged.shape == (3, 2)
    assert (ragged.values.tolist(), ragged.offsets.tolist()) == ([1, 2, 1, 2, 3, 3], [0, 2, 4, 4, 4, 5, 6])
    assert ragged.values.base is ragged.offsets.base is not None
    assert (ragged[::-1, 1].values.tolist(), ragged[::-1, 1].offsets.tolist()) == ([3, 1, 2], [0, 1, 1, 3])
    values, mask = ragged[:, 0].padded(-1)
    assert (values.tolist(), mask.tolist()) == (
        [[1, 2], [-1, -1], [3, -1]],
        [[True, True], [False, False], [True, False]],
    )
    assert batch.flat().obs[4].tolist() == [3]
    assert torch.equal(batch.torch().obs.padded()[0][:, 0], torch.tensor([[1, 2], [0, 0], [3, 0]]))


def test_a_graph_without_edges_differs_from_one_with_none():
    space = spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))
    nodes = np.ones((2, 2), np.float32)
    graphs = [
        spaces.GraphInstance(nodes, None, None),
        spaces.GraphInstance(nodes, np.zeros(0, int), np.zeros((0, 2), np.int32)),
    ]
    obs = observed(space, *graphs).obs
    assert_same(list(obs[:, 1]), graphs)
    assert obs.offsets["nodes"].tolist() == [0, 2, 4, 6, 8]
    assert obs.padded()[0]["nodes"].shape == (2, 2, 2, 2)


def test_text_is_any_unicode():
    texts = ["", "far longer than declared", "\ud800 e\u0301\0", "007"]
    assert list(observed(spaces.Text(2), *texts).obs[:, 0]) == texts


def test_a_custom_space_holds_pickled_objects():
    assert list(observed(gym.Space(), {1, 2}, None).obs[:, 0]) == [{1, 2}, None]


def test_minigrid_runs_unwrapped():
    def policy(obs):
        return (
            np.array([len(mission) + turn for mission, turn in zip(obs["mission"], obs["direction"], strict=True)]) % 3
        )

    env_id = "minigrid:MiniGrid-Fetch-5x5-N2-v0"
    with MultiEpisodeRunner(env_id, 5, n_runners=1, envs_per_runner=2) as runner:
        batch = runner.rollout(policy, 12)
    assert_matches(batch, plain_loop(lambda: gym.make(env_id), policy, [1, 2], 12, 5))
    assert bytes(batch.obs["mission"][:1, 0].values).decode() == batch.obs["mission"][0, 0]


def test_policies_get_batches_as_gymnasium_defines_them():
    space = spaces.Dict(text=spaces.Text(3), pair=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))]))
    value = {"text": "abc", "pair": (1, np.ones(2, np.float32))}

    def policy(obs):
        assert_same(obs, stack(space, [value]))
        return [1]

    assert observed(space, value, policy=policy).action.tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("space", "value", "words"),
    [
        (spaces.Box(0, 1, (2,)), np.zeros(1, np.float32), r"obs: expected shape \(2,\), found shape \(1,\)"),
        (spaces.Box(0, 1, (2,)), 0.0, r"found shape \(\)"),
        (spaces.Box(0, 1, (1,)), [1e60], "float32 can hold, found 1e"),
        (spaces.Box(0, 255, (1,), np.uint8), [256], "uint8 can hold, found 256"),
        (spaces.Box(0, 255, (1,), np.uint8), [np.nan], "found nan"),
        (spaces.Box(0, 1, (1,)), ["1"], "expected float32"),
        (spaces.Discrete(2), None, "found None"),
        (spaces.Dict(a=spaces.Discrete(2)), {"a": 0, "b": 1}, r"keys \['a'\], found a dict with keys \['a', 'b'\]"),
        (spaces.Dict(a=spaces.Tuple([spaces.Discrete(2)])), {"a": (0.5,)}, r"obs\['a'\]\[0\]: "),
        (spaces.Text(3), b"abc", "expected a string"),
        (spaces.Sequence(spaces.Discrete(2)), (0, [1]), r"obs\[\.\.\.\]: expected shape"),
        (spaces.OneOf([spaces.Discrete(2)]), (1, 0), "an index below 1"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(space, value, words):
    with pytest.raises(SpaceMismatch, match=f"^env 0: .*{words}"):
        MultiEpisodeRunner(lambda: Scripted(space, value), n_workers=0)


def test_nesting_has_a_limit():
    space = spaces.Discrete(2)
    for _ in range(33):
        space = spaces.Tuple([space])
    with pytest.raises(ValueError, match="at most 32 deep"):
        EpisodeRunner.init_run_history(space, space)


@pytest.mark.parametrize("reward", [np.array([1.5]), torch.tensor([1.5], requires_grad=True), np.float32(1.5), [1.5]])
def test_envs_as_people_write_them(reward):
    class Sloppy(Scripted):
        def step(self, action):
            return super().step(action)[0], reward, np.bool_(False), int(self.t == 2), {}

    space = spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Box(0, 1, (1,)))
    history = EpisodeRunner(Sloppy(space, {"b": np.array([0.1]), "a": [1, 0]})).collect("random", store=True)
    assert_same(history.obs, {"a": np.float32([[1, 0]] * 2), "b": np.float32([[0.1]] * 2)})
    assert (history.reward.tolist(), history.truncated.tolist()) == ([[1.5]] * 2, [[False], [True]])
