"""Steps that follow one another, which reach the workers through shared memory."""

import contextlib
import os
import signal
import threading

import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.vector import SyncVectorEnv

from mprunner import ClosedError, MultiEpisodeRunner, WorkerDied
from mprunner.vector import ShmVectorEnv
from mprunner.workers import mailbox, system
from tests.core.test_interrupts import interrupts
from tests.envs import Counting
from tests.vector.envs import Noisy, Troubled, assert_same, box
from tests.vector.test_like_sync import random_calls, run

ZEROS = np.zeros(4, np.int64)


@pytest.mark.parametrize("patience", [0, 1e-4])
def test_waits_may_time_out_at_any_moment(patience, monkeypatch):
    monkeypatch.setattr(mailbox, "TICK", patience)
    monkeypatch.setattr(mailbox, "_IDLE_TICK", patience)
    monkeypatch.setattr(system, "available_cores", lambda: 1)  # or both sides would spin first
    env_fns = [lambda: Noisy(box(2), box(1), "numbers")] * 4
    with ShmVectorEnv(env_fns, n_workers=2, start_method="fork") as envs:
        random_calls(envs, SyncVectorEnv(env_fns), np.random.default_rng(0), 60)


def test_works_without_semaphores(monkeypatch):
    monkeypatch.setattr(system, "has_semaphores", lambda: False)
    monkeypatch.delattr(system, "PosixSemaphore")
    assert_same(run(ShmVectorEnv([Counting] * 4), 20), run(SyncVectorEnv([Counting] * 4), 20))


def test_actions_and_infos_of_any_size_and_kind():
    class Token:
        def __eq__(self, other):
            return type(other) is type(self)

    class Talkative(Counting):
        def step(self, action):
            *rest, _ = super().step(action)
            return *rest, [{}, {"text": "x" * 3 * mailbox.MESSAGE_BYTES}, {"local": Token()}][action]

    for env_fn in (Talkative, lambda: Noisy(box(1), box(mailbox.MESSAGE_BYTES))):
        assert_same(run(ShmVectorEnv([env_fn] * 2, start_method="fork"), 20), run(SyncVectorEnv([env_fn] * 2), 20))


def test_held_observations_make_the_ring_grow_between_steps():
    env_fns = [lambda: Noisy(box(8000), box(1))] * 2
    assert_same(run(ShmVectorEnv(env_fns), 20), run(SyncVectorEnv(env_fns), 20))


def test_a_repeated_call_may_change_the_kind_of_its_answers():
    class Masking(Counting):
        calls = 0

        def masks(self):
            self.calls += 1
            usual = np.array([self.tag % 2, self.calls % 2], bool)
            others = [usual[:1], usual.astype(int), None, usual.tolist(), b"bytes"]
            return others[self.calls % 5] if self.calls > 8 and (self.calls // 5 + self.tag) % 3 == 0 else usual

    def answers(envs):
        envs.reset(seed=0)
        with contextlib.closing(envs):
            return [envs.call("masks") for _ in range(40)]

    assert_same(answers(ShmVectorEnv([Masking] * 4, n_workers=2)), answers(SyncVectorEnv([Masking] * 4)))


def test_infos_of_several_formats_in_one_step():
    class Varied(Counting):
        def step(self, action):
            *rest, _ = super().step(action)
            infos = [{"a": 1.0, "b": self.t}, {"b": 2, "c": True}, {}, {"a": np.float32(self.t)}, {"b": 3, "a": 0.5}]
            return *rest, infos[(self.tag + self.t) % (3 + self.episode % 3)]

    assert_same(run(ShmVectorEnv([Varied] * 4, n_workers=2), 40), run(SyncVectorEnv([Varied] * 4), 40))


def stuck():
    """Envs that have been stepping, of which the first will never finish its next step."""
    envs = ShmVectorEnv([lambda: Troubled(length=9)] * 4, n_workers=2)
    envs.reset(seed=0)
    envs.call("arm", 0, "hang", 3)
    for _ in range(3):
        envs.step(ZEROS)
    return envs


def test_a_death_is_seen_while_waiting_for_another_worker():
    envs = stuck()
    os.kill(envs.pids[1], signal.SIGKILL)
    with pytest.raises(WorkerDied, match="worker 1"):
        envs.step(ZEROS)
    envs.close(terminate=True)


def test_closing_from_another_thread_ends_a_step():
    envs = stuck()
    core = envs._core
    order, closer = core.start_step(ZEROS), threading.Thread(target=envs.close, kwargs={"terminate": True})
    closer.start()
    with pytest.raises(ClosedError):
        core.step(tuple, request=order)
    closer.join()


def test_no_interrupt_lets_a_step_go_unseen():
    with ShmVectorEnv([lambda: Counting(99)] * 4) as envs:
        for interrupt in interrupts():
            envs.reset(seed=0)
            for _ in range(6):
                obs = envs.step(ZEROS)[0]
            with interrupt:
                obs = envs.step(ZEROS)[0]
            with contextlib.suppress(ResetNeeded):
                assert envs.step(ZEROS)[0][:, 2].tolist() == (obs[:, 2] + 1).tolist(), interrupt.where


def test_steady_calls_open_the_mailbox_at_once_and_keep_it(monkeypatch):
    real, openings = mailbox.Mailbox.reopen, []
    monkeypatch.setattr(mailbox.Mailbox, "reopen", lambda self: openings.append(1) or real(self))
    with MultiEpisodeRunner(Counting) as runner, ShmVectorEnv([Counting] * 4) as envs:
        openings.clear()
        runner.rollout("random", 1)
        assert len(openings) == 1
        envs.reset()
        counts = []
        for _ in range(30):
            envs.step(ZEROS), envs.get_attr("t"), runner.rollout("random", 1), runner.get_stats()
            counts.append(len(openings))
        assert counts[10] == counts[-1]
