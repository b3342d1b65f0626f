"""The classes that users store keep their stored names, and Python's own tools work on them."""

import copy
import dataclasses
import inspect
import io
import pkgutil
import pydoc
import typing

import pytest
import torch

import mprunner

STORED_NAMES = {
    "datasets.dataset": "Dataset",
    "datasets.transitions": "Transitions",
    "datasets.windows": "Windows",
    "envs.thread": "TimeStep",
    "errors": "ClosedError EpisodeEnded MPRunnerError RingFull SpaceMismatch WorkerDied WorkerError WorkerTimeout",
    "evaluation": "Comparison Evaluation",
    "learning.reward_norm": "RewardNorm",
    "learning.running_norm": "RunningNorm",
    "policy.calling": "Policy",
    "policy.learner": "BaseLearner",
    "remote.errors": "RefusedError SendError",
    "remote.grpc.steps": "StepData",
    "remote.zmq.protocol": "RemoteStep",
    "replay.sample": "Sample Sequences",
    "results": "Episode EpisodeStats History Rollout",
    "spaces.ragged": "Ragged",
}
"""Pickles name these modules. When one moves, give it a row in `old_names.MOVED`, and leave it as it is here."""

NAMES = [f"mprunner.{module}:{name}" for module, names in STORED_NAMES.items() for name in names.split()]


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_name_leads_to_a_class_whose_source_and_help_show(name):
    kind = pkgutil.resolve_name(name)
    assert f"class {kind.__name__}" in inspect.getsource(kind)
    assert kind.__doc__.splitlines()[0] in pydoc.render_doc(kind)


@pytest.mark.parametrize("name", [name for name in NAMES if "TimeStep" not in name])  # which leaves torch unimported
def test_its_annotations_can_be_evaluated(name):
    kind = pkgutil.resolve_name(name)
    assert typing.get_type_hints(kind).keys() >= inspect.get_annotations(kind).keys()


def test_a_result_can_be_replaced_and_copied():
    with mprunner.MultiEpisodeRunner("CartPole-v1", n_workers=0) as runner:
        batch = runner.rollout("random", 3)
    changed = copy.deepcopy(dataclasses.replace(batch, version=7))
    assert (changed.version, changed.obs.tolist()) == (7, batch.obs.tolist())


def test_a_listed_class_loads_with_weights_only_under_the_name_that_releases_stored():
    norm, file = mprunner.RunningNorm(1), io.BytesIO()
    norm.update(torch.tensor([[1.0], [3.0]]))
    torch.save(norm, file)
    assert b"mprunner.learning.running_norm\nRunningNorm" in file.getvalue()
    file.seek(0)
    with torch.serialization.safe_globals([mprunner.RunningNorm]):
        assert torch.load(file, weights_only=True).mean.tolist() == [2]
