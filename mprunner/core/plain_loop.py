"""`loop.advance` again, written out for the most common case. Tests compare the two bit for bit.

Between two calls of a network, Python runs from cold caches, and each function call costs about a
microsecond. On CartPole the general loop's calls take a sixth of a step. So here the usual path
makes two, and anything unusual goes back to the methods that the general loop uses.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from gymnasium.vector import AutoresetMode

from mprunner.core.runner import Runner
from mprunner.core.trajectory import Ends, Trajectory
from mprunner.envs import usual_wrappers
from mprunner.envs.serial import SerialGroup
from mprunner.inference.client import CentralActor
from mprunner.policy.caller import Caller
from mprunner.policy.hints import blame_policy
from mprunner.policy.slots import NO_SLOTS, Slots
from mprunner.spaces.casting import as_flag, as_reward
from mprunner.workers.heartbeat import CANCELLED, Cancelled, Heartbeat

if TYPE_CHECKING:
    from mprunner.acceleration.accelerator import Accelerator


_STEPS_TO_SHORTEN = 16  # fewer do not repay a look at the wrappers


def suits(runner: Runner, trajectory: Trajectory) -> bool:
    """Ordinary envs with bare arrays in and out, no stored infos or other inputs, and a stateless or central policy."""
    group, actor = runner.group, runner.actor
    if isinstance(actor, CentralActor):
        has_plain_actor = len(actor.lanes) == 1 and not actor.lane.in_callers_process
    else:
        has_plain_actor = actor is runner.local and runner.local.plain_caller is not None
    return (
        has_plain_actor
        and runner.inputs is None
        and type(group) is SerialGroup
        and True not in group.done
        and group.observations.plain is not None
        and group.actions.plain is not None
        and not (trajectory.wants_infos or trajectory.shifts_each_step)
    )


PlainDecide: TypeAlias = Callable[[np.ndarray, int, list[int]], Any]
"""Stores the decision for some observations at a step. It also gets the envs that begin an episode there.

It may return a quicker one for the rest of the call.
"""


def _deciding_locally(caller: Caller, trajectory: Trajectory) -> PlainDecide:
    function, to_batch, (action,) = caller.function, caller.to_batch, trajectory.action
    store = store_bare = Slots.for_actions(caller, action).store

    def decide(obs: np.ndarray, step: int, starting: list[int]) -> None:
        nonlocal store
        if not step:
            store = store_bare
        output = function(to_batch(obs))
        if not store(output, step):
            trajectory.filled = step
            trajectory.add_decision(caller.read(output, trajectory.width), ())
            if step == 0 and trajectory.steps > 1:
                store = Slots.like(output, caller, action, trajectory.optional).store

    return decide


def _deciding_by_graph(caller: Caller, accelerator: Accelerator, trajectory: Trajectory) -> PlainDecide:
    """A graph's answer always lies in the same arrays, so only the first of a call needs looking at."""
    (action,) = trajectory.action
    bare = Slots.for_actions(caller, action)

    def decide(obs: np.ndarray, step: int, starting: list[int]) -> PlainDecide | None:
        output, slots = accelerator(obs), bare
        if not slots.store(output, step):
            trajectory.filled = step
            trajectory.add_decision(caller.read(output, trajectory.width), ())
            slots = NO_SLOTS if step else Slots.like(output, caller, action, trajectory.optional)
        if step or trajectory.steps == 1 or not slots.store(output, step):
            return None
        return accelerator.repeating(obs, slots.sources(output))

    return decide


