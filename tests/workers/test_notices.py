"""mprunner's own warnings, which come once for each runner and topic from wherever they arise."""

import itertools
import os
import warnings

import pytest

from mprunner import EpisodeRunner, MultiEpisodeRunner, accelerate, notices
from tests.envs import Counting, check_rollout, cycle

LAYOUTS = [{}, {"start_method": "spawn"}, {"n_workers": 0}, {"inference": "central"}]


def complaining(obs):
    notices.warn_once(f"slow in process {os.getpid()}", "speed")
    notices.warn_once("wasteful")
    return cycle(obs)


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_each_runner_warns_once_on_each_topic_and_points_at_the_callers_line(options):
    with (
        MultiEpisodeRunner(Counting, n_runners=2, **options) as first,
        MultiEpisodeRunner(Counting, n_runners=2, **options) as second,
    ):
        for runner, expected in ((first, 2), (second, 2), (first, 0), (second, 0)):
            with warnings.catch_warnings(record=True, action="always") as caught:
                for _ in range(6):
                    runner.rollout(complaining, 2)
            assert [str(one.message)[:4] for one in caught] == ["slow", "wast"][:expected]
            assert all((one.category, one.filename) == (RuntimeWarning, __file__) for one in caught)


def test_each_episode_runner_warns_once_and_leaves_the_topics_of_its_caller():
    outer = notices.current()
    with EpisodeRunner(Counting()) as first, EpisodeRunner(Counting()) as second:
        for runner, expected in ((first, 2), (second, 2), (first, 0), (second, 0)):
            with warnings.catch_warnings(record=True, action="always") as caught:
                runner.act(complaining)
                runner.act(complaining)
            assert len(caught) == expected
    assert notices.current() is outer


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_the_call_raises_a_notice_that_the_filters_make_an_error(options):
    with MultiEpisodeRunner(Counting, **options) as runner, warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "wasteful")
        with pytest.raises(RuntimeWarning, match="slow"):
            runner.rollout(complaining, 2)
        check_rollout(runner.rollout(complaining, 2))


def test_a_notice_from_the_start_is_given_once_for_each_runner():
    def make():
        notices.warn_once("odd env")
        return Counting()

    for n_workers in (0, 0, 2, 2):
        with pytest.warns(RuntimeWarning, match="odd env") as caught:
            MultiEpisodeRunner(make, n_runners=2, n_workers=n_workers).stop()
        assert len(caught) == 1


@pytest.mark.parametrize("action", ["always", "error"])
def test_the_process_that_acts_for_a_stream_counts_for_its_runner(action):
    parent = os.getpid()

    def policy(obs):
        notices.warn_once("everywhere")
        if os.getpid() != parent:
            notices.warn_once("elsewhere")
        return cycle(obs)

    with (
        MultiEpisodeRunner(Counting, inference="central") as runner,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        warnings.filterwarnings(action, "elsewhere")
        batches = itertools.islice(runner.stream(policy, 3), 8)
        if action == "error":
            with pytest.raises(RuntimeWarning, match="elsewhere"):
                list(batches)
        else:
            list(batches)
    assert [str(one.message) for one in caught] == ["everywhere", "elsewhere"][: 1 if action == "error" else 2]


@pytest.mark.needs_extras
def test_an_accelerated_policy_in_the_users_own_loop_warns_once_for_itself():
    import torch

    class Agent(torch.nn.Linear):
        def forward(self, obs):
            notices.warn_once("odd network")
            return super().forward(obs).argmax(-1)

    outer = notices.current()
    for policy in (accelerate(Agent(4, 2)), accelerate(Agent(4, 2))):
        with pytest.warns(RuntimeWarning, match="odd network") as caught:
            policy(torch.zeros(1, 4))
            policy(torch.zeros(2, 4))
        assert len(caught) == 1
    assert notices.current() is outer
