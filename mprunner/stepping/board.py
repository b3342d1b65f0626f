"""Central inference, as a worker sees it: observations out and decisions in, through shared memory.

Both blocks have a row for every env. Variable-size items have no fixed room, and go in the messages.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from mprunner.envs.group import Group
from mprunner.policy.calling import Decision
from mprunner.shm import Block, Columns, attach

SAMPLES = 10_000  # how many of the latest latencies are kept

Answers = tuple[Block, Columns]
"""The block of actions and extras, and the columns of variable-size actions."""


class Asking(NamedTuple):
    """The groups that wait for actions: each one's first env, starting envs, and variable-size
    observations. None until the parent has named the block for questions."""

    groups: list[tuple[int, list[int], Columns]] | None


class Finished(NamedTuple):
    reports: list[Any]
    latencies: list[tuple[int, float]]  # a group's first env, and the seconds that it waited


def ask(questions: Block | None, waiting: list[tuple[Group, list[np.ndarray]]]) -> Asking:
    if questions is None:
        return Asking(None)
    board, groups = attach(questions), []
    for group, obs in waiting:
        inline = {}
        for at, column in enumerate(obs):
            if column.dtype == object:
                inline["obs", at] = column
            else:
                board["obs", at][group.span] = column
        groups.append((group.offset, list(group.starting), inline))
    return Asking(groups)


def read_answer(answers: Answers, group: Group) -> Decision:
    columns, mine = attach(answers[0]) | answers[1], group.span
    action = [columns["action", at][mine] for at in range(len(group.actions.leaves))]
    return Decision(action, {key: column[mine] for key, column in columns.items() if key[0] == "extras"})
