"""The one stepping loop."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeAlias, TypeVar

import numpy as np

from mprunner.envs.group import Group
from mprunner.envs.tape import Tape
from mprunner.policy.calling import Decide, Decision
from mprunner.workers.pulse import CANCELLED, Cancelled, Pulse

T = TypeVar("T")
Stepping: TypeAlias = Generator[list[np.ndarray], Decision, T]
"""Work that yields observations whenever it needs the parent's policy, and returns a `T`."""


@dataclass
class Times:
    """Seconds of the last call."""

    env: float = 0.0
    policy: float = 0.0


def advance(
    group: Group,
    decide: Decide | None,
    tape: Tape,
    autoreset: bool,
    pulse: Pulse,
    times: Times,
    after_step: Callable[[], None] | None = None,
) -> Stepping[None]:
    """Fill `tape`, or stop early once every env is done. With `decide=None`, yield for each decision."""
    obs = [column[0] for column in tape.obs]
    _copy(group.obs, obs)
    only_obs, only_action = (columns[0] if len(columns) == 1 else None for columns in (tape.obs, tape.action))
    last, words, clock = tape.steps - 1, pulse.words, perf_counter()
    for step in range(tape.steps):
        if words[CANCELLED] >= pulse.call_id:
            raise Cancelled
        try:
            action, extras, _ = decide(obs) if decide is not None else (yield obs)
        except Exception as error:
            group.blame(error)
            raise
        if only_action is not None:
            only_action[step] = action[0]
        else:
            _copy(action, [column[step] for column in tape.action])
        if extras or tape.optional:
            tape.add_extras(step, extras)
        decided = perf_counter()
        if step == last:
            obs = group.obs
        else:
            obs = [only_obs[step + 1]] if only_obs is not None else [column[step + 1] for column in tape.obs]
        going = group.step(action, tape, step, obs, autoreset)
        if tape.shifts_each_step and step != last:
            _copy(obs, [column[step] for column in tape.next_obs])
        times.policy += decided - clock
        clock = perf_counter()
        times.env += clock - decided
        if after_step is not None:
            after_step()
            clock = perf_counter()
        if not going:
            break
    tape.filled = step + 1
    tape.close(group.obs, group.rules.info_paths)


def _copy(sources: list[np.ndarray], targets: list[np.ndarray]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target[...] = source


def resume(work: Stepping[Any], decision: Decision | None = None) -> tuple[bool, Any]:
    """Run `work` on: `(True, its result)`, or `(False, the observations to decide on)`."""
    try:
        return False, work.send(decision)  # type: ignore[arg-type]
    except StopIteration as finished:
        return True, finished.value
    except RuntimeError as error:
        if not (isinstance(error.__cause__, StopIteration) and str(error) == "generator raised StopIteration"):
            raise
        raise error.__cause__ from None  # user code raised it, and it keeps its type
