"""`ReplayBuffer(..., path=folder)`. The oracle is a buffer in memory that has had the same calls."""

import errno
import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import mprunner.replay
from mprunner import ClosedError, MultiEpisodeRunner
from mprunner.replay import ReplayBuffer
from mprunner.shm import system
from tests.envs import Counting, cycle
from tests.replay.model import assert_same, buffer_for, stacked
from tests.replay.test_fill import native, wait_for

FORK = multiprocessing.get_context("fork")
LINE, CHOICE = Counting().observation_space, spaces.Discrete(3)


def noting(obs, dtype=np.float32):
    newest = obs[0] if isinstance(obs, tuple) else obs.reshape(len(obs), -1)[:, -4:]
    return {"action": cycle(newest), "seen": newest[:, 2].astype(dtype)}


def narrowly(obs):
    """Gives an extra whose column must later widen."""
    return noting(obs, np.int8)


def assert_draws_alike(one, other):
    assert len(one) == len(other)
    samples = [buffer.sample(50) for buffer in (one, other)]
    assert_same(*[(*sample, sample.weight, sample.extras) for sample in samples])
    if one.alpha is not None:
        for buffer, sample in zip((one, other), samples, strict=True):
            buffer.update_priorities(sample, sample.index % 7 + 0.5)


def in_a_child(function, *args):
    child = FORK.Process(target=function, args=args)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    ("env", "layout", "options"),
    [
        (Counting, {}, {}),
        (Counting, {"start_method": "spawn"}, {"n_step": 3, "alpha": 0.6}),
        (stacked, {}, {"frame_stack": 3, "n_step": 2, "extras": ["seen", "info.t"]}),
        (native("NextStep"), {"native": True}, {"alpha": 1.0}),
    ],
)
def test_a_folder_that_is_opened_again_and_again_goes_on_as_memory_does(
    tmp_path, monkeypatch, env, layout, options, is_large
):
    layout |= {"n_runners": 2, "envs_per_runner": 2}
    with MultiEpisodeRunner(env, **layout) as runner, MultiEpisodeRunner(env, **layout | {"n_workers": 0}) as twin:
        expected = buffer_for(twin, 200, **options)
        twin.fill(expected, narrowly, 1)
        if is_large:
            monkeypatch.setattr("mprunner.replay.folder._CACHED_SHARE", 0)
        buffer = buffer_for(runner, 200, **options, path=tmp_path / "new" / "buffer")
        runner.fill(buffer, narrowly, 1)
        for steps in (1, 2, 40, 1, 50, 7):
            buffer.close()
            buffer = ReplayBuffer.load(str(tmp_path / "new" / "buffer"))
            assert_draws_alike(buffer, expected)
            runner.fill(buffer, noting, steps)
            twin.fill(expected, noting, steps)
            assert_draws_alike(buffer, expected)
    assert_same(*(tuple(vars(one.sample_sequences(9, 5)).values()) for one in (buffer, expected)))
    buffer.save(tmp_path / "file")
    assert_draws_alike(ReplayBuffer.load(tmp_path / "file"), expected)


def test_rewards_may_turn_out_to_be_vectors(tmp_path):
    class Twofold(Counting):
        reward_space = spaces.Box(-99, 99, (2,))

        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, np.array([reward, -reward]), *rest

    ReplayBuffer(50, LINE, CHOICE, path=tmp_path).close()
    with MultiEpisodeRunner(Twofold, n_envs=2) as runner, ReplayBuffer.load(tmp_path) as buffer:
        runner.fill(buffer, "random", 20)
        before = buffer.gather(range(40))
    assert before.reward.shape == (40, 2) and (before.reward.sum(1) == 0).all() and before.reward.all()
    assert_same(ReplayBuffer.load(tmp_path).gather(range(40)), before)


class Worded(Counting):
    """Has a leaf of every kind of storage. Its text is long enough to need a new page now and then."""

    def __init__(self):
        super().__init__(2)
        self.observation_space = spaces.Tuple([LINE, spaces.Text(10**5)])

    def observe(self, action):
        return (count := super().observe(action)), words(count)


def words(count):
    return str(count) * 300


def assert_whole(buffer):
    """Every row is a true transition of `Worded` under `noting`. Returns how many there are."""
    if len(buffer):
        sample = buffer.sample(20 * len(buffer), np.random.default_rng(0))
        kept = np.unique(sample.index, return_index=True)[1]
        (obs, text), (next_obs, next_text) = sample.obs, sample.next_obs
        assert (obs[:, :2] == next_obs[:, :2]).all() and (sample.action == cycle(obs)).all()
        assert (sample.extras["seen"] == obs[:, 2]).all() and (next_obs[:, 2] > obs[:, 2]).all()
        rewards = [sum(range(int(a) + 1, int(b) + 1)) for a, b in zip(obs[:, 2], next_obs[:, 2], strict=True)]
        np.testing.assert_allclose(sample.reward, rewards + 0.1 * obs[:, 0] * (next_obs - obs)[:, 2], 1e-5)
        assert all(text[at] == words(obs[at]) and next_text[at] == words(next_obs[at]) for at in kept)
    return len(buffer)


