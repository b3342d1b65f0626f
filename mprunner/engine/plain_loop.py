"""`loop.advance` again, written out for the most common case. Tests compare the two bit for bit.

Between two calls of a network, Python runs from cold caches, and each function call costs about a
microsecond. On CartPole the general loop's calls take a sixth of a step. So here the usual path
makes none, and anything unusual goes back to the methods that the general loop uses.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np

from mprunner.engine.runner import Runner
from mprunner.engine.trajectory import Trajectory
from mprunner.envs.casting import as_reward, blame
from mprunner.envs.serial import SerialGroup
from mprunner.policy.calling import Caller
from mprunner.workers.pulse import CANCELLED, Cancelled, Pulse


def suits(runner: Runner, trajectory: Trajectory) -> bool:
    """Ordinary envs with bare arrays in and out, no stored infos, and a local policy without hidden state."""
    group = runner.group
    return (
        runner.actor is runner.local
        and runner.local.stateless_caller is not None
        and type(group) is SerialGroup
        and group.observations.plain is not None
        and group.actions.plain is not None
        and not (trajectory.wants_infos or trajectory.shifts_each_step)
        and "torch" in sys.modules
    )


Slot: TypeAlias = tuple[Any, np.ndarray, np.dtype[Any], tuple[int, ...]]
"""One tensor of the policy's output: its key in that dict or tuple, its column, and the dtype and shape of a row."""

EpisodeEnd: TypeAlias = tuple[int, int, bool, bool, np.ndarray, tuple[float, int] | None]
"""An episode that was reset: the step, the env, `terminated`, `truncated`, the last observation, and its score."""


def _slots(caller: Caller, output: Any, trajectory: Trajectory) -> list[Slot]:
    """The slots of an output like the first step's. Empty unless it is a flat dict or tuple of tensors."""
    if caller.outputs is not None:
        names: dict[Any, Any] = {at: name for at, name in enumerate(caller.outputs) if name is not None}
    else:
        names = {key: key for key in output} if type(output) is dict else {}
    columns = {key[1]: column for key, column in trajectory.optional.items()} | {"action": trajectory.action[0]}
    tensor = sys.modules["torch"].Tensor
    if set(names.values()) != columns.keys() or any(type(output[key]) is not tensor for key in names):
        return []
    return [(key, columns[name], columns[name].dtype, columns[name].shape[1:]) for key, name in names.items()]


class PlainLoop:
    """Fills one trajectory of a runner that `suits`, resetting envs as their episodes end. It may do so again."""

    def __init__(self, runner: Runner, trajectory: Trajectory, pulse: Pulse) -> None:
        group, torch = runner.group, sys.modules["torch"]
        assert isinstance(group, SerialGroup)
        self._runner, self._group, self.trajectory, self._pulse = runner, group, trajectory, pulse
        (obs,), (action,), (action_leaf,) = trajectory.obs, trajectory.action, group.actions.leaves
        self._torch = torch.Tensor, torch._C._set_grad_enabled, torch.is_grad_enabled
        self._columns = obs, obs.dtype, obs.shape[2:], action, None if action_leaf.discrete else action_leaf.rows
        self._envs = list(enumerate(group.steps))
        self._bare_slots: Sequence[Slot] = [(0, action, action.dtype, action.shape[1:])]

    def advance(self, first_step: int) -> None:
        group, trajectory, caller, envs = self._group, self.trajectory, self._runner.local.stateless_caller, self._envs
        assert caller is not None
        function, to_obs, ndarray = caller.function, caller.to_obs, np.ndarray
        tensor, set_gradients, has_gradients = self._torch
        obs_column, dtype, shape, action_column, action_rows = self._columns
        returns, lengths, monitored, max_steps = group.returns, group.lengths, group.monitored, group.rules.max_steps
        words, call_id, last = self._pulse.words, self._pulse.call_id, trajectory.steps - 1
        trajectory.begin(group.obs, group.offset, first_step)
        if group.starting:
            trajectory.mark_first(group.starting)
        add_reward = trajectory.rewards.append
        ends: list[EpisodeEnd] = []
        # Until the first output has shown otherwise, expect a bare tensor of actions.
        slots, container, size = self._bare_slots, tensor if caller.outputs is None else None, 1
        row, at, policy_seconds, had_gradients = group.obs[0], -1, 0.0, has_gradients()
        began = clock = perf_counter()
        try:
            for step in range(last + 1):
                if words[CANCELLED] >= call_id:
                    raise Cancelled
                at = -1
                set_gradients(False)
                output = function(to_obs(row.copy()))
                set_gradients(had_gradients)
                parts = (output,) if container is tensor else output
                stored = type(output) is container and len(parts) == size
                try:
                    for key, column, column_dtype, row_shape in slots if stored else ():
                        values = parts[key].numpy()
                        if values.dtype is not column_dtype or values.shape != row_shape:
                            stored = False
                            break
                        column[step] = values
                except (AttributeError, KeyError, RuntimeError, TypeError):
                    stored = False
                if not stored:
                    trajectory.filled = step
                    trajectory.add_decision(caller.read(output, len(envs)), ())
                    if step == 0 and last:
                        slots = _slots(caller, output, trajectory)
                        container, size = (type(output), len(output)) if slots else (None, 0)
                actions: Any = action_column[step] if action_rows is None else action_rows(action_column[step])
                row = obs_column[step + 1] if step != last else group.obs[0]
                policy_seconds += perf_counter() - clock
                group.torn = True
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
                    if terminated or truncated or length >= max_steps:
                        score: tuple[float, int] | None = returns[at], length
                        if info or monitored[at]:
                            score = group.score(at, info, bool(terminated or truncated))
                        final = row[at : at + 1].copy()
                        ends.append((step, at, bool(terminated), bool(truncated) or length >= max_steps, final, score))
                        group.restart(at, [row])
                clock = perf_counter()
        except Exception as error:
            blame(error, group.name if at < 0 else f"env {group.offset + at}")
            raise
        finally:
            set_gradients(had_gradients)
        effort = self._runner.effort
        effort.policy_seconds += policy_seconds
        effort.env_seconds += clock - began - policy_seconds
        self._close(ends)

    def _close(self, ends: list[EpisodeEnd]) -> None:
        """Recording the ends of episodes all at once is quicker than between the envs' steps."""
        trajectory, starting = self.trajectory, []
        for step, at, terminated, truncated, final, score in ends:
            trajectory.filled = step
            trajectory.add_end(at, terminated, truncated)
            trajectory.finals.append((step, slice(at, at + 1), [final]))
            if score is not None:
                trajectory.add_episode(at, *score)
            if step + 1 < trajectory.steps:
                trajectory.first[step + 1, at] = True
            else:
                starting.append(at)
        self._group.starting = starting
        trajectory.filled, trajectory.latest = trajectory.steps, self._group.obs
        trajectory.close()
