import io
import json
import resource
import zipfile

import numpy as np
import pytest
from gymnasium import spaces

from mprunner import MultiEpisodeRunner
from mprunner.replay import ReplayBuffer
from tests.envs import Counting
from tests.replay.model import assert_same, buffer_for, everything, stacked


@pytest.fixture
def saved(tmp_path):
    with MultiEpisodeRunner(Counting, n_workers=0) as runner:
        buffer = buffer_for(runner, 500)
        buffer.add(runner.rollout("random", 200))
    buffer.save(tmp_path / "buffer.zip")
    return buffer, tmp_path / "buffer.zip"


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in members.items():
            archive.writestr(member, data)


@pytest.mark.parametrize("turns", [0, 2, 30])
@pytest.mark.parametrize("way", ["fill", "add"])
def test_a_loaded_buffer_and_runner_go_on_as_if_nothing_had_happened(tmp_path, way, turns):
    def go_on(runner, buffer, turns):
        for _ in range(turns):
            runner.fill(buffer, "random", 2) if way == "fill" else buffer.add(runner.rollout("random", 2))
            buffer.sample(3)

    with MultiEpisodeRunner(stacked, n_workers=0) as runner, MultiEpisodeRunner(stacked) as resumed:
        buffer = buffer_for(runner, 25, n_step=3, gamma=0.9, frame_stack=3)
        go_on(runner, buffer, turns)
        buffer.save(str(tmp_path / "buffer"))
        loaded = ReplayBuffer.load(tmp_path / "buffer")
        resumed.load_state_dict(runner.state_dict())
        assert len(loaded) == len(buffer)
        for more in (1, 20):
            go_on(runner, buffer, more)
            go_on(resumed, loaded, more)
            assert_same(loaded.sample(200), buffer.sample(200))


def test_spaces_and_settings_come_back(tmp_path):
    box = spaces.Box(np.float64([-np.inf, 0.1]), np.float64([2, np.inf]), dtype=np.float64)
    many = spaces.MultiDiscrete([[2, 3]], np.int32, start=[[1, -1]])
    observations = spaces.Dict([("z", box), ("é/..", spaces.Tuple([many, spaces.MultiBinary([2, 2])]))])
    actions = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(3), spaces.Box(0, 9, (), np.uint8)])
    ReplayBuffer(7, observations, actions, n_step=2, gamma=0.3).save(tmp_path / "buffer")
    loaded = ReplayBuffer.load(tmp_path / "buffer")
    assert (loaded.observation_space, loaded.action_space) == (observations, actions)
    assert list(loaded.observation_space) == ["z", "é/.."]
    assert (loaded.capacity, loaded.n_step, loaded.gamma, loaded.frame_stack) == (7, 2, 0.3, None)


def test_a_save_that_runs_out_of_room_leaves_the_old_file(saved):
    buffer, path = saved
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    buffer.sample(1)
    with pytest.raises(OSError, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
        try:
            buffer.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before
    assert_same(everything(ReplayBuffer.load(path)), everything(buffer))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :],
    ],
)
def test_a_damaged_file_is_refused(saved, damage):
    _, path = saved
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"buffer\.zip: expected an intact file"):
        ReplayBuffer.load(path)


def test_a_later_version_is_refused(saved):
    _, path = saved
    rewrite(path, "header.json", lambda text: json.dumps(json.loads(text) | {"version": 3}))
    with pytest.raises(ValueError, match=r"in version 1 to 2, but it is mprunner\.replay version 3"):
        ReplayBuffer.load(path)


@pytest.mark.parametrize("member", ["reward.npy", "observation_space.low.npy"])
def test_load_runs_no_pickle(saved, member):
    _, path = saved

    class Telltale:
        def __reduce__(self):
            return path.with_name("unpickled").touch, ()

    np.save(pickled := io.BytesIO(), np.array([Telltale()]), allow_pickle=True)
    rewrite(path, member, lambda _: pickled.getvalue())
    with pytest.raises(ValueError, match="expected an intact file"):
        ReplayBuffer.load(path)
    assert not path.with_name("unpickled").exists()


def test_any_flipped_bit_is_refused_or_changes_nothing(tmp_path):
    with MultiEpisodeRunner(Counting, n_runners=1, n_workers=0) as runner:
        buffer = buffer_for(runner, 6, alpha=0.5, extras=["step"])
        runner.fill(buffer, lambda obs: {"action": [0], "step": obs[:, 2]}, 4)
    buffer.save(path := tmp_path / "buffer.zip")
    data, expected, refused = path.read_bytes(), buffer.sample(20), 0
    bits = np.random.default_rng(0).integers(8, size=len(data))
    for at in range(0, len(data), 2):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << bits[at]]) + data[at + 1 :])
        try:
            found = ReplayBuffer.load(path).sample(20)
        except ValueError as error:
            refused += "expected an intact file" in str(error)
        else:
            assert_same((*found, found.weight, found.extras), (*expected, expected.weight, expected.extras))
    assert refused > len(data) / 4


def test_a_large_array_whose_header_seems_shorter_is_refused(saved):
    """Its numbers would be read from two bytes too early, and its last bytes never."""
    _, path = saved
    data = bytearray(path.read_bytes())
    data[data.index(b"{'descr'", data.index(b"frame.0.npy")) - 2] -= 2
    path.write_bytes(data)
    with pytest.raises(ValueError, match="expected an intact file"):
        ReplayBuffer.load(path)
