"""Steps past the three wrappers of `gymnasium.make`, which take a tenth of a step of CartPole.

Once an env has been reset and its first steps have been checked, only the time limit has anything left to do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from mprunner.envs.adapter import EnvAdapter, Shortcut

_KINDS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)
_IS_KNOWN = gymnasium.__version__.startswith(("1.1.", "1.2.", "1.3.", "1.4."))  # others' wrappers may do more


class UsualWrappers(EnvAdapter):
    def shortcuts(self, steps: list[Callable[[Any], Any]]) -> dict[int, Shortcut]:
        if not _are_unchanged():
            return {}
        return {at: shortcut for at, step in enumerate(steps) if (shortcut := _shortcut_for(step)) is not None}


def _are_unchanged() -> bool:
    """Tell whether these classes step as they are known to, and nobody has patched them."""
    files = (getattr(kind.step, "__globals__", {}).get("__name__", "") for kind in (*_KINDS, gymnasium.Wrapper))
    return _IS_KNOWN and all(name.startswith("gymnasium.") for name in files)


def _shortcut_for(step: Callable[[Any], Any]) -> Shortcut | None:
    limit: Any = getattr(step, "__self__", None)
    if type(limit) is not TimeLimit or getattr(step, "__func__", None) is not TimeLimit.step:
        return None
    order: Any = limit.env
    if type(order) is not OrderEnforcing or "step" in vars(order) or not order.has_reset:
        return None
    checker: Any = order.env
    if type(checker) is not PassiveEnvChecker or "step" in vars(checker):
        return None
    if not (checker.checked_step and vars(checker).get("checked_data_reuse", True)):
        return None
    return Shortcut(checker.env, (vars(limit), "_elapsed_steps", "_max_episode_steps"))
