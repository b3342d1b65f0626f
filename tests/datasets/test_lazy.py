"""Lazy batches have the bits of those in memory, however the files lay their arrays out."""

import os
import pickle

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from mprunner import Episode, datasets
from mprunner.datasets import compression, mapping, stored_episode
from tests.datasets.helpers import ID, NO_SPEC, Sampling
from tests.reference import assert_same

pytestmark = pytest.mark.filterwarnings(NO_SPEC, "ignore::UserWarning:minari")

SPACE = spaces.Dict(
    [
        ("state", spaces.Box(-9, 9, (7, 45), np.float64)),
        ("eye", spaces.Box(0, 255, (36, 40, 3), np.uint8)),
        ("pair", spaces.Tuple((spaces.Discrete(5), spaces.MultiBinary(3)))),
        ("mission", spaces.Text(8)),
    ]
)
ACTIONS = spaces.Box(-1, 1, (2,), np.float32)
LENGTHS = (1, 300, 33, 2, 64, 131)


def made_up(number, steps):
    rng = np.random.default_rng(number)
    obs = {
        "state": rng.normal(size=(steps + 1, 7, 45)),
        "eye": rng.integers(256, size=(steps + 1, 36, 40, 3), dtype=np.uint8),
        "pair": (rng.integers(5, size=steps + 1), rng.integers(2, size=(steps + 1, 3), dtype=np.int8)),
        "mission": np.array([f"go{number}"] * (steps + 1), object),
    }
    reward, last = rng.normal(size=steps) * 10.0 ** rng.integers(-8, 8, steps), np.arange(steps) == steps - 1
    action = rng.uniform(-1, 1, (steps, 2)).astype(np.float32)
    return Episode(obs, action, reward, last & bool(number % 2), last & (not number % 2), None, None, reward.sum())


def written_by_us(method):
    episodes = [made_up(number, steps) for number, steps in enumerate(LENGTHS)]
    return datasets.from_episodes(Sampling(SPACE, ACTIONS), episodes, ID, compression=method)


def written_by_minari(**keywords):
    names = {"actions": "action", "rewards": "reward", "terminations": "terminated", "truncations": "truncated"}
    buffers = []
    for one in (made_up(number, steps) for number, steps in enumerate(LENGTHS)):
        obs = one.obs | {"mission": one.obs["mission"].tolist()}
        buffers.append(EpisodeBuffer(observations=obs, **{name: getattr(one, ours) for name, ours in names.items()}))
    minari.create_dataset_from_buffers(ID, buffers, observation_space=SPACE, action_space=ACTIONS, **keywords)
    return datasets.load(ID)


def rewritten(**keywords):
    """Minari's files after a tool such as h5repack has laid every array of numbers out in another way."""
    path = written_by_minari(jpeg_encoding=False).path / "data" / "main_data.hdf5"
    user_block, swap = keywords.pop("userblock_size", None), keywords.pop("swap", False)
    with h5py.File(path) as old, h5py.File(path.with_name("new"), "w", userblock_size=user_block) as new:

        def copy(name, node):
            if isinstance(node, h5py.Group):
                new.create_group(name).attrs.update(node.attrs)
            elif node.dtype == object:
                old.copy(node, new, name)
            else:
                new.create_dataset(name, data=node[()], dtype=node.dtype.newbyteorder(">" if swap else "="), **keywords)

        old.visititems(copy)
    path.with_name("new").replace(path)
    return datasets.load(ID)


