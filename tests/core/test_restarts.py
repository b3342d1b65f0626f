"""`max_restarts`: carrying on after a death or a timeout."""

import os
import warnings

import numpy as np
import psutil
import pytest

from mprunner import MultiEpisodeRunner, MultiProcWrapper, WorkerDied
from mprunner.core import outbox
from mprunner.core.delivery import Deliver
from mprunner.workers.objects import method_calls
from mprunner.workers.process import ProcessHost
from mprunner.workers.transport import Transport
from tests.envs import Counting, check_rollout, cycle
from tests.workers.sabotage import Plot, Thing, throw
from tests.workers.watching import kill, wait_until

FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def runner_for(plot, **options):
    return MultiEpisodeRunner([Counting, plot.make], **{"max_restarts": 1} | options)


def restart_warning(cause="SIGKILL"):
    return pytest.warns(RuntimeWarning, match=rf"restart \d of \d: worker 1 \(envs? .*{cause}")


def assert_same(one, other, index=...):
    for name in FIELDS:
        np.testing.assert_array_equal(getattr(one, name)[index], getattr(other, name)[index], err_msg=name)


def check_replaced(batch, undisturbed):
    """Env 1 has started over with a new seed, and env 0 has noticed nothing."""
    check_rollout(batch)
    assert_same(batch, undisturbed, np.s_[:, 0])
    assert batch.obs[0, 1, 1:].tolist() == [0, 0, 0]
    assert batch.first[0, 1]
    assert len(set(batch.obs[:, 1, 0])) == 1
    assert batch.obs[0, 1, 0] != 2


@pytest.fixture(scope="module")
def undisturbed():
    with MultiEpisodeRunner(Counting, n_workers=0) as runner:
        return [runner.rollout(cycle, 11) for _ in range(5)]


@pytest.fixture(scope="module")
def replaced():
    """The second batch of a runner whose worker 1 was killed while idle."""
    with MultiEpisodeRunner(Counting, max_restarts=1) as runner:
        runner.rollout(cycle, 11)
        kill(runner.pids[1])
        with restart_warning():
            return runner.rollout(cycle, 11)


@pytest.mark.parametrize(
    ("method", "fault", "moment", "cause"),
    [
        ("fork", "sigkill", "step", "SIGKILL"),
        ("fork", "sys_exit", "reset", "code 3"),
        ("fork", "os_exit", "policy", "code 4"),
        ("fork", "segfault", "write", "SIGSEGV"),
        ("fork", "sigstop", "write", "no progress"),
        ("fork", "endless_loop", "policy", "no progress"),
        ("spawn", "segfault", "step", "SIGSEGV"),
        ("forkserver", "sigkill", "write", "SIGKILL"),
    ],
)
def test_batch_is_whole_and_the_same_however_the_worker_failed(
    method, fault, moment, cause, tmp_path, undisturbed, replaced
):
    plot = Plot(tmp_path, fault, moment)
    with runner_for(plot, start_method=method, timeout=0.5 if cause == "no progress" else None) as runner:
        first, pids = runner.rollout(plot.policy, 11), runner.pids
        plot.arm()
        with restart_warning(cause):
            batch = runner.rollout(plot.policy, 11)
        assert runner.restarts == 1
        assert runner.pids[0] == pids[0]
        assert runner.pids[1] != pids[1]
        assert_same(runner.rollout(plot.policy, 11), undisturbed[2], np.s_[:, 0])
    check_replaced(batch, undisturbed[1])
    assert_same(batch, replaced)
    assert_same(first, undisturbed[0])
    np.testing.assert_array_equal(batch.episode_lengths, replaced.episode_lengths)


def test_restarts_are_counted_over_all_workers_and_never_repeat_a_seed():
    with MultiEpisodeRunner(Counting, max_restarts=3) as runner:
        tags = []
        for worker in (0, 1, 1):
            kill(runner.pids[worker])
            with pytest.warns(RuntimeWarning, match=f"restart {len(tags) + 1} of 3"):
                tags.append(runner.rollout(cycle, 2).obs[0, worker, 0])
        assert len({1, 2, *tags}) == 5
        kill(runner.pids[0])
        with pytest.raises(WorkerDied, match="worker 0"):
            runner.rollout(cycle, 2)
        assert runner.restarts == 3


def test_workers_that_die_together_are_all_replaced():
    with MultiEpisodeRunner(Counting, n_runners=6, n_workers=3, envs_per_runner=2, max_restarts=3) as runner:
        runner.rollout(cycle, 2)
        for pid in runner.pids:
            kill(pid)
        with pytest.warns(RuntimeWarning, match="restart") as caught:
            batch = runner.rollout(cycle, 9)
    check_rollout(batch)
    assert batch.first[0].all()
    assert len(caught) == 3


