import os
import signal
from pathlib import Path

import numpy as np
import pytest

from mprunner import Policy
from mprunner.policy.shipping import Publisher
from mprunner.policy.structure import SerializedPolicy

# A shell starts a background job with Ctrl-C ignored, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests run side by side, so torch's threads should sleep between operations rather than hold a core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# The graphs of `accelerate`, which tests share, and keep out of the user's own cache.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parents[1] / ".pytest_cache" / "user")


@pytest.fixture(autouse=True)
def detectors_are_checked(monkeypatch):
    """Whenever a ChangeDetector says that a policy is unchanged, a fresh serialisation must say so too."""
    is_unchanged = Publisher.is_unchanged

    def checked(publisher, given):
        if not is_unchanged(publisher, given):
            return False
        policy = given if isinstance(given, Policy) else Policy(given)
        kept, fresh = publisher._serialized, SerializedPolicy(policy, as_original=publisher._as_original)
        assert kept.structure == fresh.structure and np.array_equal(kept.weights.read(), fresh.weights.read()), (
            "the detector missed a change"
        )
        return True

    monkeypatch.setattr(Publisher, "is_unchanged", checked)
