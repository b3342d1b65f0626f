"""The spaces of a vector env, by Gymnasium's rules for `observation_mode`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from mprunner.serialize import pickling
from mprunner.spaces.codec import Codec


def check_mode(mode: Any) -> None:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, Space) for space in mode):
            raise TypeError(f"observation_mode: expected (batched space, single space), found {mode!r:.200}")
    elif not isinstance(mode, str) or mode not in ("same", "different"):
        raise ValueError(
            f"observation_mode: expected 'same', 'different' or (batched space, single space), found {mode!r:.200}"
        )


def observation_spaces(spaces: Sequence[Space[Any]], mode: Any) -> tuple[Space[Any], Space[Any]]:
    """Return the batched and the single space, from each env's."""
    if mode == "same":
        require_equal(spaces, "observation", ". If only the bounds differ, pass observation_mode='different'")
        return batch_space(spaces[0], len(spaces)), spaces[0]
    require_alike(spaces, spaces[0] if mode == "different" else mode[1], "observation")
    return (batch_differing_spaces(list(spaces)), spaces[0]) if mode == "different" else mode


def require_equal(spaces: Sequence[Space[Any]], name: str, hint: str = "") -> None:
    first = spaces[0]
    for env, space in enumerate(spaces):
        # A custom space need not define `==`.
        if space != first and pickling.dumps_reply(space) != pickling.dumps_reply(first):
            raise RuntimeError(f"env {env}: expected env 0's {name} space {first}, found {space}{hint}")


def require_alike(spaces: Sequence[Space[Any]], model: Space[Any], name: str) -> None:
    codec = Codec(model, name)
    for env, space in enumerate(spaces):
        if Codec(space, name) != codec:
            raise RuntimeError(
                f"env {env}: expected an {name} space with the shapes and dtypes of {model}, found {space}"
            )
