import re
import subprocess
import sys
from pathlib import Path


def test_self_play_beats_random_moves():
    script = Path(__file__).parents[2] / "examples" / "self_play.py"
    output = subprocess.run(
        [sys.executable, script, "--updates", "80"], capture_output=True, text=True, check=True
    ).stdout
    first, second = map(float, re.findall(r"[+-]\d\.\d\d", output))
    assert first + second > 0.5  # random moves score +0.3 as the first player and -0.3 as the second
