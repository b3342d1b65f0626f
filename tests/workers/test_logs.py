"""Workers' logs, warnings and output in the parent."""

import contextlib
import io
import logging
import os
import pdb
import traceback
import warnings

import gymnasium as gym
import numpy as np
import pytest

from mprunner import MultiEpisodeRunner, MultiProcWrapper, WorkerDied
from mprunner.vector import ShmVectorEnv
from mprunner.workers import log_sender
from tests.envs import Counting, cycle
from tests.workers.sabotage import Thing
from tests.workers.watching import START_METHODS, output_of, python, wait_until

log = logging.getLogger("simulator.physics")


class Slipping(UserWarning):
    pass


class Talking(gym.Wrapper):
    """Calls `talk` on each step."""

    def __init__(self):
        super().__init__(Counting(10**6))
        self.talk = None

    def step(self, action):
        if self.talk is not None:
            self.talk()
        return super().step(action)


def slip():
    warnings.warn("the wheel slips", Slipping, stacklevel=1)


def talking(talk, envs=None, **options):
    runner = MultiEpisodeRunner(Talking, **{"n_runners": 2, "envs_per_runner": 2} | options)
    runner.set_attr("talk", talk, envs)
    return runner


@pytest.mark.parametrize("options", [*({"start_method": m} for m in START_METHODS), {"inference": "central"}], ids=str)
def test_logs_and_warnings_arrive_with_their_env_by_the_end_of_each_call(options, caplog):
    def talk():
        log.debug("speed %d", 3, extra={"joint": ("knee", 2), "odd": lambda: None})
        log.error("jammed")
        slip()

    with talking(talk, 3, **options) as runner:
        for turn in range(12):  # enough for the calls to go through a mailbox
            caplog.clear()
            with caplog.at_level(logging.DEBUG if turn == 9 else logging.INFO, "simulator"):  # noqa: SIM117
                with pytest.warns(Slipping) as caught:
                    runner.rollout(cycle, 1)
            assert [(str(one.message), one.filename) for one in caught] == [("the wheel slips (in env 3)", __file__)]
            assert caplog.messages == ["speed 3 (in env 3)"] * (turn == 9) + ["jammed (in env 3)"]
            assert (caplog.records[0].name, caplog.records[0].process) == (log.name, runner.pids[1])
            assert turn != 9 or caplog.records[0].joint == ("knee", 2)


def test_a_steady_loop_hears_of_each_step(caplog):
    with ShmVectorEnv([Talking] * 2, n_workers=2) as envs:
        envs.reset()
        envs.set_attr("talk", [None, lambda: log.warning("late")])
        for count in range(1, 30):
            envs.step(np.zeros(2, int))
            assert caplog.messages == ["late (in env 1)"] * count


@pytest.mark.parametrize("method", START_METHODS)
def test_the_parents_filters_decide_at_the_time_of_each_call(method):
    with warnings.catch_warnings(record=True) as caught:
        warnings.resetwarnings()
        warnings.filterwarnings("ignore", "the wheel", module=__name__)
        with talking(slip, start_method=method) as runner:
            runner.rollout(cycle, 3)
            assert not caught
            warnings.resetwarnings()
            for _ in range(8):
                runner.rollout(cycle, 3)
            assert len(caught) == 1
            warnings.simplefilter("error", Slipping)
            for _ in range(2):
                with pytest.raises(Slipping, match=r"slips\nin env \d"):
                    runner.rollout(cycle, 3)
            runner.set_attr("talk", None)
            assert runner.rollout(cycle, 3).first[0].all()


def test_they_do_so_where_warnings_are_context_aware():
    """They are on free-threaded Python 3.14, or with this option, which earlier versions ignore."""
    program = """
import warnings
import gymnasium as gym
from mprunner import MultiEpisodeRunner

class Creaking(gym.Wrapper):
    def step(self, action):
        try:
            warnings.warn("creak")
        except UserWarning:
            return self.env.step(action)[0], -1.0, False, False, {}
        return self.env.step(action)

with MultiEpisodeRunner(lambda: Creaking(gym.make("CartPole-v1")), n_runners=1) as runner:
    for action in ("ignore", "always", "error"):
        with warnings.catch_warnings(record=True, action=action) as caught:
            print(runner.rollout("random", 1).reward.item(), len(caught))
"""
    assert output_of("-X", "context_aware_warnings=1", "-c", program).splitlines() == ["1.0 0", "1.0 1", "-1.0 0"]


