import signal

import numpy as np
import psutil

from tests.workers.watching import ROOT, output_of, python


def command(name):
    return ROOT / "examples/preemptible.py", "--total-steps", 60_000, "--checkpoint", f"{name}.pt", "--curve", name


def test_a_job_whose_every_process_gets_sigterm_resumes_on_the_same_curve(tmp_path):
    output_of(*command("whole"), cwd=tmp_path)
    for _ in range(2):
        with python(*command("cut"), cwd=tmp_path) as job:
            assert "episodes" in job.stdout.readline()
            parent = psutil.Process(job.pid)
            for process in (*parent.children(), parent):
                process.send_signal(signal.SIGTERM)
            out, err = job.communicate(timeout=100)
        assert (job.returncode, err) == (75, "") and "Saved after" in out
    assert "Trained for 60,160 steps" in output_of(*command("cut"), cwd=tmp_path)
    assert (tmp_path / "cut").read_text() == (tmp_path / "whole").read_text()
    assert np.loadtxt(tmp_path / "cut", delimiter=",")[-20:, 1].mean() > 60
