"""Signals that end a job, and what their handlers may do."""

import contextlib
import itertools
import os
import signal
import sys
import time

import numpy as np
import psutil
import pytest

from mprunner import MultiEpisodeRunner, MultiProcWrapper, WorkerDied, interrupts
from mprunner.vector import ShmVectorEnv
from mprunner.workers import start
from tests.core.test_interrupts import PACKAGE
from tests.envs import Counting, check_rollout, cycle
from tests.reference import assert_same, fields
from tests.workers.sabotage import Thing
from tests.workers.watching import START_METHODS, is_gone, wait_until


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("method", START_METHODS)
def test_workers_leave_a_handled_signal_to_the_parent(method, is_late):
    numbers, heard = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP), []
    runner = MultiEpisodeRunner(Counting, start_method=method, autostart=is_late)
    with contextlib.ExitStack() as stack:
        for number in numbers:
            stack.enter_context(handling(number, lambda number, _: heard.append(number)))
        stack.enter_context(runner)
        for number in numbers:
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                if process.pid == os.getpid() or "mprunner" in process.cmdline()[-1] or process.pid in runner.pids:
                    process.send_signal(number)
            check_rollout(runner.rollout(cycle, 5))
        assert runner.state_dict() and heard == list(numbers)


@pytest.mark.parametrize("method", START_METHODS)
def test_a_signal_that_the_parent_does_not_handle_ends_an_idle_worker(method):
    with handling(signal.SIGTERM, signal.SIG_DFL), MultiProcWrapper([Thing], start_method=method) as wrapper:
        os.kill(pid := wrapper.pids[0], signal.SIGTERM)
        wait_until(lambda: is_gone(pid))
        with pytest.raises(WorkerDied, match="SIGTERM"):
            wrapper.exec_remote("run", (int,))


