"""The soak script runs, and its checks can fail."""

import pytest

from benchmarks import soak
from mprunner import MultiEpisodeRunner
from tests.workers.watching import ROOT, output_of


def test_short_soak_passes():
    assert "| calls | rows | restarts |" in output_of("-m", "benchmarks.soak", "--minutes", 0.04, cwd=ROOT)


@pytest.mark.parametrize("field", ["obs", "action", "reward", "next_obs", "terminated", "first"])
def test_one_wrong_value_fails_the_soak(field):
    with MultiEpisodeRunner(soak.Checked, n_workers=0) as runner:
        batch = runner.rollout(soak.plain, 50)
    assert soak.check(batch) == 100
    column = getattr(batch, field).reshape(-1)
    column[-1] = not column[-1]
    with pytest.raises(AssertionError, match=f"wrong {field}"):
        soak.check(batch)
