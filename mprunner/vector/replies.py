"""`VectorStep`: one step of a vector env, as read from the shared arrays and the workers' replies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from mprunner.core.schema import DONE
from mprunner.infos.batch import InfoBatch
from mprunner.infos.rows import FINAL, IDS, ROWS, STEP, Info, RowFormat, formats_named
from mprunner.jobs.step import FINAL_OBS, StepAnswer, StepReply
from mprunner.shm import Columns
from mprunner.workers.service import decode_result

Final: TypeAlias = tuple[int, Any, Info]
"""The row, last observation and last info of an episode that was reset in the same step."""


@dataclass(slots=True)
class VectorStep:
    """A step of some envs, with a row for each. The next step overwrites the rewards, flags and infos."""

    obs: Any
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    done: np.ndarray
    infos: InfoBatch | None  # None if all are empty
    finals: Sequence[Final]
    envs: Sequence[int] = ()  # of the rows, unless they are all envs


def reset_infos(replies: list[StepAnswer], count: int) -> InfoBatch:
    """Return the infos of a reset, for all `count` envs."""
    return InfoBatch.of_pickles(count, _pickles(replies, STEP, range(count)))


def infos_of(replies: list[StepAnswer], arrays: Columns, envs: Sequence[int], slot: int = STEP) -> InfoBatch:
    """Return the infos in one slot of `envs`, for each of which `arrays` have a row."""
    formats: dict[int, RowFormat] = {}
    pickles: dict[int, bytes] = {}
    has_more = StepReply in map(type, replies)
    for reply in replies if has_more else set(replies):
        if names := reply.formats if isinstance(reply, StepReply) else reply:
            formats |= formats_named(names)
    if has_more:
        pickles = _pickles(replies, slot, envs)
    return InfoBatch(arrays[IDS][slot].tolist(), arrays[ROWS][slot], formats, pickles)


def _pickles(replies: list[StepAnswer], slot: int, envs: Sequence[int]) -> dict[int, bytes]:
    found = [item for reply in replies if type(reply) is StepReply for item in reply.infos.items()]
    return {envs.index(env): data for (own_slot, env), data in found if own_slot == slot}


def finals_of(replies: list[StepAnswer], arrays: Columns, envs: Sequence[int]) -> list[Final]:
    """Return the episodes that ended in this step and were reset."""
    done = arrays[DONE].tobytes()  # searching bytes is several times quicker than `nonzero`
    row, finals = done.find(1), list[Final]()
    if row < 0:
        return finals
    infos, pickled = None, dict[int, bytes]()
    if any(replies):
        infos = infos_of(replies, arrays, envs, FINAL)
        pickled = {env: obs for reply in replies if type(reply) is StepReply for env, obs in reply.final_obs.items()}
    while row >= 0:
        data = pickled.get(envs[row])
        obs = arrays[FINAL_OBS][row, ...].copy() if data is None else decode_result(data, "a worker")
        finals.append((row, obs, {} if infos is None else infos.info(row)))
        row = done.find(1, row + 1)
    return finals