READ_DIRECTLY = {
    "plain": lambda: written_by_us(None),
    "auto": lambda: written_by_us("auto"),
    "gzip": lambda: written_by_us("gzip"),
    "minari's": lambda: written_by_minari(jpeg_encoding=False),
    "contiguous": rewritten,
}
WRITERS = READ_DIRECTLY | {
    "lzf": lambda: written_by_us("lzf"),
    "jpeg": lambda: written_by_minari(jpeg_encoding=True),
    "shuffled": lambda: rewritten(compression="gzip", shuffle=True),
    "tiled gzip": lambda: rewritten(compression="gzip"),
    "checksums": lambda: rewritten(fletcher32=True),
    "user block": lambda: rewritten(userblock_size=512),
    "big-endian": lambda: rewritten(swap=True),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_layout_gives_the_batches_in_memory(writer):
    dataset = WRITERS[writer]()
    steps = np.random.default_rng(0).permutation(sum(LENGTHS))
    for view in (dataset, dataset[[4, 1, 1]]):
        chosen = steps % view.total_steps
        assert_same(view.transitions(lazy=True)[chosen], view.transitions()[chosen])
    for length in (1, 5, 70):
        assert_same(dataset.windows(length, lazy=True)[steps[:40]], dataset.windows(length)[steps[:40]])


@pytest.mark.parametrize("writer", WRITERS)
def test_packing_and_unpacking_on_every_core_changes_no_bit(writer, monkeypatch):
    monkeypatch.setattr(compression, "_WORTH_THREADS", 0)
    dataset = WRITERS[writer]()
    expected = dataset.transitions()[:]
    assert_same(dataset[1].obs["state"], made_up(1, LENGTHS[1]).obs["state"].astype(dataset[1].obs["state"].dtype))
    monkeypatch.setattr(stored_episode, "_WORTH_THREADS", 0)
    assert_same(dataset.transitions()[:], expected)


@pytest.mark.parametrize("writer", READ_DIRECTLY)
def test_the_usual_layouts_are_read_without_hdf5(writer, monkeypatch):
    dataset = READ_DIRECTLY[writer]()
    readers = dataset.transitions(lazy=True), dataset.windows(4, lazy=True)
    expected = dataset.transitions()[::7], dataset.windows(4)[::7]
    monkeypatch.delattr(stored_episode, "_array")
    for reader, batch in zip(readers, expected, strict=True):
        assert_same(pickle.loads(pickle.dumps(reader))[::7], batch)


def test_every_return_to_go_has_the_bits_of_one_sum_over_its_episode():
    dataset = written_by_us(None)
    expected = np.concatenate([episode.reward[::-1].cumsum()[::-1] for episode in dataset])
    for length in (1, 16, 33):
        assert dataset.windows(length, lazy=True)[:]["returns_to_go"][:, 0].tobytes() == expected.tobytes()


def test_data_larger_than_memory_is_read_alike(monkeypatch):
    dataset = written_by_us("auto")
    expected = dataset.transitions()[::3]
    monkeypatch.setattr(mapping.system, "available_memory", lambda: 1000)
    assert_same(dataset.transitions(lazy=True)[::3], expected)


def test_a_file_that_is_cut_short_later_raises_and_does_not_kill_the_process():
    dataset = written_by_us(None)
    lazy = dataset.transitions(lazy=True)
    lazy[:]
    (file,) = (dataset.path / "data").glob("episodes-*")
    os.truncate(file, 8192)
    with pytest.raises(OSError, match=r"damaged or was not copied whole: episodes-.* is cut short"):
        lazy[:]


def test_a_damaged_compressed_chunk_is_named():
    dataset = written_by_us("gzip")
    lazy = dataset.transitions(lazy=True)
    with h5py.File(dataset.path / "data" / "main_data.hdf5") as file:
        stored = file["episode_1/observations/eye"]
        path, offset = stored.file.filename, stored.id.get_chunk_info(0).byte_offset
    with open(path, "r+b") as file:
        file.seek(offset + 100)
        file.write(b"damage")
    with pytest.raises(OSError, match="damaged or was not copied whole"):
        lazy[1]


def test_an_absurd_batch_is_refused_at_once():
    with pytest.raises(MemoryError, match="this batch needs"):
        written_by_us(None).windows(1 << 24, lazy=True)[:]