def test_death_during_the_start_is_retried(tmp_path):
    plot = Plot(tmp_path, "sigkill", "construction")
    plot.arm()
    with restart_warning():
        runner = runner_for(plot)
    with runner:
        check_rollout(runner.rollout(cycle, 8))


def test_worker_that_always_dies_uses_up_the_restarts():
    with restart_warning("code 4") as caught, pytest.raises(WorkerDied, match="code 4"):
        MultiEpisodeRunner([Counting, lambda: os._exit(4)], max_restarts=3)
    assert len(caught) == 3


def test_exception_is_raised_and_restarts_nothing(tmp_path):
    plot = Plot(tmp_path, "exception", "step")
    with runner_for(plot) as runner:
        plot.arm()
        with pytest.raises(KeyError, match="no such joint"):
            runner.rollout(cycle, 11)
        assert runner.restarts == 0


def test_exception_while_the_replacement_is_built_is_raised(tmp_path):
    plot = Plot(tmp_path, "exception", "construction")
    with runner_for(plot) as runner:
        plot.arm()
        kill(runner.pids[1])
        with restart_warning(), pytest.raises(KeyError, match="no such joint"):
            runner.rollout(cycle, 11)


def test_exception_just_before_a_death_is_not_lost():
    with MultiProcWrapper([Thing]) as wrapper, wrapper._session as pool:
        requests = [(throw, KeyError("first")), (lambda: wait_until(lambda: False),), (int,)]
        calls = [pool.submit(0, *method_calls("run", request, None, 0, 1)) for request in requests]
        wait_until(lambda: pool._workers[0].link.answered() == calls[0].id)
        kill(wrapper.pids[0])  # with a request unread, which resets the connection
        with pytest.raises(KeyError, match="first"):
            pool.results(calls)


def test_worker_that_cannot_be_replaced_gives_both_causes(monkeypatch):
    with MultiEpisodeRunner(Counting, max_restarts=1) as runner:
        monkeypatch.setattr(ProcessHost, "launch", lambda *_: throw(OSError("no more processes")))
        kill(runner.pids[1])
        with pytest.raises(WorkerDied, match=r"(?s)SIGKILL.*could not be replaced.*no more processes"):
            runner.rollout(cycle, 3)
        assert runner.restarts == 0


def test_warning_as_an_error_leaves_the_runner_usable():
    with MultiEpisodeRunner(Counting, max_restarts=1) as runner, warnings.catch_warnings(action="error"):
        kill(runner.pids[1])
        with pytest.raises(RuntimeWarning, match="restart 1 of 1"):
            runner.rollout(cycle, 3)
        check_rollout(runner.rollout(cycle, 8))


def test_dead_fork_server_is_replaced_too():
    with MultiEpisodeRunner(Counting, max_restarts=1, start_method="forkserver") as runner:
        kill(psutil.Process(runner.pids[1]).ppid())
        check_rollout(runner.rollout(cycle, 8))
        kill(runner.pids[1])
        with restart_warning("ended"):
            check_rollout(runner.rollout(cycle, 8))


def test_replacement_gets_the_attributes_that_were_set():
    with MultiEpisodeRunner(Counting, max_restarts=1) as runner:
        runner.set_attr("length", [20, 30])
        kill(runner.pids[1])
        with restart_warning():
            assert runner.get_attr("length") == [20, 30]


@pytest.fixture
def second_exchange(monkeypatch):
    """Even small columns wait in their worker until they are asked for."""
    monkeypatch.setattr(outbox, "SMALL_BYTES", 0)


def kill_before_delivery(monkeypatch, runner):
    """Have worker 1 die once, when it has reported a job and not yet been told where to put it."""
    real, victims = Transport.send, [runner.pids[1]]

    def send(transport, jobs, keep, pace):
        if victims and isinstance(jobs, dict) and isinstance(jobs.get(1), Deliver):
            kill(victims.pop())
        return real(transport, jobs, keep, pace)

    monkeypatch.setattr(Transport, "send", send)


def with_extras(obs):
    return {"action": cycle(obs), "echo": obs * 2}


@pytest.mark.parametrize("next_obs", [True, False])
@pytest.mark.usefixtures("second_exchange")
def test_death_between_the_two_exchanges_of_a_rollout(next_obs, monkeypatch, undisturbed):
    with MultiEpisodeRunner(Counting, max_restarts=1) as runner:
        kill_before_delivery(monkeypatch, runner)
        with restart_warning():
            batch = runner.rollout(with_extras, 11, next_obs=next_obs)
    check_replaced(batch, undisturbed[0])
    np.testing.assert_array_equal(batch.extras["echo"], batch.obs * 2)


