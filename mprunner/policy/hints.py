"""Notes on a policy's exception, for the slips that most first policies make."""

from __future__ import annotations

from mprunner.errors import SpaceMismatch
from mprunner.policy.adapter import frameworks
from mprunner.spaces.casting import blame

BATCHES = "a policy gets a batch of observations, [envs, ...], and returns an action for each"

_NUMPYS_TEXTS: dict[type, str] = {
    IndexError: "out of bounds for axis 0",
    TypeError: "can be converted to Python scalars",
    ValueError: "is ambiguous",
}
"""What numpy says when a policy uses a batch as one observation."""


def blame_policy(error: Exception, name: str) -> None:
    """Say on `error` that it arose while the policy acted for the envs `name`, and add a hint if there is one."""
    blame(error, name)
    if type(error) is SpaceMismatch:
        hint = BATCHES if "the policy's action: expected shape" in str(error) else None
    elif type(error) in _NUMPYS_TEXTS and _NUMPYS_TEXTS[type(error)] in str(error):
        hint = BATCHES
    else:
        hint = next(filter(None, (framework.hint(error) for framework in frameworks())), None)
    if hint is not None:
        error.add_note(hint)
