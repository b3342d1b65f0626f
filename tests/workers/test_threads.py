"""Workers compute on one thread, and the parent keeps its own."""

import pytest

from tests.workers.watching import environment, output_of

SCRIPT = """
import os, sys
import numpy as np
import mprunner
from tests.workers.sabotage import Thing

def threads(with_torch):
    os.environ.update(OMP_NUM_THREADS="4", MKL_NUM_THREADS="4")  # as at the top of many a script
    np.ones((500, 500)) @ np.ones((500, 500))
    if with_torch:
        import torch
        (torch.ones(500, 500) @ torch.ones(500, 500)).exp().sum()
        assert torch.get_num_threads() == 1
    return len(os.listdir("/proc/self/task"))

before = threads(False)
for method in ("fork", "spawn", "forkserver"):
    with mprunner.MultiProcWrapper([Thing], start_method=method) as wrapper:
        assert wrapper.exec_remote("run", (threads, False)) == [1], method
        if method != "forkserver":  # torch comes after the start
            assert wrapper.exec_remote("run", (threads, True)) == [1]
assert threads(False) == before
assert before > 1 or len(os.sched_getaffinity(0)) == 1
assert os.environ["OMP_NUM_THREADS"] == "4" and "torch" not in sys.modules
"""


@pytest.mark.needs_extras
def test_blas_openmp_and_torch_have_one_thread_in_workers():
    assert output_of("-c", SCRIPT, env=environment(OMP_NUM_THREADS="4", OPENBLAS_NUM_THREADS="4")) == ""
