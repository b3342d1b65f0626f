"""`MultiProcWrapper`."""

import dataclasses
import errno
import functools
import os
import pickle
import subprocess
import sys
import threading
import types

import numpy as np
import pytest

from mprunner import ClosedError, MultiProcWrapper, WorkerError
from tests.workers.sabotage import Thing, throw, with_full_sockets
from tests.workers.watching import is_gone, output_of, wait_until


def things(count):
    return [functools.partial(Thing, name) for name in range(count)]


@pytest.mark.parametrize(("n_workers", "processes"), [(None, 5), (9, 5), (2, 2), (0, 0)])
def test_objects_keep_their_state_and_answer_in_order(n_workers, processes):
    with MultiProcWrapper(things(5), n_workers=n_workers) as wrapper:
        assert (wrapper.n_procs, len(wrapper.pids)) == (5, processes)
        assert set(wrapper.exec_remote("run", (os.getpid,))) == set(wrapper.pids or [os.getpid()])
        assert wrapper.exec_remote("get") == [0, 1, 2, 3, 4]
        assert wrapper.exec_remote("add", (10,), proc=0) == 10
        assert wrapper.exec_remote("add", kwargs={"amount": 5}, proc=np.int64(4)) == 5
        assert wrapper.exec_remote("add") == [11, 1, 1, 1, 6]


@pytest.mark.parametrize("n_workers", [0, 1])
def test_arguments_and_results_are_copies(n_workers):
    with MultiProcWrapper([lambda: Thing([])] * 2, n_workers=n_workers) as wrapper:
        mine = []
        assert wrapper.exec_remote("run", (lambda given: given.append(1) or given, mine)) == [[1], [1]]
        wrapper.exec_remote("get", proc=0).append(2)
        assert (mine, wrapper.exec_remote("get")) == ([], [[], []])


def test_life_cycle(tmp_path):
    class Stoppable(Thing):
        def stop(self):
            (tmp_path / str(self.name)).touch(exist_ok=False)

    wrapper = MultiProcWrapper([lambda: Stoppable(0), Thing, lambda: Stoppable(2)], autostart=False)
    assert wrapper.pids == []
    with pytest.raises(ClosedError, match=r"call start\(\)"):
        wrapper.exec_remote("get")
    wrapper.start()
    pids = wrapper.pids
    wrapper.start()
    assert wrapper.pids == pids
    wrapper.stop()
    wrapper.close()
    assert all(map(is_gone, pids))
    assert sorted(os.listdir(tmp_path)) == ["0", "2"]
    for call in (wrapper.start, lambda: wrapper.exec_remote("get")):
        with pytest.raises(ClosedError, match="stopped"):
            call()


def test_objects_are_built_side_by_side(tmp_path):
    def meet():
        (tmp_path / str(os.getpid())).touch()
        wait_until(lambda: len(os.listdir(tmp_path)) == 3, 30)
        return Thing()

    with MultiProcWrapper([meet] * 3) as wrapper:
        assert sorted(map(int, os.listdir(tmp_path))) == sorted(wrapper.pids)


def test_error_in_the_block_wins_over_one_in_stop():
    broken = types.SimpleNamespace(stop=lambda: throw(OSError("jammed")))
    with pytest.raises(KeyError) as caught, MultiProcWrapper([lambda: broken]):
        raise KeyError("mine")
    assert "jammed" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"obj_fns": []}, TypeError, "obj_fns"),
        ({"obj_fns": Thing}, TypeError, "obj_fns: expected a list"),
        ({"obj_fns": [Thing()]}, TypeError, "obj_fns"),
        ({"obj_fns": [Thing] * 2000}, ValueError, "n_workers: expected at most 1024"),
        ({"n_workers": -1}, ValueError, "n_workers"),
        ({"n_workers": 1.5}, TypeError, "n_workers"),
        ({"start_method": "thread"}, ValueError, "start_method.*'fork'"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"obj_fns": [functools.partial(Thing, threading.Lock())], "start_method": "spawn"}, TypeError, "pickled"),
    ],
)
def test_bad_options_are_refused(arguments, error, text):
    with pytest.raises(error, match=text):
        MultiProcWrapper(**{"obj_fns": [Thing]} | arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"fn_string": len}, TypeError, "fn_string"),
        ({"fn_string": "missing"}, AttributeError, "missing"),
        ({"args": "text"}, TypeError, "args: expected a tuple"),
        ({"kwargs": [1]}, TypeError, "kwargs: expected a dict"),
        ({"args": (threading.Lock(),)}, TypeError, "args and kwargs.*pickled"),
        ({"proc": 2}, IndexError, "proc: expected an index from 0 to 1"),
        ({"proc": -1}, IndexError, "proc"),
        ({"fn_string": "run", "args": (lambda: threading.Lock(),)}, TypeError, "a lock, cannot be pickled"),
    ],
)
def test_bad_call_is_refused_and_the_next_one_works(arguments, error, text):
    with MultiProcWrapper(things(2)) as wrapper:
        with pytest.raises(error, match=text):
            wrapper.exec_remote(**{"fn_string": "echo"} | arguments)
        assert wrapper.exec_remote("get") == [0, 1]


