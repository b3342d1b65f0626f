"""Checkpoints of format 1 that `tests/released` has no case for."""

from pathlib import Path

import numpy as np
import torch

from mprunner import MultiEpisodeRunner


def stored(name):
    return torch.load(Path(__file__).parent / "stored" / name, weights_only=True)


def test_a_state_stored_in_format_1_still_goes_on():
    """The file holds the state after `rollout("random", 13)` on a default runner, and what followed."""
    saved = stored("state-1.pt")
    with MultiEpisodeRunner("FrozenLake-v1", base_seed=99) as runner:
        runner.load_state_dict(saved["state"])
        assert runner.rollout("random", 40).next_obs.tolist() == saved["next_obs"]


class Stacked:
    """Has a list inside its state, which format 1 stored as one array."""

    def initial_state(self, count):
        return {"layers": [np.zeros(count, np.int64), np.ones(count, np.int64)]}

    def __call__(self, obs, state):
        steps, total = state["layers"][0] + 1, state["layers"][1] + obs + 2
        return {"action": steps % 2 * 3, "total": total, "state": {"layers": [steps, total]}}


def test_a_recurrent_state_with_a_list_inside_goes_on():
    """The file holds the state after `rollout(Stacked(), 2)` on this runner, and what followed."""
    saved = stored("state-1-list.pt")
    with MultiEpisodeRunner("FrozenLake-v1", n_runners=1, envs_per_runner=3) as runner:
        runner.load_state_dict(saved["state"])
        batch = runner.rollout(Stacked(), 5)
    assert not batch.first[0].all()
    assert batch.extras["total"].tolist() == saved["total"]