def worded_buffer(path, capacity):
    return ReplayBuffer(
        capacity, Worded().observation_space, CHOICE, n_step=2, gamma=1, extras="seen", alpha=0, path=path
    )


def test_a_death_at_any_line_leaves_each_call_that_had_returned(tmp_path):
    """The files are copied as they are at each line, which is what a kill there would leave."""
    with MultiEpisodeRunner(Worded, n_runners=1, envs_per_runner=3, n_workers=0) as runner:
        batches = [runner.rollout(noting if at else narrowly, steps) for at, steps in enumerate((1, 4, 4, 4, 1))]
    buffer, states, returned = worded_buffer(tmp_path / "live", 24), {}, 0
    package = str(Path(mprunner.replay.__file__).parent)

    def copy_files(frame, *_):
        if frame.f_code.co_filename.startswith(package):
            files = {file.name: file.read_bytes() for file in sorted((tmp_path / "live").iterdir())}
            states.setdefault(tuple(files.items()), (returned, batch.reward.size))
            return copy_files

    for batch in batches:
        sys.settrace(copy_files)
        try:
            buffer.add(batch)
            buffer.update_priorities(buffer.sample(4), np.full(4, 2.0))
        finally:
            sys.settrace(None)
        returned += batch.reward.size
    assert len(states) > 100
    for number, (files, (before, more)) in enumerate(states.items()):
        (copy := tmp_path / str(number)).mkdir()
        for name, data in files:
            (copy / name).write_bytes(data)
        opened = ReplayBuffer.load(copy)
        assert assert_whole(opened) in (min(before, 24), min(before, 24 - more), min(before + more, 24))
        opened.add(batches[1])
        assert assert_whole(opened) >= 12
        shutil.rmtree(copy)


@pytest.mark.parametrize("call", ["add", "flush", "close"])
def test_a_writer_that_has_waited_for_a_close_leaves_the_folder_alone(tmp_path, monkeypatch, call):
    with MultiEpisodeRunner(Counting, n_runners=1, n_workers=0) as runner, ThreadPoolExecutor(1) as thread:
        buffer, batch = buffer_for(runner, 9, path=tmp_path), runner.rollout(cycle, 2)
        store, checks = buffer._store, []
        check = store.require_owner
        monkeypatch.setattr(store, "require_owner", lambda: checks.append(check()))
        with store.write_lock:
            waiting = thread.submit(getattr(buffer, call), *([batch] if call == "add" else []))
            wait_for(lambda: checks)
            buffer.close()
        assert isinstance(waiting.exception(), type(None) if call == "close" else ClosedError)
    assert len(ReplayBuffer.load(tmp_path)) == 0


def fill_for_ever(path, returned):
    with MultiEpisodeRunner(Counting, n_runners=2, envs_per_runner=2) as runner:
        buffer = ReplayBuffer.load(path)
        for steps in itertools.cycle((1, 9, 3)):
            runner.fill(buffer, noting, steps)
            returned.value += 4 * steps


def test_kill_9_in_the_middle_of_filling(tmp_path):
    ReplayBuffer(10**6, LINE, CHOICE, extras="seen", path=tmp_path).close()
    returned = FORK.RawValue("q", 0)
    for goal in (10, 700, 1500):
        (child := FORK.Process(target=fill_for_ever, args=(tmp_path, returned))).start()
        wait_for(lambda goal=goal + returned.value: returned.value > goal)
        with pytest.raises(RuntimeError, match="another process has this ReplayBuffer open"):
            ReplayBuffer.load(tmp_path)
        os.kill(child.pid, signal.SIGKILL)
        child.join()
        with ReplayBuffer.load(tmp_path) as buffer:
            assert returned.value <= len(buffer) <= returned.value + 36
            rows, returned.value = buffer.gather(range(len(buffer))), len(buffer)
        assert (rows.next_obs[:, :3] == rows.obs[:, :3] + [0, 0, 1]).all() and (rows.action == cycle(rows.obs)).all()
        assert (rows.next_obs[:, 3] == rows.action).all() and (rows.extras["seen"] == rows.obs[:, 2]).all()


