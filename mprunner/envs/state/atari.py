"""The Arcade Learning Environment, whose own state lacks the last action, which sticky actions repeat."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Iterator
from typing import Any

from mprunner.envs.state.mujoco import Later
from mprunner.envs.state.objects import Unsaveable

ENV, EMULATOR = ("ale_py.env", "AtariEnv"), ("ale_py", "ALEInterface")
_CHANCE_OF_MISSING = 1e-12  # that an action sticks for more frames than are played here
_MOST_FRAMES = 3000
_NOOP = 0


def recipe_of(env: Any) -> dict[str, Any]:
    """The arguments that make an `AtariEnv` with the same emulator."""
    return {name: value for name, value in env._ezpickle_kwargs.items() if name != "render_mode"}


def capture(env: Any) -> tuple[Any, int]:
    """The emulator's state, and an action that does what the last one does for as long as that sticks.

    Nothing can read the last action. So this plays on a few frames, and then tries which action,
    if it were the last, would give the same frames. The emulator ends up with that one.
    """
    ale = env.ale
    state = ale.cloneState(include_rng=True)
    if not _frames(ale):
        return state, _NOOP
    if env.continuous:
        raise Unsaveable("AtariEnv cannot tell the strength of a continuous action that sticks")
    expected = list(_playing_on(ale))
    for action in (one.value for one in ale.getLegalActionSet()):
        restore(ale, state, action)
        if all(found == wanted for found, wanted in zip(_playing_on(ale), expected, strict=True)):
            restore(ale, state, action)
            return state, action
    restore(ale, state, _NOOP)
    raise Unsaveable("AtariEnv's last action, which may stick, is none of the legal ones")


def _frames(ale: Any) -> int:
    """After how many an action has all but surely taken over."""
    chance = ale.getFloat("repeat_action_probability")
    return min(_MOST_FRAMES, math.ceil(math.log(_CHANCE_OF_MISSING, chance))) if 0 < chance < 1 else 0


def _playing_on(ale: Any) -> Iterator[bytes]:
    for _ in range(_frames(ale)):
        ale.act(_NOOP)
        yield ale.cloneState().serialize()


def restore(ale: Any, state: Any, last_action: int) -> None:
    for _ in range(_frames(ale)):
        ale.act(last_action)
    ale.restoreState(state)


def load_emulator(later: Later, present: Any, recipe: dict[str, Any], state: Any, last_action: int) -> Any:
    """`present` is what the env that is loaded into has in place of the emulator's `AtariEnv`."""
    kind = getattr(importlib.import_module(ENV[0]), ENV[1])
    env = present if isinstance(present, kind) and recipe_of(present) == recipe else kind(**recipe)
    later(functools.partial(restore, env.ale, state, last_action))
    return env.ale
