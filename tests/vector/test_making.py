"""What programs written for Gymnasium's vector envs pass, catch and are warned of."""

import contextlib

import gymnasium as gym
import pytest

from mprunner.vector import ShmVectorEnv, make_vec
from tests.envs import Counting
from tests.vector.envs import assert_same
from tests.vector.test_like_sync import run


@pytest.mark.parametrize("mode", ["sync", gym.VectorizeMode.ASYNC, "vector_entry_point"])
def test_make_vec_takes_gymnasiums_arguments(mode):
    more = () if mode == "vector_entry_point" else ({"autoreset_mode": "SameStep"}, [gym.wrappers.TimeAwareObservation])
    theirs = gym.make_vec("CartPole-v1", 3, mode, *more, sutton_barto_reward=True)
    from_spec, expected = make_vec(theirs.spec), run(theirs, 30)
    assert_same(run(make_vec("CartPole-v1", 3, mode, *more, sutton_barto_reward=True), 30), expected)
    assert_same(run(from_spec, 30), expected)


def step_with_a_scalar():
    with ShmVectorEnv([Counting] * 2) as envs:
        envs.reset()
        envs.step(0)


@pytest.mark.parametrize(
    ("mistake", "kind", "argument"),
    [
        (step_with_a_scalar, TypeError, "action"),
        (lambda: ShmVectorEnv([Counting], max_concurrency=1.5), ValueError, "max_concurrency"),
        (lambda: make_vec("CartPol-v1"), gym.error.NameNotFound, "id"),
        (lambda: make_vec(Counting), gym.error.Error, "id"),
    ],
)
def test_a_mistake_has_gymnasiums_type_and_names_its_argument(mistake, kind, argument):
    with pytest.raises(kind, match=f"^{argument}: "):
        mistake()


def test_closing_during_a_step_warns():
    with pytest.warns(UserWarning, match="a step was pending"), contextlib.closing(ShmVectorEnv([Counting])) as envs:
        envs.reset()
        envs.step_async([0])
    assert envs.closed