def test_a_full_disk_fails_the_call_and_keeps_the_rest(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with MultiEpisodeRunner(Worded, n_envs=2) as runner:
        buffer, returned = worded_buffer(tmp_path, 2000), 0
        with pytest.raises(OSError, match="File too large"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            try:
                while True:
                    returned += len(runner.fill(buffer, noting, 3).index)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert assert_whole(buffer) == returned > 50
        assert assert_whole(ReplayBuffer.load(shutil.copytree(tmp_path, tmp_path / "copy"))) == returned
        runner.fill(buffer, noting, 3)
    assert assert_whole(buffer) == returned + 6
    assert not list(tmp_path.glob(".*"))


def test_a_buffer_that_the_disk_cannot_hold_is_refused_and_leaves_nothing(tmp_path):
    with pytest.raises(OSError, match=r"capacity: .* GB free") as raised:
        ReplayBuffer(10**14, LINE, CHOICE, path=tmp_path)
    assert raised.value.errno == errno.ENOSPC and not os.listdir(tmp_path)


def test_only_a_folder_lets_a_buffer_be_larger_than_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "available_memory", lambda: 10**5)
    with pytest.raises(MemoryError, match="pass path="):
        ReplayBuffer(10**4, LINE, CHOICE)
    assert ReplayBuffer(10**4, LINE, CHOICE, path=tmp_path).nbytes > 5 * 10**5


def test_nothing_that_is_there_is_overwritten(tmp_path):
    (tmp_path / "rows").write_text("mine")
    with pytest.raises(FileExistsError, match="found 'rows'"):
        ReplayBuffer(10, LINE, CHOICE, path=tmp_path)
    with pytest.raises(FileNotFoundError, match="folder of a ReplayBuffer"):
        ReplayBuffer.load(tmp_path)
    assert os.listdir(tmp_path) == ["rows"]
    buffer = ReplayBuffer(10, LINE, CHOICE, path=tmp_path / "buffer")
    with pytest.raises(FileExistsError, match=r"Open it with ReplayBuffer\.load"):
        ReplayBuffer(10, LINE, CHOICE, path=tmp_path / "buffer")
    with pytest.raises(IsADirectoryError, match="flush"):
        buffer.save(buffer.path)


def test_a_process_has_one_buffer_for_a_folder_until_it_closes_or_drops_that(tmp_path):
    buffer = ReplayBuffer(10, LINE, CHOICE, path=tmp_path)
    assert ReplayBuffer.load(tmp_path) is buffer
    assert in_a_child(ReplayBuffer.load, tmp_path) == 1
    buffer.close()
    buffer.close()
    with pytest.raises(ClosedError, match="has been closed"):
        buffer.sample(1)
    assert in_a_child(ReplayBuffer.load, tmp_path) == 0
    buffer = ReplayBuffer.load(tmp_path)
    with MultiEpisodeRunner(Counting):  # whose workers are forked with the lock
        del buffer
        assert in_a_child(ReplayBuffer.load, tmp_path) == 0


def test_a_buffer_whose_folder_was_deleted_leaves_the_next_one_alone(tmp_path):
    old = ReplayBuffer(10, LINE, CHOICE, path=tmp_path / "buffer")
    shutil.rmtree(tmp_path / "buffer")
    ReplayBuffer(20, LINE, CHOICE, path=tmp_path / "buffer").close()
    with pytest.raises(FileNotFoundError, match="has been moved"):
        old.flush()
    del old
    assert ReplayBuffer.load(tmp_path / "buffer").capacity == 20


@pytest.mark.parametrize("end", ["exit", "flush and die", "die"])
def test_after_a_restart_of_the_machine_only_a_flushed_folder_is_trusted(tmp_path, monkeypatch, end):
    def work():
        global KEPT
        with MultiEpisodeRunner(Counting, n_envs=1, n_workers=0) as runner:
            runner.fill(KEPT := buffer_for(runner, 10, path=tmp_path), "random", 7)
        if end == "flush and die":
            KEPT.flush()
            KEPT.sample(3)
        if end != "exit":
            os._exit(0)

    assert in_a_child(work) == 0
    monkeypatch.setattr(system, "boot_id", lambda: 2**40)
    if end == "die":
        for _ in range(2):
            with pytest.raises(ValueError, match="pass unflushed=True"):
                ReplayBuffer.load(tmp_path)
        ReplayBuffer.load(tmp_path, unflushed=True).close()
    assert len(ReplayBuffer.load(tmp_path)) == 7


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: os.truncate(file, file.stat().st_size - 1)])
def test_a_folder_that_was_not_copied_whole_is_refused(tmp_path, damage):
    with MultiEpisodeRunner(Worded, n_envs=2, n_workers=0) as runner, worded_buffer(tmp_path / "whole", 20) as buffer:
        runner.fill(buffer, noting, 8)
    for name in [file.name for file in (tmp_path / "whole").iterdir() if file.stat().st_size]:
        damage(shutil.copytree(tmp_path / "whole", tmp_path / name) / name)
        with pytest.raises((ValueError, FileNotFoundError), match=r"intact folder|folder of a ReplayBuffer"):
            ReplayBuffer.load(tmp_path / name)


def test_a_stored_folder_opens(tmp_path):
    """It has layout 1, and the last 6 of the 8 steps of one `Worded` env with the seed 6."""
    shutil.unpack_archive(Path(__file__).with_name("folder-1.zip"), tmp_path)
    buffer = ReplayBuffer.load(tmp_path)
    assert assert_whole(buffer) == 6
    assert buffer.gather([2, 3, 4, 5, 0, 1]).obs[0][:, :3].tolist() == [[6, 1 + at // 2, at % 2] for at in range(6)]
