import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def train(name, total_steps, curve):
    """Runs an example as a user would. Returns its `(step, return)` lines and what it printed."""
    command = [sys.executable, EXAMPLES / name, "--seed", "0", "--total-steps", str(total_steps), "--curve", curve]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [tuple(map(float, line.split(","))) for line in curve.read_text().splitlines()], printed


# Random actions score about 22 on CartPole and about -1200 on Pendulum, and nearly -15 on 15 bits.
@pytest.mark.parametrize(
    ("name", "total_steps", "goal"),
    [
        ("dqn.py", 16_000, 120),
        ("prioritised_dqn.py", 16_000, 120),
        ("ddpg.py", 16_000, -500),
        ("sac.py", 10_000, -500),
        ("her.py", 12_000, -11),
    ],
)
def test_learns_well_above_random(name, total_steps, goal, tmp_path):
    curve, printed = train(name, total_steps, tmp_path / "curve.csv")
    assert statistics.fmean(episode_return for _, episode_return in curve[-12:]) > goal
    assert re.fullmatch(rf"Mean return \S+ after {total_steps:,} steps", printed.splitlines()[-1])


def test_a_seed_gives_the_same_curve_on_every_run(tmp_path):
    one, other = (train("dqn.py", 2_400, tmp_path / name)[0] for name in ("one.csv", "other.csv"))
    assert one == other != []