def test_making_and_closing_and_the_policy_report_too(caplog):
    class Wordy(Counting):
        def close(self):
            log.warning("closing")

    def make():
        log.warning("making")
        return Wordy()

    with MultiEpisodeRunner(make, n_runners=1, envs_per_runner=2) as runner:
        runner.rollout(lambda obs: log.warning("acting") or cycle(obs), 1)
    making, closing = ([f"{verb} (in env {env})" for env in (0, 1)] for verb in ("making", "closing"))
    assert caplog.messages == [*making, "acting (in worker 0 (envs 0-1))", *closing]


def test_last_words_come_before_an_exception_or_a_death(caplog):
    def fail(dies):
        try:
            {}["gear"]
        except KeyError:
            log.exception("giving up")
            os._exit(3) if dies else int("x")

    with MultiProcWrapper([Thing]) as wrapper:
        for dies, error in ((False, ValueError), (True, WorkerDied)):
            caplog.clear()
            with pytest.raises(error):
                wrapper.exec_remote("run", (fail, dies))
            assert caplog.messages == ["giving up (in object 0)"] and "KeyError: 'gear'" in caplog.text


def test_a_flood_is_cut_off_and_hides_no_error(caplog):
    def flood():
        for number in range(10 * log_sender.MOST_LOGS):
            log.info("step %d", number)
        for number in range(50 * log_sender.MOST_WARNINGS):
            warnings.warn(f"number {number}", stacklevel=1)
        log.error("x" * 10**7)

    caplog.set_level(logging.INFO)
    with MultiProcWrapper([Thing]) as wrapper, pytest.warns(UserWarning, match="number") as caught:
        wrapper.exec_remote("run", (flood,))
    assert log_sender.MOST_LOGS <= len(caplog.records) < 8 * log_sender.MOST_LOGS
    assert log_sender.MOST_WARNINGS <= len(caught) < 10 * log_sender.MOST_WARNINGS
    assert sum("is dropped" in message for message in caplog.messages) == 1
    assert caplog.messages[-1] == "x" * log_sender.LONGEST_TEXT + " (in object 0)"


def test_long_reports_use_the_file_again(caplog):
    with MultiProcWrapper([Thing]) as wrapper:
        for letter in "abcdefghijkl":
            caplog.clear()
            wrapper.exec_remote("run", (lambda text: [log.error(text) for _ in range(30)], letter * 50_000))
            assert caplog.messages == [f"{letter * 50_000} (in object 0)"] * 30


CONFIGURED = """
import logging, warnings
logging.basicConfig(level="INFO", format="%(message)s", handlers=[logging.StreamHandler(), logging.FileHandler("all")])
class Sim:
    def __init__(self):
        self.private, self.own = logging.getLogger("private"), logging.getLogger("own")
        for logger, handler in ((self.private, logging.FileHandler("private")), (self.own, logging.StreamHandler())):
            logger.propagate = False
            logger.addHandler(handler)
    def talk(self):
        logging.info("shared")
        self.private.warning("secret")
        self.own.warning("apart")
        warnings.warn("careful")
"""


@pytest.mark.parametrize("method", START_METHODS)
def test_nothing_appears_twice_and_a_workers_own_handlers_work(method, tmp_path):
    (tmp_path / "sim.py").write_text(CONFIGURED)
    script = f"import sim, mprunner; mprunner.MultiProcWrapper([sim.Sim], start_method={method!r}).exec_remote('talk')"
    with python("-c", script, cwd=tmp_path) as process:
        err = process.communicate(timeout=100)[1]
    assert [err.count(word) for word in ("shared", "secret", "apart", "UserWarning: careful")] == [1, 0, 1, 1]
    assert [(tmp_path / name).read_text() for name in ("all", "private")] == ["shared (in object 0)\n", "secret\n"]