def check_histories(runner, histories, steps):
    for history, done in zip(histories, runner.is_done(), strict=True):
        length = len(history.obs)
        assert history.obs[:, 2].tolist() == list(range(length))
        assert history.next_obs[:, 2].tolist() == list(range(1, length + 1))
        assert len(set(history.obs[:, 0])) == 1
        np.testing.assert_array_equal(history.action[:, 0], cycle(history.obs))
        assert history.done[:, 0].tolist() == [0] * (length - 1) + [done]
        assert done or length == steps


@pytest.mark.parametrize("steps", [None, 5, 20])
@pytest.mark.parametrize("when", ["step", "delivery"])
@pytest.mark.usefixtures("second_exchange")
def test_death_during_collect(when, steps, tmp_path, monkeypatch):
    plot = Plot(tmp_path, "sigkill", "step")
    envs = [Counting, plot.make, Counting]
    with MultiEpisodeRunner(envs, n_runners=3, n_workers=0) as runner:
        expected = runner.collect(with_extras, steps, store=True)
    with MultiEpisodeRunner(envs, n_runners=3, max_restarts=1) as runner:
        plot.arm() if when == "step" else kill_before_delivery(monkeypatch, runner)
        with restart_warning():
            histories = runner.collect(with_extras, steps, store=True)
        check_histories(runner, histories, steps)
    assert histories[1].obs[0, 0] != 2
    assert_same(histories[0], expected[0])
    assert_same(histories[2], expected[2])


@pytest.mark.parametrize("lag", [0, 1, 2])
def test_death_during_a_stream(lag, tmp_path, undisturbed):
    plot = Plot(tmp_path, "sigkill", "step")
    with runner_for(plot) as runner:
        stream = runner.stream(cycle, 11, lag)
        batches = [next(stream)]
        plot.arm()
        with restart_warning():
            batches += [next(stream) for _ in range(4)]
    at = next(at for at, batch in enumerate(batches) if batch.obs[0, 1, 0] != 2)
    check_replaced(batches[at], undisturbed[at])
    for index, (batch, other) in enumerate(zip(batches, undisturbed, strict=True)):
        check_rollout(batch)
        assert_same(batch, other, ... if index < at else np.s_[:, 0])


@pytest.mark.parametrize("inference", ["local", "central"])
@pytest.mark.parametrize("when", ["step", "delivery"])
@pytest.mark.usefixtures("second_exchange")
def test_episodes_are_identical_after_a_restart(when, inference, tmp_path, monkeypatch):
    plot = Plot(tmp_path, "sigkill", "step")

    def noisy(obs):
        return np.random.randint(3, size=len(obs))

    options = {"envs_per_runner": 2, "inference": inference}
    with MultiEpisodeRunner(plot.make, **options) as runner:
        expected = list(runner.episodes(noisy, 30, seed=5))
    with MultiEpisodeRunner(plot.make, max_restarts=1, **options) as runner:
        iterator = runner.episodes(noisy, 30, seed=5)
        plot.arm() if when == "step" else kill_before_delivery(monkeypatch, runner)
        with pytest.warns(RuntimeWarning, match="restart 1 of 1"):
            found = list(iterator)
    for episode, other in zip(found, expected, strict=True):
        assert episode.seed == other.seed
        for name in ("obs", "action", "reward", "terminated", "truncated"):
            np.testing.assert_array_equal(getattr(episode, name), getattr(other, name), err_msg=name)


@pytest.mark.parametrize("batch", [True, False])
@pytest.mark.parametrize("when", ["step", "thinking"])
def test_death_during_central_inference(when, batch, tmp_path, undisturbed):
    plot, victims = Plot(tmp_path, "sigkill", "step"), []

    def policy(obs):
        if victims and ((obs[:, 0] == 2) & (obs[:, 2] == 3)).any():
            kill(victims.pop())
        return with_extras(obs)

    with runner_for(plot, inference="central", batch=batch) as runner:
        runner.rollout(policy, 11)
        plot.arm() if when == "step" else victims.append(runner.pids[1])
        with restart_warning():
            found = runner.rollout(policy, 11)
    check_replaced(found, undisturbed[1])
    np.testing.assert_array_equal(found.action[:, 1], cycle(found.obs[:, 1]))
    np.testing.assert_array_equal(found.extras["echo"], found.obs * 2)


def test_other_workers_keep_their_random_streams(tmp_path):
    plot, actions = Plot(tmp_path, "sigkill", "step"), []
    rng = np.random.default_rng(0)

    def policy(obs):
        return (rng.integers(3) + np.random.randint(3, size=1)) % 3

    for armed in (False, True):
        with runner_for(plot) as runner, warnings.catch_warnings(action="ignore"):
            if armed:
                plot.arm()
            actions.append([runner.rollout(policy, 30).action[:, 0].tolist() for _ in range(2)])
            assert runner.restarts == armed
    assert actions[0] == actions[1]
