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
from mprunner.engine.trajectory import EpisodeEnd, Trajectory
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


def advance(runner: Runner, trajectory: Trajectory, pulse: Pulse) -> None:
    """Fill a trajectory that has begun, resetting each env as its episode ends."""
    group, caller, torch = runner.group, runner.local.stateless_caller, sys.modules["torch"]
    assert isinstance(group, SerialGroup) and caller is not None
    function, to_obs, tensor, ndarray = caller.function, caller.to_obs, torch.Tensor, np.ndarray
    set_gradients, had_gradients = torch._C._set_grad_enabled, torch.is_grad_enabled()
    (obs_column,), (action_column,), (action_leaf,) = trajectory.obs, trajectory.action, group.actions.leaves
    dtype, shape, discrete = obs_column.dtype, obs_column.shape[2:], action_leaf.discrete
    returns, lengths, monitored, max_steps = group.returns, group.lengths, group.monitored, group.rules.max_steps
    envs, words, call_id, last = list(enumerate(group.steps)), pulse.words, pulse.call_id, trajectory.steps - 1
    add_reward, ends = trajectory.rewards.append, list[EpisodeEnd]()
    # Until the first output has shown otherwise, expect a bare tensor of actions.
    slots: Sequence[Slot] = [(0, action_column, action_column.dtype, action_column.shape[1:])]
    container, size = tensor if caller.outputs is None else None, 1
    row, at, policy_seconds = group.obs[0], -1, 0.0
    trajectory.mark_first(group.starting)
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
            actions: Any = action_column[step] if discrete else action_leaf.rows(action_column[step])
            row = obs_column[step + 1] if step != last else group.obs[0]
            policy_seconds += perf_counter() - clock
            group.torn = True
            for at, env_step in envs:
                obs, reward, terminated, truncated, info = env_step(actions[at])
                if type(obs) is ndarray and obs.dtype is dtype and obs.shape == shape:
                    row[at] = obs
                else:
                    group.observations.write([row], at, obs)
                    obs = row[at]
                if type(reward) is not float:
                    reward = float(reward) if type(reward) is np.float64 else as_reward(reward)
                add_reward(reward)
                returns[at] += reward
                lengths[at] = length = lengths[at] + 1
                if terminated or truncated or length >= max_steps:
                    totals = returns[at], length
                    score = group.score(at, info, bool(terminated or truncated)) if info or monitored[at] else totals
                    ends.append(
                        (step, at, bool(terminated), bool(truncated) or length >= max_steps, obs.tobytes(), score)
                    )
                    group.restart(at, [row])
            clock = perf_counter()
    except Exception as error:
        blame(error, group.name if at < 0 else f"env {group.offset + at}")
        raise
    finally:
        set_gradients(had_gradients)
    runner.effort.policy_seconds += policy_seconds
    runner.effort.env_seconds += clock - began - policy_seconds
    group.starting = trajectory.add_ends(ends)
