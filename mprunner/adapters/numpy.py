"""What numpy says when a policy uses a batch as one observation."""

from __future__ import annotations

from mprunner.policy import hints
from mprunner.policy.adapter import FrameworkAdapter

_TEXTS: dict[type, str] = {
    IndexError: "out of bounds for axis 0",
    TypeError: "can be converted to Python scalars",
    ValueError: "is ambiguous",
}


class Numpy(FrameworkAdapter):
    def hint(self, error: Exception) -> str | None:
        return hints.BATCHES if type(error) in _TEXTS and _TEXTS[type(error)] in str(error) else None
