import errno
import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import threading
import time

import gymnasium as gym
import minari
import numpy as np
import pytest

from mprunner import MultiEpisodeRunner, datasets
from mprunner.datasets import folder, hdf5, writer
from tests.datasets.helpers import ID, NO_SPEC, Sampling, assert_same_episodes, noisy
from tests.envs import Counting, cycle

pytestmark = pytest.mark.filterwarnings(NO_SPEC)
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def eager(monkeypatch):
    """A commit for every episode."""
    monkeypatch.setattr(writer, "COMMIT_SECONDS", 0.0)


def record(root=None, policy=noisy, env="CartPole-v1", layout=(), **given):
    with MultiEpisodeRunner(env, **{"n_workers": 0, "envs_per_runner": 2} | dict(layout)) as runner:
        return datasets.record(runner, policy, ID, root=root, **{"episodes": 3, "seed": 1} | given)


def exit_code(function):
    child = FORK.Process(target=function)
    child.start()
    child.join()
    return child.exitcode


def committed(root):
    return len(datasets.load(ID, root)) if (root / ID / "data").exists() else 0


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def at_nth_write(monkeypatch, nth, action):
    """Run `action` before the nth of all the operations that change the disk."""
    count = itertools.count()

    def guard(owner, name):
        original = getattr(owner, name)

        def guarded(*args, **kwargs):
            if next(count) == nth:
                action()
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, guarded)

    for name in ("fsync", "replace", "rename", "truncate"):
        guard(os, name)
    guard(hdf5.File, "reserve")


def check_survivors_and_resume(root, expected):
    """Returns how many episodes had survived."""
    kept = committed(root)
    if kept:
        theirs = minari.MinariDataset(root / ID / "data")
        assert theirs.total_steps == sum(map(len, theirs)) == sum(map(len, expected[:kept]))
    resumed = record(root, episodes=len(expected), resume=True)
    assert_same_episodes(resumed, expected)
    assert resumed.total_steps == sum(map(len, expected))
    assert not list(resumed.path.rglob(".*"))
    return kept


def test_kill_9_at_every_write_then_resume(eager, tmp_path, monkeypatch):
    expected, survivors = list(record(episodes=2)), set()
    for nth in itertools.count():

        def doomed(nth=nth):
            at_nth_write(monkeypatch, nth, lambda: os.kill(os.getpid(), signal.SIGKILL))
            record(tmp_path / str(nth), episodes=2)

        if (code := exit_code(doomed)) == 0:
            break
        assert code == -signal.SIGKILL
        survivors.add(check_survivors_and_resume(tmp_path / str(nth), expected))
    assert survivors == {0, 1, 2}


def test_no_space_at_every_write_then_resume(eager, tmp_path, monkeypatch):
    def refuse():
        raise OSError(errno.ENOSPC, "No space left on device")

    expected, survivors = list(record(episodes=2)), set()
    for nth in itertools.count():
        with monkeypatch.context() as patch:
            at_nth_write(patch, nth, refuse)
            try:
                record(tmp_path / str(nth), episodes=2)
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC
        survivors.add(check_survivors_and_resume(tmp_path / str(nth), expected))
    assert survivors == {0, 1, 2}


def test_a_file_that_the_system_stops_from_growing_keeps_every_episode_written(root):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (700_000, 700_000))
        writer.COMMIT_SECONDS = 1e6
        with pytest.raises(OSError, match=r"File too large.*hdf5") as caught:
            record(episodes=10**6, layout={"max_bytes": 600_000})
        assert caught.value.__notes__ == [f"{committed(root)} episodes of {ID!r} are committed"]

    assert exit_code(limited) == 0
    assert committed(root) > 50
    check_survivors_and_resume(root, list(record(root / "unbroken", episodes=committed(root) + 2)))