class PlainLoop:
    """Fills one trajectory of a runner that `suits`. It may do so again."""

    def __init__(self, runner: Runner, trajectory: Trajectory, heartbeat: Heartbeat) -> None:
        group = runner.group
        assert isinstance(group, SerialGroup)
        self._runner = runner
        self._group = group
        self.trajectory = trajectory
        self._heartbeat = heartbeat
        (obs,), (action,), (action_leaf,) = trajectory.obs, trajectory.action, group.actions.leaves
        self._columns = obs, obs.dtype, obs.shape[2:], action, None if action_leaf.discrete else action_leaf.rows
        self._envs = list(enumerate(group.steps))

    def _decider(self) -> PlainDecide:
        actor, caller = self._runner.actor, self._runner.local.plain_caller
        if isinstance(actor, CentralActor):
            return actor.plainly_into(self.trajectory)
        assert caller is not None
        decide: PlainDecide | None = caller.shortcuts.get(self)  # kept there, so that this loop keeps no weights
        if decide is None:
            accelerator = caller.binding.accelerator
            if accelerator is not None and accelerator is caller.function:
                decide = _deciding_by_graph(caller, accelerator, self.trajectory)
            else:
                decide = _deciding_locally(caller, self.trajectory)
            caller.shortcuts[self] = decide
        return decide

    def advance(self, first_step: int, resets: bool = True) -> None:
        """Unless it `resets` envs, it stops after the step that ends an episode, and leaves the trajectory open."""
        group, trajectory, decide, envs, ndarray = self._group, self.trajectory, self._decider(), self._envs, np.ndarray
        if resets and trajectory.steps >= _STEPS_TO_SHORTEN and usual_wrappers.are_unchanged():
            envs = [(at, usual_wrappers.shortened(env_step)) for at, env_step in envs]
        obs_column, dtype, shape, action_column, action_rows = self._columns
        returns, lengths, trackers, max_steps = group.returns, group.lengths, group.trackers, group.rules.max_steps
        words, call_id, last = self._heartbeat.words, self._heartbeat.call_id, trajectory.steps - 1
        trajectory.begin(group.obs, group.offset, first_step)
        add_reward, first = trajectory.rewards.append, trajectory.first
        ends, restart = Ends([], bytearray(), []), group.restart
        flags, finals, scores = ends
        row, starting, at, policy_seconds, done = group.obs[0], group.starting, -1, 0.0, group.done
        last_infos, terminated, truncated = group.last_infos, False, False
        began = clock = perf_counter()
        try:
            for step in range(last + 1):
                if words[CANCELLED] >= call_id:
                    raise Cancelled
                at = -1
                decide = decide(row, step, starting) or decide
                while starting:
                    first[step, starting.pop()] = True
                actions: Any = action_column[step] if action_rows is None else action_rows(action_column[step])
                row = obs_column[step + 1] if step != last else group.obs[0]
                policy_seconds += perf_counter() - clock
                group.needs_reset = True
                for at, env_step in envs:
                    obs, reward, terminated, truncated, info = env_step(actions[at])
                    if type(obs) is ndarray and obs.dtype is dtype and obs.shape == shape:
                        row[at] = obs
                    else:
                        group.observations.write([row], at, obs)
                    if type(reward) is not float:
                        reward = float(reward) if type(reward) is np.float64 else as_reward(reward)
                    add_reward(reward)
                    returns[at] += reward
                    lengths[at] = length = lengths[at] + 1
                    last_infos[at] = info
                    if terminated or truncated or length >= max_steps:
                        if not resets:
                            trajectory.filled, result = step, (obs, reward, terminated, truncated, info)
                            group.end_episode(
                                at, result, length >= max_steps, [row], trajectory, AutoresetMode.DISABLED
                            )
                            continue
                        if type(terminated) is not bool or type(truncated) is not bool:
                            terminated, truncated = as_flag(terminated, "terminated"), as_flag(truncated, "truncated")
                            if not (terminated or truncated or length >= max_steps):
                                continue
                        tracker = trackers[at]
                        tracker.ended(info, (returns[at], length), terminated)
                        finals += row[at].tobytes()
                        restart(at, [row])
                        flags += step, at, terminated, truncated or length >= max_steps
                        scores.append(tracker.score)
                        starting.append(at)
                clock = perf_counter()
                if not resets and True in done:
                    break
        except Exception as error:
            if at < 0:
                blame_policy(error, group.name)
            else:
                group.blame_step(error, at, terminated, truncated)
            raise
        timings = self._runner.timings
        timings.policy_seconds += policy_seconds
        timings.env_seconds += clock - began - policy_seconds
        trajectory.filled, trajectory.latest = step + 1, group.obs if step == last else [row]
        if resets:
            self._close(ends)

    def _close(self, ends: Ends) -> None:
        """Recording the ends of episodes all at once is quicker than between the envs' steps."""
        trajectory = self.trajectory
        if ends.scores:
            trajectory.add_ends(ends)
        trajectory.filled = trajectory.steps
        trajectory.close()
        trajectory.show_last_step(self._group)
