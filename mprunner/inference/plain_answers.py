"""Central inference's forward pass, written out for a stateless policy with one bare array in and out.

It is to `InferenceServer` what `plain_loop` is to `loop`, and tests hold the two to the same bits. Extras lie
in the mailbox too, so that a steady step needs no note.
"""

from __future__ import annotations

import sys

import numpy as np

from mprunner.core.schema import Schema
from mprunner.inference.client import AS_BEFORE, ASKING, EXTRAS, STARTING, describe_room, views_of, write_note
from mprunner.policy.caller import Caller, Decision
from mprunner.policy.hints import blame_policy
from mprunner.policy.slots import NO_SLOTS, Slots
from mprunner.shm import Columns


def suits(caller: Caller, schema: Schema) -> bool:
    is_plain = schema.observations.plain is not None and schema.actions.plain is not None
    return is_plain and caller.initial_state is None and not caller.sources and "torch" in sys.modules


class PlainAnswers:
    """Answers all envs of a lane at once, for workers that all read every one of its notes."""

    def __init__(self, caller: Caller, arrays: Columns, name: str) -> None:
        """`arrays` are the mailbox's. `name` says in the policy's exceptions which envs these are."""
        caller.begin()
        self._caller = caller
        self._obs = arrays["obs", 0]
        self._action = arrays["action", 0]
        self._room = arrays[EXTRAS]
        self._asking, self._starting = arrays[ASKING].view(np.uint8).data, arrays[STARTING].view(np.uint8).data
        self._name, self._nobody = name, bytes(len(self._obs))
        self._slots = NO_SLOTS
        self._described: bytes | None = None  # the note that told the workers what the room holds
        self._extras: Columns = {}  # views of the room

    def answer(self) -> tuple[bytes | int, int]:
        """Write the actions into the mailbox. Returns the note for the workers, and how many envs had asked."""
        caller, asking = self._caller, self._asking.tobytes().count(1)
        if not asking:
            return AS_BEFORE, 0
        self._asking[:] = self._starting[:] = self._nobody
        try:
            output = caller.function(caller.to_batch(self._obs))
            if self._slots.store(output, 0):
                return AS_BEFORE, asking
            return self._store(output, caller.read(output, len(self._obs))), asking
        except Exception as error:
            blame_policy(error, self._name)
            raise

    def _store(self, output: object, decision: Decision) -> bytes | int:
        self._action[...] = decision.action[0]
        if sum(column.nbytes for column in decision.extras.values()) > len(self._room):
            self._described, self._slots = None, NO_SLOTS
            return write_note({0: decision.extras})
        kinds = tuple((0, key, column.shape, column.dtype) for key, column in decision.extras.items())
        before, self._described = self._described, describe_room(kinds)
        if self._described != before:
            self._extras = views_of((0,), kinds, self._room)[0]
            rows = {key: column[None] for key, column in self._extras.items()}
            self._slots = Slots.like(output, self._caller, self._action[None], rows)
        for key, column in self._extras.items():
            column[...] = decision.extras[key]
        return AS_BEFORE if self._described == before else self._described