def test_a_workers_worker_reports_through_it(caplog):
    def nest():
        with talking(lambda: log.error("deep") or slip(), 1) as runner:
            runner.rollout(cycle, 1)

    with MultiProcWrapper([Thing]) as wrapper, pytest.warns(Slipping, match=r"\(in env 1\) \(in object 0\)"):
        wrapper.exec_remote("run", (nest,))
    assert caplog.messages == ["deep (in env 1) (in object 0)"]


def test_a_workers_worker_does_not_go_by_the_name_of_the_object_that_forked_it(caplog):
    def nest():
        with MultiEpisodeRunner(Counting, n_runners=1) as runner:
            runner.rollout(lambda obs: log.error("acting") or cycle(obs), 1)

    with MultiProcWrapper([Thing]) as wrapper:
        wrapper.exec_remote("run", (nest,))
    assert caplog.messages == ["acting (in worker 0 (env 0)) (in object 0)"]


def test_printing_reaches_what_the_parent_has_put_in_place_of_stdout():
    with contextlib.redirect_stdout(io.StringIO()) as out, talking(lambda: print("größer"), 0) as runner:
        runner.rollout(cycle, 2)
        assert out.getvalue() == "größer\n" * 2


BAR = """
import io, threading, time
import rich, rich.progress, tqdm, mprunner
from tests.workers.sabotage import Thing

class Slow(rich.progress.Progress):
    def get_renderables(self):
        if threading.current_thread() is not threading.main_thread() and not drawing.is_set():
            with tqdm.tqdm.get_lock().locks[-1]:
                drawing.set(), forked.wait()
        return super().get_renderables()

def talk():
    print("plain"), rich.print("rich"), tqdm.tqdm.write("tqdm")

drawing, forked, screen = threading.Event(), threading.Event(), io.StringIO()
rich.reconfigure(force_terminal=True)
with __import__("contextlib").redirect_stdout(screen), Slow():
    drawing.wait()
    __import__("os").register_at_fork(after_in_parent=forked.set)
    with mprunner.MultiProcWrapper([Thing], timeout=20) as wrapper:
        wrapper.exec_remote("run", (talk,))
print([screen.getvalue().count(word) for word in ("plain", "rich", "tqdm")])
"""


@pytest.mark.needs_extras
def test_printing_under_a_progress_bar_that_was_drawing_at_the_fork():
    assert output_of("-c", BAR) == "[1, 1, 1]\n"


@pytest.mark.parametrize("method", START_METHODS)
def test_a_traceback_has_the_scripts_line_and_a_breakpoint_names_the_way(method, tmp_path):
    (tmp_path / "train.py").write_text(
        f"import mprunner\nrunner = mprunner.MultiEpisodeRunner('CartPole-v1', start_method={method!r})\n"
        "def policy(obs):\n    breakpoint()  # here\nrunner.rollout(policy, 1)"
    )
    with python("train.py", cwd=tmp_path) as process:
        err = process.communicate(timeout=100)[1]
    assert 'train.py", line 4, in policy\n    breakpoint()  # here' in err and "n_workers=0" in err


def test_the_end_of_a_debuggers_input_names_the_way_too():
    def leave():
        raise pdb.bdb.BdbQuit

    with MultiProcWrapper([Thing]) as wrapper, pytest.raises(pdb.bdb.BdbQuit) as caught:
        wrapper.exec_remote("run", (leave,))
    assert "n_workers=0" in "".join(traceback.format_exception(caught.value))


COVERED = """
import gymnasium as gym, mprunner
class Env(gym.Wrapper):
    def step(self, action):
        return super().step(action)
for method in [__import__("sys").argv[1]]:
    with mprunner.MultiEpisodeRunner(lambda: Env(gym.make("CartPole-v1")), start_method=method) as runner:
        runner.rollout("random", 1)
"""