def test_an_env_can_still_terminate_its_own_child():
    def terminate():
        if (pid := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    with handling(signal.SIGTERM, print), MultiProcWrapper([Thing]) as wrapper:
        assert wrapper.exec_remote("run", (terminate,)) == [-signal.SIGTERM]


class Signalling(Counting):
    def step(self, action):
        if self.tag == 1 and self.episode == 2 and self.t == 0:
            os.kill(self.parent, signal.SIGUSR1)
            time.sleep(0.2)
        return super().step(action)


def signalling(parent):
    env = Signalling()
    env.parent = parent
    return env


@pytest.mark.parametrize("options", [{}, {"n_workers": 0}, {"inference": "central"}], ids=str)
def test_a_call_from_a_handler_is_refused_during_another_and_works_between_two(options):
    outcomes, parent = [], os.getpid()

    def handler(*_):
        for call in (runner.state_dict, runner.reset, lambda: runner.rollout(cycle, 1)):
            try:
                outcomes.append(call())
            except RuntimeError as error:
                outcomes.append(str(error))

    with MultiEpisodeRunner(Counting) as runner:
        expected = fields(runner.rollout(cycle, 20))
    with handling(signal.SIGUSR1, handler), MultiEpisodeRunner(lambda: signalling(parent), **options) as runner:
        assert_same(fields(runner.rollout(cycle, 20)), expected)
        assert len(outcomes) == 3 and all("signal handler" in text and "flag" in text for text in outcomes)
        signal.raise_signal(signal.SIGUSR1)
        assert isinstance(outcomes[3], dict) and outcomes[5].first.all()


def test_a_vector_envs_step_is_unharmed_by_a_refused_call():
    refusals, parent = [], os.getpid()

    def handler(*_):
        for call in (envs.reset, lambda: envs.step(np.zeros(2, int)), lambda: envs.get_attr("t")):
            with pytest.raises(RuntimeError, match="signal handler"):
                call()
            refusals.append(call)

    with handling(signal.SIGUSR1, handler), ShmVectorEnv([lambda: signalling(parent)] * 2) as envs:
        with ShmVectorEnv([Counting] * 2, n_workers=0) as plain:
            assert_same(envs.reset(seed=1), plain.reset(seed=1))
            for _ in range(20):
                assert_same(envs.step(np.zeros(2, int))[:4], plain.step(np.zeros(2, int))[:4])
        assert len(refusals) == 3


class Preempted(TimeoutError, RuntimeError):
    """Of the kinds that code catches for its own purposes."""


def preempt(*_):
    raise Preempted


def lands_at(point, work):
    """Whether `work` got as far as the point. The signal comes at the start of that function, in any library."""
    left, pid = point, os.getpid()

    def profile(frame, event, _):
        nonlocal left
        names = [(one.f_code.co_name, one.f_code.co_filename) for one in _stack_of(frame)] if event == "call" else []
        is_ours = any(file.startswith(PACKAGE) for _, file in names[:2])
        # A wait of any length, and places where Python itself discards an exception or makes it another.
        if is_ours and os.getpid() == pid and not any(name in _LEFT_OUT for name, _ in names):
            left -= 1
            if left < 0:
                sys.setprofile(None)
                where.append(names[:4])
                signal.raise_signal(signal.SIGUSR1)

    where = []
    try:
        sys.setprofile(profile)
        work()
    except Preempted:
        return True
    except Exception as error:
        raise AssertionError(f"it became {error!r}, at {where}") from error
    finally:
        sys.setprofile(None)
    assert not where, f"it was swallowed at {where}"
    return False


_LEFT_OUT = {"spin", "_on_drop", "__del__", "<genexpr>", "remove", "_remove", "__call__", "_before_fork"}
_LEFT_OUT |= {"_after_fork_in_parent", "match_library_callback"}


def _stack_of(frame):
    while frame is not None and frame.f_code is not lands_at.__code__:
        yield frame
        frame = frame.f_back


def test_a_handlers_exception_keeps_its_type_wherever_it_lands():
    class Policy:
        def __init__(self):
            self.weights = np.zeros(3)

        def __call__(self, obs):
            return cycle(obs)

    with handling(signal.SIGUSR1, preempt), MultiEpisodeRunner(Counting, n_runners=1) as runner:
        state = runner.state_dict()
        calls = [
            lambda: runner.rollout(Policy(), 2),
            lambda: runner.set_attr("helper", Policy()),
            lambda: runner.get_attr("helper"),
            lambda: runner.load_state_dict(state),
            runner.state_dict,
            lambda: runner.evaluate(cycle, 1),
        ]
        for call in calls:
            points = itertools.count(0, 3)
            while lands_at(point := next(points), call):
                pass
            assert point > 9
        check_rollout(runner.rollout(cycle, 9))


@pytest.mark.needs_extras
def test_and_wherever_it_lands_while_the_parent_calls_a_torch_policy():
    import torch

    class Agent(torch.nn.Module):
        def forward(self, obs):
            return {"action": torch.zeros(len(obs), dtype=torch.int64), "value": obs[:, 0]}

    agent = Agent()
    with handling(signal.SIGUSR1, preempt), MultiEpisodeRunner(Counting, n_runners=1, inference="central") as runner:
        runner.rollout(agent, 3)
        points = itertools.count()
        while lands_at(point := next(points), lambda: runner.rollout(agent, 3)):
            pass
        assert point > 9


def test_and_wherever_it_lands_in_a_start():
    with handling(signal.SIGUSR1, preempt):
        points = itertools.count(0, 5)
        while lands_at(point := next(points), lambda: MultiEpisodeRunner(Counting, n_runners=1).stop()):
            pass
    assert point > 100


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_handled_signal_spares_an_interpreter_that_is_only_starting(method, monkeypatch):
    launch = start._launch

    def launch_and_signal(*args):
        (process := launch(*args)).send_signal(signal.SIGTERM)
        return process

    monkeypatch.setattr(start, "_launch", launch_and_signal)
    with handling(signal.SIGTERM, lambda *_: None), MultiEpisodeRunner(Counting, start_method=method) as runner:
        check_rollout(runner.rollout(cycle, 5))


def test_an_envs_own_child_leaves_a_handled_signal_to_the_parent_too():
    def signal_a_child():
        if (pid := os.fork()) == 0:
            signal.raise_signal(signal.SIGUSR1)
            os._exit(0)
        return os.waitpid(pid, 0)[1]

    with handling(signal.SIGUSR1, lambda *_: None), MultiProcWrapper([Thing]) as wrapper:
        assert wrapper.exec_remote("run", (signal_a_child,)) == [0]


def test_a_handler_is_known_although_it_has_deleted_its_arguments():
    def handler(number, frame):
        del number, frame
        wrapper.exec_remote("run", (int,))

    with handling(signal.SIGUSR1, handler), MultiProcWrapper([Thing], n_workers=0) as wrapper:  # noqa: SIM117
        with pytest.raises(RuntimeError, match="signal handler"):
            wrapper.exec_remote("run", (lambda: signal.raise_signal(signal.SIGUSR1),))


def test_held_handlers_run_after_the_block_and_only_ctrl_c_may_cut_it_short():
    events = []
    with handling(signal.SIGUSR1, preempt), pytest.raises(Preempted), interrupts.held(but_ctrl_c=True):
        with contextlib.suppress(Exception):
            signal.raise_signal(signal.SIGUSR1)
            events.append("went on")
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        events.append("ended")
    assert events == ["went on", "ended"]


@pytest.mark.parametrize("options", [{"start_method": "forkserver"}, {"n_workers": 0}], ids=str)
def test_a_handlers_exception_keeps_its_type_wherever_it_lands_in_a_method_call(options):
    with handling(signal.SIGUSR1, preempt), MultiProcWrapper([Thing], **options) as wrapper:
        points = itertools.count()
        while lands_at(point := next(points), lambda: wrapper.exec_remote("run", (Counting,))):
            pass
        assert point > 9
