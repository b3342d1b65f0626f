"""What users pickle names only public modules, so that private ones may move."""

import pickle
import pickletools

import pytest

import mprunner
from mprunner import datasets, remote, replay

CLASSES = {
    mprunner: "Comparison Episode EpisodeStats Evaluation History Ragged RewardNorm Rollout RunningNorm TimeStep "
    "ClosedError EpisodeEnded MPRunnerError RingFull SpaceMismatch WorkerDied WorkerError WorkerTimeout",
    datasets: "Dataset Transitions Windows",
    remote: "RefusedError RemoteStep SendError StepData",
    replay: "Sample Sequences",
}


def modules_named_by(value):
    texts = [argument for _, argument, _ in pickletools.genops(pickle.dumps(value)) if isinstance(argument, str)]
    return {text for text in texts if text.startswith("mprunner")}


@pytest.mark.parametrize("module", CLASSES, ids=lambda module: module.__name__)
def test_a_public_class_pickles_under_its_public_name(module):
    assert modules_named_by([getattr(module, name) for name in CLASSES[module].split()]) == {module.__name__}


def test_results_of_plain_spaces_name_no_private_module():
    with mprunner.MultiEpisodeRunner("CartPole-v1", n_workers=0) as runner:
        buffer = replay.ReplayBuffer(99, runner.observation_space, runner.action_space)
        results = [runner.collect("random", 3, store=True), runner.rollout("random", 3)]
        results += [runner.fill(buffer, "random", 9), buffer.sample(2), buffer.sample_sequences(2, 2)]
        results += [*runner.episodes("random", 1), runner.evaluate({"one": "random", "two": "random"}, 2)]
    assert modules_named_by(results) == {"mprunner", "mprunner.replay"}