def test_without_fallocate_free_space_is_checked(monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate")
    monkeypatch.setenv("MPRUNNER_PORTABLE", "1")
    assert len(record()) == 3
    monkeypatch.setattr(hdf5, "_OBJECT_BYTES", 1 << 60)
    with pytest.raises(OSError, match="No space left"):
        record(episodes=4, resume=True)
    assert len(datasets.load(ID)) == 3


class Stalling(Counting):
    """Never ends the episode whose seed is 99."""

    def step(self, action):
        while self.tag == 99:
            time.sleep(1)
        return super().step(action)


def test_a_slow_episode_holds_up_no_commit_and_a_second_writer_is_refused(root):
    given = {"policy": cycle, "env": Stalling, "episodes": 21, "seed": [*range(1, 21), 99]}
    child = FORK.Process(target=lambda: record(**given, layout={"envs_per_runner": 1, "n_workers": 2}))
    child.start()
    try:
        wait_for(lambda: committed(root) > 0)
        with pytest.raises(RuntimeError, match="another writer"):
            record(resume=True)
    finally:
        child.kill()
        child.join()
    assert datasets.load(ID)[0].seed == 1
    assert not datasets.load(ID).metadata["mprunner"]["complete"]


def test_kill_9_of_a_busy_recording_while_it_is_being_read(root, monkeypatch):
    monkeypatch.setattr(writer, "COMMIT_SECONDS", 0.02)
    child = FORK.Process(target=lambda: record(episodes=10**6, layout={"n_workers": 2}))
    child.start()
    try:
        wait_for(lambda: committed(root) > 40 and len(datasets.load(ID)[-1]))
    finally:
        child.kill()
        child.join()
    check_survivors_and_resume(root, list(record(root / "unbroken", episodes=committed(root) + 3)))


@pytest.mark.filterwarnings("ignore:restart 1 of 1")
def test_a_worker_that_is_restarted_changes_nothing_and_holds_no_lock(root, monkeypatch):
    expected, add = list(record(root / "unbroken", episodes=150)), hdf5.Shard.add
    with MultiEpisodeRunner("CartPole-v1", envs_per_runner=2, max_restarts=1) as runner:

        def add_and_kill(shard, *args):
            add(shard, *args)
            if shard.held[0].stop == 1:
                os.kill(runner.pids[0], signal.SIGKILL)

        monkeypatch.setattr(hdf5.Shard, "add", add_and_kill)
        assert_same_episodes(datasets.record(runner, noisy, ID, episodes=150, seed=1), expected)
        assert runner.restarts == 1
        assert len(datasets.record(runner, noisy, ID, episodes=151, seed=1, resume=True)) == 151


def test_a_slow_disk_holds_the_recording_back(eager, monkeypatch):
    backlog, add, commit = [], hdf5.Shard.add, folder.Folder.commit
    added = threading.Semaphore(0)

    def counted_add(shard, *args):
        add(shard, *args)
        backlog.append(shard.held[0].stop - len(datasets.load(ID)))
        added.release()

    def late_commit(*args):
        while added.acquire(timeout=0.05):
            pass
        commit(*args)

    monkeypatch.setattr(hdf5.Shard, "add", counted_add)
    monkeypatch.setattr(folder.Folder, "commit", late_commit)
    record(episodes=6)
    assert max(backlog) <= 2


def test_an_interrupt_inside_an_episode_commits_those_before_it(root, monkeypatch):
    write = hdf5._attribute

    def interrupted(group, name, value):
        if (name, value) == ("id", 2):
            raise KeyboardInterrupt
        write(group, name, value)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(hdf5, "_attribute", interrupted)
        record(episodes=5)
    assert check_survivors_and_resume(root, list(record(root / "unbroken", episodes=5))) == 2


def test_an_existing_dataset_is_left_alone():
    files = {file: file.read_bytes() for file in (record().path / "data").iterdir()}
    with pytest.raises(FileExistsError, match="resume=True"):
        record(seed=2)
    assert files == {file: file.read_bytes() for file in (datasets.load(ID).path / "data").iterdir()}


class Linear:
    def __init__(self, weight=1.0, flipped=False):
        self.weights, self.flipped = np.array([0, 0, weight, 0]), flipped

    def __call__(self, obs):
        return ((obs @ self.weights > 0) ^ self.flipped).astype(int)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"seed": 2}, "seed"),
        ({"options": {"low": -0.01}}, "options"),
        ({"compression": "gzip"}, "compression"),
        ({"policy": "random"}, "policy"),
        ({"policy": Linear(weight=2.0)}, "policy"),
        ({"policy": Linear(flipped=True)}, "policy: episode 2 now has another action at step 0"),
        ({"layout": {"envs_per_runner": 1}}, "envs_per_runner"),
        ({"layout": {"max_steps": 400}}, "max_steps"),
        ({"layout": {"info_keys": ["x"]}}, "info_keys"),
        ({"env": lambda: gym.make("CartPole-v1", sutton_barto_reward=True)}, "env kwargs"),
        ({"env": "Acrobot-v1"}, "env id"),
    ],
)
def test_a_resume_with_other_settings_is_refused_by_name(change, name):
    record(policy=Linear())
    with pytest.raises(ValueError, match=f"recorded with another {name}"):
        record(**{"policy": Linear(), "episodes": 5, "resume": True} | change)
    assert len(datasets.load(ID)) == 3


def test_a_changed_env_without_a_spec_is_refused():
    record(env=lambda: Counting(4), policy=cycle)
    with pytest.raises(ValueError, match="recorded with another env: episode 2"):
        record(env=lambda: Counting(5), policy=cycle, episodes=4, resume=True)


def test_an_env_that_never_repeats_itself_resumes_with_a_warning():
    class Physical(Sampling):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, float(int.from_bytes(os.urandom(6))), *rest

    with pytest.warns(RuntimeWarning):
        record(env=Physical)
        with pytest.warns(RuntimeWarning, match="the env does not repeat itself"):
            assert len(record(env=Physical, episodes=4, resume=True)) == 4


