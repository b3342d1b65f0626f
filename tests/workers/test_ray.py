"""Ray leaves threads and handlers behind, so its cases run in an interpreter of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.timeout(400)
def test_on_a_cluster_of_two_nodes():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(HERE / "on_a_cluster.py")]
    result = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parent.parent)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_example_starts_and_ends_a_local_cluster():
    script = (
        "import psutil, runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__'); "
        "print('left:', len(psutil.wait_procs(psutil.Process().children(recursive=True), 20)[1]))"
    )
    example = HERE.parent.parent / "examples" / "ray_workers.py"
    result = subprocess.run([sys.executable, "-c", script, example], capture_output=True, text=True)
    assert "the same bits as local workers: True" in result.stdout, result.stderr
    assert "left: 0" in result.stdout