@pytest.mark.needs_extras
@pytest.mark.parametrize("method", START_METHODS)
def test_coverage_counts_lines_in_workers_as_the_docs_say(method, tmp_path):
    from tests.workers.watching import ROOT

    settings = (ROOT / "docs/testing.md").read_text().partition("```toml\n")[2].partition("```")[0]
    (tmp_path / "pyproject.toml").write_text(settings)
    (tmp_path / "train.py").write_text(COVERED)
    output_of("-m", "coverage", "run", "--include=train.py", "train.py", method, cwd=tmp_path)
    output_of("-m", "coverage", "combine", "-q", cwd=tmp_path)
    assert output_of("-m", "coverage", "report", "--include=train.py", "--format=total", cwd=tmp_path) == "100\n"


LOGGING_AS_PEOPLE_DO = """
import logging, logging.handlers, multiprocessing, sys, mprunner
logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(msg)s")
logging.root.handlers[0].setLevel(logging.WARNING)
queue = multiprocessing.Queue()
logging.getLogger("filtered").addFilter(lambda record: setattr(record, "msg", f"[run] {record.msg}") or True)
class Talker:
    def talk(self):
        logging.getLogger("own").addHandler(logging.StreamHandler(sys.stdout))
        logging.getLogger("own").info("below the parent's level")
        logging.getLogger("queued").addHandler(logging.handlers.QueueHandler(queue))
        logging.getLogger("queued").warning("through the queue")
        logging.getLogger("filtered").warning("once")
        logging.getLogger("structured").warning({"event": 1})
with mprunner.MultiProcWrapper([Talker], start_method="fork") as talker:
    talker.exec_remote("talk")
    logging.root.handle(queue.get())
"""


def test_own_handlers_queues_filters_and_structured_records_give_each_line_once():
    expected = ["below the parent's level", "[run] once (in object 0)", "{'event': 1}", "through the queue"]
    assert output_of("-c", LOGGING_AS_PEOPLE_DO).splitlines() == expected


def test_filters_see_a_warnings_own_words():
    with MultiEpisodeRunner(Talking, n_runners=1) as runner, warnings.catch_warnings(action="error"):
        runner.set_attr("talk", slip)
        warnings.filterwarnings("ignore", "the wheel slips$")
        runner.rollout(cycle, 1)
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "the wheel slips$")
        with pytest.raises(Slipping):
            runner.rollout(cycle, 1)


@pytest.mark.parametrize("otherwise", ["ignore", "error"])
@pytest.mark.parametrize(("action", "count"), [("always", 4), ("default", 2), ("module", 1), ("once", 1)])
def test_a_filter_for_a_warnings_own_words_has_it_shown_as_often_as_python_would(action, count, otherwise):
    def slip_twice():
        warnings.warn("the wheel slips", stacklevel=1)
        warnings.warn("the wheel slips", stacklevel=1)

    with talking(slip_twice, 0) as runner, warnings.catch_warnings(record=True, action=otherwise) as caught:
        warnings.filterwarnings(action, "the wheel slips$")
        for _ in range(2):
            runner.rollout(cycle, 1)
    assert [str(one.message) for one in caught] == ["the wheel slips (in env 0)"] * count


class Catching(Counting):
    """Its reward is -1 where `slip` raises."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        try:
            slip()
        except Slipping:
            return obs, -1.0, *rest
        return obs, 1.0, *rest


@pytest.mark.filterwarnings("ignore:the wheel")
@pytest.mark.parametrize("method", START_METHODS)
def test_an_env_catches_a_warning_that_the_filters_of_that_call_make_an_error(method):
    def rewards(envs):
        return {envs.step(np.zeros(2, int))[1][1] for _ in range(20)}  # enough for the steps to go through a mailbox

    with ShmVectorEnv([lambda: Catching(10**6)] * 2, start_method=method) as envs:
        envs.reset()
        assert rewards(envs) == {1}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "the wheel", UserWarning)
            assert rewards(envs) == {-1}
            warnings.filterwarnings("ignore", category=Slipping, module=__name__)
            assert rewards(envs) == {1}
            warnings.filterwarnings("error", category=Slipping)
            assert rewards(envs) == {-1}
        assert rewards(envs) == {1}


def test_a_replacement_has_the_filters_too():
    with MultiEpisodeRunner(Catching, max_restarts=1) as runner, warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", Slipping)
        os.kill(runner.pids[1], 9)
        assert (runner.rollout(cycle, 2).reward == -1).all()
        assert runner.restarts == 1


OWN_CATEGORY = """
import sys, warnings, mprunner
class Unstable(RuntimeWarning):
    pass
