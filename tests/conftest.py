import os
import signal
from pathlib import Path

import numpy as np
import pytest

from mprunner.policy.tracker import Tracker

# A shell starts a background job with Ctrl-C ignored, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests run side by side, so torch's threads should sleep between operations rather than hold a core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# The graphs of `accelerate`, which tests share, and keep out of the user's own cache.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parents[1] / ".pytest_cache" / "user")


@pytest.fixture(autouse=True)
def detectors_are_checked(monkeypatch):
    """Whenever a ChangeDetector says that a policy is unchanged, a fresh serialisation must say so too."""
    is_current = Tracker.is_current

    def checked(tracker, ignored):
        if not is_current(tracker, ignored):
            return False
        if not (ignored or tracker.numbers or tracker._by_attributes):
            kept, fresh = tracker.original.serialized, tracker._serialize(tracker.original.policy)
            assert kept.structure == fresh.structure and np.array_equal(kept.weights.read(), fresh.weights.read()), (
                "the detector missed a change"
            )
        return True

    monkeypatch.setattr(Tracker, "is_current", checked)
