import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from mprunner import MultiEpisodeRunner
from mprunner.replay import ReplayBuffer


class Counting(gymnasium.Env):
    """Shows 100 times its number plus its steps so far, as a number and as text, and earns that number."""

    observation_space = spaces.Dict(at=spaces.Box(0, 1000, (2,)), word=spaces.Text(4, charset="0123456789"))
    action_space = spaces.Discrete(2)

    def __init__(self, number):
        self.at = 100 * number

    def shown(self):
        return {"at": np.full(2, self.at, np.float32), "word": str(self.at)}

    def reset(self, *, seed=None, options=None):
        return self.shown(), {}

    def step(self, action):
        self.at += 1
        return self.shown(), self.at - 1, self.at % 4 == 0, False, {"at": self.at - 1}


def echo(obs):
    return {"action": np.zeros(len(obs["at"]), int), "seen": obs["at"][:, 0]}


@pytest.fixture(scope="module")
def batch():
    with MultiEpisodeRunner([lambda n=n: Counting(n) for n in range(3)], info_keys=["at"], n_workers=0) as runner:
        return runner.rollout(echo, 7)


ROWS = np.arange(7)[:, None] + [0, 100, 200]
INDICES = [2, -1, np.s_[1:5:2], np.s_[:, 1], np.s_[3, 2], [4, 0], ([1, 6], [2, 0]), ROWS % 3 == 0, [], np.s_[:, [2]]]


@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize("index", INDICES, ids=str)
def test_an_index_takes_the_same_rows_of_every_field(batch, index, as_tensors):
    part, expected = (batch.torch() if as_tensors else batch)[index], ROWS[index]
    for found in (part.obs["at"][..., 1], part.next_obs["at"][..., 0] - 1, part.reward, part.extras["seen"]):
        assert found.tolist() == expected.tolist()
    assert part.info["at"].tolist() == ROWS[part.index].tolist() == expected.tolist()
    assert part.done.tolist() == (expected % 4 == 3).tolist()
    if expected.ndim == 1:
        assert list(part.obs["word"]) == list(map(str, expected))


def test_a_minibatch_converts_and_pickles(batch):
    part = pickle.loads(pickle.dumps(batch.flat()[torch.tensor([4, 2])].copy())).torch(dtype=torch.float64)
    assert torch.equal(part.reward, torch.tensor([101, 200], dtype=torch.float64))
    assert repr(part) == "Minibatch(2 steps)"


def test_tensors_of_variable_size_are_copied_too(batch):
    for result in (batch.flat(), batch.flat()[:4]):
        assert result.torch().copy().obs["word"][1] == "100"


def test_an_index_does_not_follow_later_changes_of_the_array(batch):
    order = np.array([1, 2])
    part = batch[order]
    order[:] = 0
    assert ROWS[part.index][:, 0].tolist() == [1, 2]


@pytest.mark.parametrize("flat", [False, True])
def test_minibatches_hold_each_row_once(batch, flat):
    whole, own = (batch.flat(), ROWS.ravel()) if flat else (batch, ROWS)
    parts = list(whole.minibatches(10, np.random.default_rng(0)))
    assert [len(part.reward) for part in parts] == [7, 7, 7]
    assert all((own[part.index] == part.reward).all() for part in parts)
    rows = np.concatenate([part.reward for part in parts]).tolist()
    assert sorted(rows) == sorted(ROWS.ravel())
    assert rows != ROWS.ravel().tolist()


def test_each_epoch_has_another_order_which_a_seed_repeats(batch):
    def epochs():
        np.random.seed(3)
        return [next(batch.minibatches(21)).reward.tolist() for _ in range(2)]

    first, second = epochs()
    assert first != second
    assert epochs() == [first, second]


def test_whole_envs_keep_their_steps_in_order(batch):
    parts = list(batch.minibatches(2, np.random.default_rng(0), whole_envs=True))
    assert [part.reward.shape for part in parts] == [(7, 2), (7, 1)]
    assert sorted(env for part in parts for env in part.index[1]) == [0, 1, 2]
    assert all((part.reward == ROWS[:, part.index[1]]).all() for part in parts)


def test_rows_that_are_no_transitions_are_left_out():
    with MultiEpisodeRunner("CartPole-v1", n_envs=4, native=True, n_workers=0) as runner:
        batch = runner.rollout("random", 64, next_obs=False)
    parts = list(batch.minibatches(50))
    assert sum(len(part.reward) for part in parts) == batch.valid.sum() < 256
    assert all((part.reward == 1).all() for part in parts)
    with pytest.raises(AttributeError, match=r"batch\.next_obs\[part\.index\]"):
        parts[0].next_obs  # noqa: B018


@pytest.mark.parametrize(
    ("use", "kind", "text"),
    [
        (lambda batch: batch["obs"], TypeError, "batch.obs"),
        (lambda batch: batch[..., 0], TypeError, "index"),
        (lambda batch: batch[0.5], TypeError, "index"),
        (lambda batch: batch[0, 0, 0], IndexError, "too many"),
        (lambda batch: batch[7], IndexError, "7"),
        (lambda batch: list(batch), TypeError, "not iterable"),
        (lambda batch: batch.minibatches(0), ValueError, "size"),
        (lambda batch: batch.minibatches(4, 0), TypeError, "rng"),
        (lambda batch: batch.flat().minibatches(2, whole_envs=True), ValueError, "flat"),
        (
            lambda batch: ReplayBuffer(9, Counting.observation_space, spaces.Discrete(2)).add(batch[:2]),
            TypeError,
            "data",
        ),
    ],
)
def test_a_mistake_is_named(batch, use, kind, text):
    with pytest.raises(kind, match=text):
        use(batch)


def test_a_rollout_with_an_attribute_of_the_user_still_copies_and_converts():
    with MultiEpisodeRunner("CartPole-v1", n_runners=1, n_workers=0) as runner:
        batch = runner.rollout("random", 4)
    for result in (batch, batch[:2]):
        result.advantages = np.zeros(4)
        np.testing.assert_array_equal(result.copy().obs, result.obs)
        np.testing.assert_array_equal(result.torch().reward, result.reward)
