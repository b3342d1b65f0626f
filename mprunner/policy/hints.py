"""Notes on a policy's exception, for the two slips that most first policies make."""

from __future__ import annotations

from mprunner.errors import SpaceMismatch
from mprunner.spaces.casting import blame

BATCHES = "a policy gets a batch of observations, [envs, ...], and returns an action for each"
_NO_FORWARD = (
    "this module has no forward, so name the method that acts and its outputs, as in "
    'Policy(agent, "get_action_and_value", outputs=("action", "logprob", None, "value"))'
)
# What numpy and torch say when a batch is used as one number.
_NOT_ONE_NUMBER = ("is ambiguous", "can be converted to Python scalars", "cannot be converted to Scalar")


def blame_policy(error: Exception, name: str) -> None:
    """`blame`, for an exception that arose while the policy acted for the envs `name`."""
    blame(error, name)
    if type(error) is NotImplementedError and 'missing the required "forward"' in str(error):
        error.add_note(_NO_FORWARD)
    elif _suggests_one_observation(error):
        error.add_note(BATCHES)


def _suggests_one_observation(error: Exception) -> bool:
    if type(error) is SpaceMismatch:
        return "the policy's action: expected shape" in str(error)
    if type(error) is IndexError:
        return "out of bounds for axis 0" in str(error) or "out of bounds for dimension 0" in str(error)
    return type(error) in (TypeError, ValueError, RuntimeError) and any(text in str(error) for text in _NOT_ONE_NUMBER)
