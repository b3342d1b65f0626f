import pytest

import mprunner


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """Minari's folder, which is also the default `root`."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


@pytest.fixture
def cartpole():
    with mprunner.MultiEpisodeRunner("CartPole-v1", envs_per_runner=2) as runner:
        yield runner
