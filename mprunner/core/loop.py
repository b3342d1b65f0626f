"""The stepping loop. Every call that collects with a policy runs it, whatever the spaces, inputs and actor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter

from gymnasium.vector import AutoresetMode

from mprunner.core.runner import Runner
from mprunner.core.trajectory import Trajectory
from mprunner.workers.heartbeat import CANCELLED, Cancelled, Heartbeat


def advance(
    runners: Sequence[Runner],
    trajectories: Sequence[Trajectory],
    mode: AutoresetMode,
    heartbeat: Heartbeat,
    first_step: int = 0,
    is_over: Callable[[int], bool] | None = None,
) -> None:
    """Fill each runner's trajectory, or stop after the first step `t` for which `is_over(t)`.

    There is one runner, unless they ask a central server. Those move in lock step, so that one message to the
    server asks for all of them. `first_step` says where the trajectories lie in their call.
    """
    turns = [runner.bind(trajectory, mode, first_step) for runner, trajectory in zip(runners, trajectories)]  # noqa: B905
    words, call_id, clock = heartbeat.words, heartbeat.call_id, perf_counter()
    for t in range(trajectories[0].steps):
        if words[CANCELLED] >= call_id:
            raise Cancelled
        for act, step, timings in turns:
            act(t)  # reads obs[t] and inputs[t], and writes action[t] and extras[t]
            acted = perf_counter()
            timings.policy_seconds += acted - clock
            step(t)  # reads action[t], and writes obs[t + 1], reward[t], the flags and the infos
            clock = perf_counter()
            timings.env_seconds += clock - acted
        if is_over is not None and is_over(t):
            break
    for runner, trajectory in zip(runners, trajectories):  # noqa: B905
        runner.unbind(trajectory)
