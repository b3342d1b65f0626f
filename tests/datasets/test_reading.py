import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from mprunner import MultiEpisodeRunner, datasets
from mprunner.datasets import transitions
from tests.datasets.helpers import ID, NO_SPEC, Sampling
from tests.envs import Counting, cycle

pytestmark = pytest.mark.filterwarnings(NO_SPEC, "ignore::UserWarning:minari")


@pytest.fixture
def counted():
    """Episodes of 3 and 4 steps."""
    with MultiEpisodeRunner(Counting, info_keys=["t"]) as runner:
        policy = lambda obs: {"action": cycle(obs), "step": obs[:, 2]}  # noqa: E731
        return datasets.record(runner, policy, ID, episodes=2, seed=[0, 1])


def test_arrays_have_d4rl_names_and_never_cross_episodes(counted):
    arrays = counted.arrays()
    assert arrays["observations"][:, 2].tolist() == arrays["extras/step"].tolist() == [0, 1, 2, 0, 1, 2, 3]
    assert arrays["next_observations"][:, 2].tolist() == arrays["infos/t"].tolist() == [1, 2, 3, 1, 2, 3, 4]
    assert arrays["actions"].tolist() == [0, 1, 2, 1, 2, 0, 1]
    assert arrays["rewards"].tolist() == [1, 2, 3, 1.1, 2.1, 3.1, 4.1]
    assert arrays["terminals"].nonzero()[0].tolist() == [2, 6]
    assert not arrays["timeouts"].any()
    assert counted.arrays([1])["actions"].tolist() == [1, 2, 0, 1]


@pytest.mark.parametrize("workers", [0, 1])
def test_transitions_feed_a_data_loader(counted, workers):
    steps = pickle.loads(pickle.dumps(counted.transitions()))
    (batch,) = torch.utils.data.DataLoader(steps, batch_size=8, shuffle=True, num_workers=workers)
    assert sorted(batch["reward"].tolist()) == [1, 1.1, 2, 2.1, 3, 3.1, 4.1]
    assert torch.equal(batch["next_obs"][:, 2], batch["obs"][:, 2] + 1)
    assert torch.equal(batch["next_obs"][:, 3].long(), batch["action"])
    assert torch.equal(batch["extras"]["step"], batch["obs"][:, 2])
    assert steps[np.array([2, -1])]["terminated"].all()
    assert len(list(steps)) == 7


def test_nested_observations_and_text_collate():
    space = spaces.Dict(word=spaces.Text(3), pair=spaces.Tuple((spaces.Discrete(3), spaces.Box(0, 1, (2,)))))
    with MultiEpisodeRunner(lambda: Sampling(space)) as runner:
        dataset = datasets.record(runner, "random", ID, episodes=2)
    batch = next(iter(torch.utils.data.DataLoader(dataset.transitions(), batch_size=4)))
    assert batch["next_obs"]["word"] == dataset[0].obs["word"][1:].tolist()
    assert batch["obs"]["pair"][1].shape == (4, 2)


def test_arrays_hold_infos_that_differ_between_episodes():
    class Varying(Sampling):
        def reset(self, *, seed=None, options=None):
            self.infos = [options or {}] * 4
            return super().reset(seed=seed)

    options = [{}, {"x": 1, "y": np.ones(1)}, {"x": 0.5, "y": np.ones(2)}]
    with MultiEpisodeRunner(Varying, info_keys=["x", "y"]) as runner:
        arrays = datasets.record(runner, "random", ID, episodes=3, options=options).arrays()
    assert arrays["infos/x"][::4].tolist() == [0, 1, 0.5]
    assert arrays["infos/_x"][::4].tolist() == [False, True, True]
    assert [len(value) for value in arrays["infos/y"][4::4]] == [1, 2]


def test_reads_a_dataset_that_minari_wrote_with_jpeg_frames():
    frames = np.full((3, 32, 32, 3), 128, np.uint8)
    episode = EpisodeBuffer(
        seed=7,
        options={"level": 2},
        observations={"image": frames, "text": ["a", "ß", "c"]},
        actions=[0, 1],
        rewards=[0.5, 2.0],
        terminations=[False, True],
        truncations=[False, False],
        infos={"lives": np.array([3, 2, 1])},
    )
    space = spaces.Dict(image=spaces.Box(0, 255, (32, 32, 3), np.uint8), text=spaces.Text(2))
    minari.create_dataset_from_buffers(ID, [episode], observation_space=space, action_space=spaces.Discrete(2))
    dataset = datasets.load(ID)
    (read,) = dataset.episodes()
    assert (read.seed, read.options, dataset.returns.tolist()) == (7, {"level": 2}, [2.5])
    np.testing.assert_array_equal(read.obs["image"], frames)
    arrays = dataset.arrays()
    assert arrays["next_observations"]["text"].tolist() == ["ß", "c"]
    assert arrays["infos/lives"].tolist() == [2, 1]


def test_what_is_missing_damaged_or_too_large_is_named(counted, monkeypatch):
    with pytest.raises(FileNotFoundError, match="Close ids: test/data-v0"):
        datasets.load("test/dta-v0")
    with pytest.raises(IndexError, match="episode: expected an index from 0 to 1, found 2"):
        counted[2]
    monkeypatch.setattr(transitions, "available_memory", lambda: 10)
    with pytest.raises(MemoryError, match="indices of fewer"):
        counted.arrays()
    next((counted.path / "data").glob("episodes-*")).unlink()
    with pytest.raises(OSError, match="not copied whole"):
        counted[0]
    (counted.path / "data" / "metadata.json").write_text("{")
    with pytest.raises(ValueError, match="not a readable Minari dataset"):
        datasets.load(ID)


def test_without_the_extra_the_install_command_is_given():
    script = "import sys; sys.modules['minari'] = None; import mprunner.datasets"
    assert (
        'pip install ".[datasets]"'
        in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr.decode()
    )


def test_the_offline_example_clones_its_expert(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["offline.py", "--episodes", "16"])
    threads = torch.get_num_threads()
    try:
        comparison = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "offline.py"))["main"]()
    finally:
        torch.set_num_threads(threads)
    assert comparison["expert"].mean == 500
    assert comparison["clone"].mean > 475
