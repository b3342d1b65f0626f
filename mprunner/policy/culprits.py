"""Names the part of a policy that cannot be pickled, or that makes it large."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from mprunner import interrupts
from mprunner.policy.calling import Policy, eager
from mprunner.policy.structure import SerializedPolicy
from mprunner.serialize import settings, walk

_BAGGAGE_BESIDE_PARAMETERS = 1 << 18
_BAGGAGE_ALONE = 1 << 24  # without a network, arrays may well be the policy itself
_MOST_NAMES = 3
_MOST_STEPS = 12


def serialized_or_explained(
    policy: Policy, purpose: str, other_ways: str, as_original: bool = False
) -> SerializedPolicy:
    """Take `policy` apart, or raise a `TypeError` that names the part which is in the way."""
    try:
        return SerializedPolicy(policy, as_original, search=settings.Search())
    except Exception as error:
        if interrupts.came_from_handler(error):
            raise
        culprit = _culprit(eager(policy).obj, lambda part: _baggage_of(part) is None, 1)
        raise TypeError(
            f"policy: expected something that can be pickled {purpose}, but {culprit} cannot be: {error}. "
            f"Leave it out with __getstate__, {other_ways}"
        ) from error


def baggage_warning(policy: Policy, serialized: SerializedPolicy) -> str | None:
    """Return a warning if `policy` carries much beside its networks' parameters."""
    parameters, baggage = serialized.parameter_bytes, serialized.baggage
    if baggage < max(1.5 * parameters, _BAGGAGE_BESIDE_PARAMETERS if parameters else _BAGGAGE_ALONE):
        return None
    culprit = _culprit(eager(policy).obj, lambda part: _baggage_of(part) or 0, 0.3 * baggage)
    return (
        f"the policy carries {baggage / 1e6:.2f} MB beside {parameters / 1e6:.2f} MB of weights, most of it in "
        f"{culprit}, and all of it is copied to the workers on each call. Leave it out with __getstate__, "
        "or pass only the network."
    )


def _baggage_of(obj: Any) -> int | None:
    """Return the bytes other than parameters that `obj` would ship, or None if it cannot be pickled."""
    with interrupts.held(but_ctrl_c=True), contextlib.suppress(Exception):
        return SerializedPolicy(obj).baggage
    return None


def _culprit(root: Any, blame: Callable[[Any], float], least: float) -> str:
    """Follow the child with the most blame, while that is at least `least`, and name the place where this ends.

    Below the first attribute it goes on only to a public one that has nearly all of that attribute's blame.
    """
    path: walk.Route = ()
    obj, seen = root, {id(root)}
    while len(path) < _MOST_STEPS and not walk.is_imported_code(obj):
        children = [(step, child) for step, child in walk.children(obj, walk.MOST_ITEMS) if id(child) not in seen]
        blames = [blame(child) for _, child in children]
        if max(blames, default=0) < least:
            break
        step, obj = children[blames.index(max(blames))]
        name, longer = walk.name_of(path), walk.name_of((*path, step))
        if name and longer != name and (longer.count(".") >= _MOST_NAMES or str(step[1]).startswith("_")):
            break
        if longer and not name:
            least = 0.9 * max(blames)
        path = (*path, step)
        seen.add(id(obj))
    name = walk.name_of(path)
    return f"its attribute {name!r}" if name else f"this {type(root).__name__}"