warnings.simplefilter("error", Unstable)
class Sim:
    def __init__(self):
        try:
            self.warn()
        except Unstable:
            self.has_caught = True
    def warn(self):
        warnings.warn("it blew up", Unstable)
    def ask(self):
        return self.has_caught
with mprunner.MultiProcWrapper([Sim], start_method=sys.argv[1]) as sims:
    print(sims.exec_remote("ask"))
    try:
        sims.exec_remote("warn")
    except Unstable as error:
        print(error)
"""


@pytest.mark.parametrize("method", START_METHODS)
def test_a_category_of_the_script_is_caught_while_an_object_is_made_or_else_reaches_the_caller(method):
    assert output_of("-c", OWN_CATEGORY, method) == "[True]\nit blew up\n"


def test_a_spawned_worker_does_not_fail_on_an_import_that_came_before_the_filter(tmp_path):
    (tmp_path / "dated.py").write_text(
        "import warnings, gymnasium\nwarnings.warn('dated')\n"
        "class Sim(gymnasium.Wrapper):\n    def __init__(self): super().__init__(gymnasium.make('CartPole-v1'))"
    )
    script = """
import warnings, mprunner
warnings.simplefilter("ignore")
import dated
warnings.filterwarnings("error", "dated")
mprunner.MultiProcWrapper([dated.Sim], start_method="spawn").close()
mprunner.MultiEpisodeRunner(dated.Sim, n_runners=1, start_method="spawn").close()
"""
    assert output_of("-c", script, cwd=tmp_path) == ""


def test_an_env_can_configure_logging_for_itself(tmp_path):
    script = """
import logging, mprunner
class Sim:
    def talk(self):
        logging.basicConfig(filename="own", level="INFO", format="%(message)s")
        logging.getLogger("sim").info("mine")
with mprunner.MultiProcWrapper([Sim]) as sims:
    logging.basicConfig(filename="parent's", format="%(message)s")
    sims.exec_remote("talk")
"""
    assert output_of("-c", script, cwd=tmp_path) == ""
    assert [(tmp_path / name).read_text() for name in ("own", "parent's")] == ["mine\n", "mine (in object 0)\n"]


LIBRARY = """
import logging
class Wordy(logging.Logger):
    def mutter(self):
        self.debug("muttering")
logging.setLoggerClass(Wordy)
log = logging.getLogger("library")
logging.setLoggerClass(logging.Logger)
log.propagate = False
class Sim:
    def talk(self):
        log.mutter()
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_librarys_own_logger_keeps_its_class_and_gets_the_parents_level_and_handlers(method, tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    script = f"""
import library, logging, mprunner, sys
library.log.setLevel("DEBUG")
library.log.addHandler(logging.StreamHandler(sys.stdout))
mprunner.MultiProcWrapper([library.Sim], start_method={method!r}).exec_remote("talk")
"""
    assert output_of("-c", script, cwd=tmp_path) == "muttering (in object 0)\n"


def test_a_process_that_an_env_forks_logs_as_the_parent_would(tmp_path):
    script = """
import logging, multiprocessing, sys, mprunner
logging.basicConfig(stream=sys.stdout, format="%(message)s")
class Sim:
    def talk(self):
        child = multiprocessing.get_context("fork").Process(target=logging.error, args=("from below",))
        child.start()
        child.join()
mprunner.MultiProcWrapper([Sim]).exec_remote("talk")
"""
    assert output_of("-c", script) == "from below\n"


def test_a_worker_goes_on_while_nobody_reads_its_logs(tmp_path, caplog):
    def flood():
        for _ in range(200):
            log.warning("x" * 60_000)
        (tmp_path / "done").touch()

    with ShmVectorEnv([Talking], n_workers=1) as envs:
        envs.reset()
        envs.set_attr("talk", [flood])
        envs.step_async(np.zeros(1, int))
        wait_until((tmp_path / "done").exists)
        envs.step_wait()
    assert 100 < len(caplog.messages) < 200 and "is dropped" in caplog.messages[-1]