def test_resume_keeps_a_fresh_seed_and_takes_another_number_of_runners(root):
    first = record(seed=None, layout={"base_seed": None}, metadata={"note": "kept"})
    resumed = record(seed=None, episodes=None, steps=200, resume=True, layout={"base_seed": None, "n_runners": 3})
    seeds = np.array([episode.seed for episode in resumed])
    assert len(resumed) > 3 and len(set(np.diff(seeds) % 2**31)) == 1
    assert_same_episodes(resumed.episodes(range(3)), first)
    assert resumed.metadata["note"] == "kept"
    assert len(record(seed=None, episodes=None, steps=200, resume=True)) == len(resumed)
    with pytest.raises(ValueError, match=r"episodes: .* holds more already"):
        record(seed=None, episodes=2, resume=True)


def test_only_a_recording_can_be_resumed():
    with MultiEpisodeRunner("CartPole-v1", n_workers=0) as runner:
        datasets.from_histories(runner, runner.collect("random", store=True), ID)
    with pytest.raises(ValueError, match="not made by record"):
        record(resume=True)


def test_many_commits_share_a_few_files(eager, root, monkeypatch):
    monkeypatch.setattr(hdf5, "COMMITS_IN_A_SHARD", 8)
    space = gym.spaces.Dict(word=gym.spaces.Text(5), eye=gym.spaces.Box(0, 255, (40, 40), np.uint8))
    dataset = record(env=lambda: Sampling(space), policy="random", episodes=30)
    assert len(list((dataset.path / "data").glob("episodes-*"))) == 4
    monkeypatch.setattr(writer, "COMMIT_SECONDS", 1e6)
    assert_same_episodes(dataset, record(root / "at once", env=lambda: Sampling(space), policy="random", episodes=30))
    assert [one.observations["word"] for one in minari.load_dataset(ID)] == [list(one.obs["word"]) for one in dataset]


def test_committed_episodes_survive_any_part_of_a_later_commit_to_their_file(root, tmp_path):
    """As after a crash inside HDF5, each stretch of changed bytes has reached the file or not."""
    space = gym.spaces.Dict(word=gym.spaces.Text(5), eye=gym.spaces.Box(0, 255, (40, 40), np.uint8))
    expected = list(record(tmp_path / "expected", env=lambda: Sampling(space), policy="random", episodes=12))

    def slowly():
        for count in (3, 6):
            yield from expected[count - 3 : count]
            wait_for(lambda count=count: committed(root) == count)
        shutil.copytree(root / ID, tmp_path / "early")
        yield from expected[6:]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "COMMIT_SECONDS", 0.05)
        (late,) = (datasets.from_episodes(Sampling(space), slowly(), ID).path / "data").glob("episodes-*")
    early = tmp_path / "early" / "data" / late.name
    old, new = np.fromfile(early, np.uint8), np.fromfile(late, np.uint8)
    changed = np.flatnonzero(old != new[: len(old)])
    stretches = np.split(changed, np.flatnonzero(np.diff(changed) > 48) + 1)
    assert len(stretches) >= 2
    for stretch in stretches:
        torn = np.concatenate([old, np.full(len(new) - len(old), 255, np.uint8)])
        torn[stretch] = new[stretch]
        torn.tofile(early)
        assert_same_episodes(datasets.load(tmp_path / "early"), expected[:6])


def test_minari_and_we_read_in_the_process_that_is_writing(eager, root):
    expected, iterators = list(record(root / "expected", episodes=6)), []

    def looking():
        for count, episode in enumerate(expected, 1):
            yield episode
            wait_for(lambda count=count: committed(root) == count)
            assert [len(one) for one in minari.load_dataset(ID)] == [len(one) for one in expected[:count]]
            iterators.append(iter(datasets.load(ID)))
            assert next(iterators[-1]).seed == expected[0].seed

    assert_same_episodes(datasets.from_episodes(gym.make("CartPole-v1"), looking(), ID), expected)
    assert_same_episodes(iterators[3], expected[1:4])


@pytest.mark.parametrize("call", ["append", "combine"])
def test_kill_9_at_every_write_of_an_edit(call, eager, tmp_path, monkeypatch):
    first = record(tmp_path / "first", episodes=2)
    added, survivors = list(record(tmp_path / "added", episodes=2, seed=9)), set()
    expected = [*first, *added]

    def edit(root):
        if call == "append":
            return record(root, episodes=2, seed=9, append=True, resume=True)
        return datasets.combine([first[:1], datasets.load(ID, tmp_path / "added")[:1]], ID, root=root)

    for nth in itertools.count():
        root = tmp_path / str(nth)
        if call == "append":
            shutil.copytree(tmp_path / "first", root)

        def doomed(nth=nth, root=root):
            at_nth_write(monkeypatch, nth, lambda: os.kill(os.getpid(), signal.SIGKILL))
            edit(root)

        if exit_code(doomed) == 0:
            break
        survivors.add(kept := committed(root))
        if kept:
            assert_same_episodes(datasets.load(ID, root), (expected if call == "append" else expected[::2])[:kept])
        if call == "append":
            assert_same_episodes(edit(root), expected)
    assert survivors == ({2, 3, 4} if call == "append" else {0, 1, 2})