def test_wrapper_refuses_to_be_pickled():
    with MultiProcWrapper([Thing], n_workers=0) as wrapper, pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(wrapper)


def test_messages_of_any_size_arrive_whole():
    with MultiProcWrapper([Thing]) as wrapper:
        for size in [*range(32_500, 32_800, 7), 1 << 18, 16 << 20]:
            data = np.random.default_rng(size).bytes(size)
            assert wrapper.exec_remote("echo", (data,), proc=0) == ((data,), {})


def test_more_requests_and_replies_than_a_socket_holds():
    with MultiProcWrapper(things(600), n_workers=2) as wrapper:
        assert wrapper.exec_remote("echo", (bytes(20_000),)) == [((bytes(20_000),), {})] * 600
        assert wrapper.exec_remote("add") == [1] * 600


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Reformatting(Exception):
    def __init__(self, joint):
        super().__init__(f"{joint} is stuck")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "make",
    [
        lambda: FileNotFoundError(2, "No such file", "model.xml"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        lambda: subprocess.CalledProcessError(returncode=3, cmd="simulate"),
        lambda: ExceptionGroup("several", [KeyError(1)]),
        lambda: StopIteration(3),
        lambda: KeyboardInterrupt(),
        lambda: BrokenPipeError(32, "the simulator's pipe"),
        lambda: Reformatting("knee"),
        lambda: Frozen(3),
    ],
)
def test_exception_keeps_its_type_text_and_traceback(make):
    with MultiProcWrapper(things(2)) as wrapper:
        try:
            wrapper.exec_remote("run", (lambda: throw(make()),), proc=1)
        except BaseException as error:
            found = type(error), str(error), error.__notes__[-1], "in throw" in str(error.__cause__)
        assert found == (type(make()), str(make()), "raised in worker 1 (object 1)", True)
        assert wrapper.exec_remote("get") == [0, 1]


def test_exception_that_cannot_be_printed_still_arrives():
    with MultiProcWrapper([Thing]) as wrapper, pytest.raises(Unprintable):
        wrapper.exec_remote("run", (lambda: throw(Unprintable()),))


@pytest.mark.parametrize("raised", [True, False])
def test_class_that_only_the_worker_can_import_gives_a_worker_error(raised, tmp_path):
    def run():
        (tmp_path / "only_there.py").write_text("class Jam(Exception): pass")
        sys.path.append(str(tmp_path))
        jam = __import__("only_there").Jam("stuck")
        return throw(jam) if raised else jam

    with (
        MultiProcWrapper([Thing]) as wrapper,
        pytest.raises(WorkerError, match="Jam: stuck" if raised else "only_there"),
    ):
        wrapper.exec_remote("run", (run,))


def test_child_that_an_object_forks_never_answers():
    with MultiProcWrapper([Thing]) as wrapper:
        assert wrapper.exec_remote("run", (lambda: (pid := os.fork()) and os.waitpid(pid, 0)[1] + 7,)) == [7]


def test_too_many_descriptors_under_way_are_a_full_socket(monkeypatch):
    with_full_sockets(monkeypatch, errno.ETOOMANYREFS)
    with MultiProcWrapper([Thing] * 20, n_workers=2) as wrapper:
        assert wrapper.exec_remote("run", (bytes, bytes(100_000))) == [bytes(100_000)] * 20


MANY_DESCRIPTORS = """
import resource, time, mprunner
from tests.workers.sabotage import Thing
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
def slowly(data):
    time.sleep(0.002)
    return data
with mprunner.MultiProcWrapper([Thing] * 200, n_workers=2) as wrapper:
    print(wrapper.exec_remote("run", (slowly, bytes(40_000))) == [bytes(40_000)] * 200)
"""


def test_more_large_messages_than_a_user_may_have_descriptors_under_way():
    """The limit binds only users other than root."""
    assert output_of("-c", MANY_DESCRIPTORS) == "True\n"
