"""Memory goes back to the system, and never while anyone may read it."""

import contextlib
import itertools
import os
from pathlib import Path

import numpy as np
import pytest

from mprunner import MultiEpisodeRunner, MultiProcWrapper
from mprunner.shm import Catalog, Ring
from mprunner.vector import ShmVectorEnv, make_vec
from tests.envs import Counting, cycle
from tests.shm.test_ring import KEY, addresses, forked, lease
from tests.workers.watching import census, output_of

MIB = 1 << 20


@pytest.fixture
def mebibytes():
    """Of shared memory that has come since the test began."""

    def sizes():
        found = {}
        for path in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                if "memfd:mprunner" in os.readlink(path):
                    found[path.stat().st_ino] = path.stat().st_blocks * 512 / MIB
        return found

    census()
    before = sizes()
    return lambda: sum(size for key, size in sizes().items() if key not in before)


def filled(ring, size, value):
    array = lease(ring, size).columns[KEY]
    array[:] = value
    return array


def test_a_small_result_in_the_way_does_not_fill_the_ring(mebibytes):
    ring = Ring(Catalog(), 100 * MIB)
    lease(ring, 50 * MIB)
    small = [filled(ring, MIB + 64, 7), filled(ring, 64, 8)]
    assert len(filled(ring, 98 * MIB, 1)) and mebibytes() <= 100
    assert (small[0] == 7).all() and (small[1] == 8).all()


def test_a_burst_is_given_back_while_small_results_go_on_and_ever_more_rarely(mebibytes):
    ring, segments = Ring(Catalog()), set()
    lease(ring, 100 * MIB)
    kept = filled(ring, MIB, 7)
    for _ in range(200):
        filled(ring, MIB, 1)
    assert mebibytes() < 5 and (kept == 7).all()
    for _ in range(40):
        segments.add(lease(ring, 40 * MIB).block[0])
        for _ in range(300):
            lease(ring, 1000)
    assert len(segments) < 5


def test_after_closing_each_result_keeps_only_its_own_memory(mebibytes):
    ring = Ring(Catalog())
    lease(ring, 100 * MIB)
    held = [filled(ring, 10 * MIB + 64, value) for value in range(4)]
    ring.close()
    assert 40 <= mebibytes() < 41
    del held[:2], held[1]
    assert 10 <= mebibytes() < 11 and (held[0] == 2).all()


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.parametrize("closes_first", [False, True])
def test_nothing_is_given_back_that_a_forked_child_may_read(closes_first):
    ring = Ring(Catalog())
    lease(ring, 10 * MIB)
    held = [filled(ring, MIB, 7) for _ in range(2)]
    if closes_first:
        ring.close()

    def read():
        assert all((array == 7).all() for array in held)

    with forked(read, 1):
        held.pop()
        ring.close()
        held.pop()


def test_a_result_that_another_runners_envs_hold_stays_as_it_is_and_takes_no_room():
    def holding():
        env = Counting()
        env.starts = held[0].obs
        return env

    with MultiEpisodeRunner(Counting, max_bytes=20_000) as runner:
        room = len(addresses(runner))
        held = [runner.rollout(cycle, 16)]
        expected = held[0].obs.copy()
        with MultiEpisodeRunner(holding) as other:
            held.clear()
            assert [len(addresses(runner)) for _ in range(2)] == [room] * 2
            assert np.array_equal(other.get_attr("starts"), [expected] * 2)


CLOSED = """
import os, sys, contextlib, gymnasium as gym, mprunner
from tests.envs import Counting, check_rollout, cycle
class Noisy(Counting):
    def step(self, action):
        for fd in (1, 2):
            with contextlib.suppress(OSError):
                os.write(fd, b"a warning from the simulator" * 99)
        return super().step(action)
out = os.dup(1)
os.closerange(0, 3)
sys.stdin = sys.stdout = sys.stderr = None
with mprunner.MultiEpisodeRunner(Noisy, start_method=sys.argv[1]) as runner:
    for _ in range(9):
        check_rollout(runner.rollout(cycle, 9))
os.write(out, b"right")
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_shared_memory_never_takes_a_closed_standard_descriptor(method):
    assert output_of("-c", CLOSED, method) == "right"


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_vec("CartPole-v1", 10**12),
        lambda: make_vec("CartPole-v1", 10**12, "vector_entry_point"),
        lambda: ShmVectorEnv(itertools.repeat(Counting)),
        lambda: MultiProcWrapper(itertools.repeat(Counting), n_workers=1),
        lambda: MultiEpisodeRunner(Counting, n_runners=10**12),
    ],
)
def test_a_limit_is_checked_before_anything_is_allocated(make):
    with pytest.raises(ValueError, match="at most 1048576"):
        make()
