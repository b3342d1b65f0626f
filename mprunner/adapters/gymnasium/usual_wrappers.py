"""Steps through the three wrappers of `gymnasium.make` in one function call, where they take four.

Once an env has been reset and its first steps have been checked, only the time limit has anything left to do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from mprunner.envs.adapter import EnvAdapter

_KINDS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)
_IS_KNOWN = gymnasium.__version__.startswith(("1.1.", "1.2.", "1.3.", "1.4."))  # others' wrappers may do more


class UsualWrappers(EnvAdapter):
    def shortened_steps(self, steps: list[Callable[[Any], Any]]) -> list[Callable[[Any], Any]]:
        return list(map(_shortened, steps)) if _are_unchanged() else steps


def _are_unchanged() -> bool:
    """Tell whether these classes step as they are known to, and nobody has patched them."""
    files = (getattr(kind.step, "__globals__", {}).get("__name__", "") for kind in (*_KINDS, gymnasium.Wrapper))
    return _IS_KNOWN and all(name.startswith("gymnasium.") for name in files)


def _shortened(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return the same as an env's `step`, for as long as nobody outside the env has it in hand."""
    limit: Any = getattr(step, "__self__", None)
    if type(limit) is not TimeLimit or getattr(step, "__func__", None) is not TimeLimit.step:
        return step
    order: Any = limit.env
    if type(order) is not OrderEnforcing or "step" in vars(order) or not order.has_reset:
        return step
    checker: Any = order.env
    if type(checker) is not PassiveEnvChecker or "step" in vars(checker):
        return step
    if not (checker.checked_step and vars(checker).get("checked_data_reuse", True)):
        return step
    counted: Any = limit

    def short_step(action: Any) -> Any:
        obs, reward, terminated, truncated, info = checker.env.step(action)
        counted._elapsed_steps = elapsed = counted._elapsed_steps + 1
        return obs, reward, terminated, True if elapsed >= counted._max_episode_steps else truncated, info

    return short_step
