"""Relays: actors beside the parent, each of which makes the calls to a group of Ray workers.

A call and its reply cost the caller over a millisecond in Ray's own threads. So when a request goes to many workers,
the parent makes one call for each group, and gets one object with all of its replies.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

GROUP = 16  # workers for each relay
FEWEST = 4  # requests that are worth the detour


class Numbered(NamedTuple):
    """The arguments of a worker's `answer`."""

    number: int
    data: bytes
    shared: dict[bytes, Any]
    cancelled: int


class RelayedCall(NamedTuple):
    actor: Any
    key: bytes  # which stands for the actor
    request: Numbered
    reply: concurrent.futures.Future[Any]  # gets the reply, or else Ray's reference to it


class _RelayActor:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._actors: dict[bytes, Any] = {}

    async def ready(self) -> None:
        pass

    async def forward(self, new: dict[bytes, Any], requests: dict[bytes, tuple[Any, ...]]) -> list[Any]:
        """Call the workers, and return each one's reply or else Ray's reference to it.

        The first reply may be an error, so it waits only briefly for the others.
        """
        self._actors |= new
        refs = [self._actors[key].answer.remote(*request) for key, request in requests.items()]
        replies = [asyncio.wrap_future(ref.future()) for ref in refs]
        await asyncio.wait(replies, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(replies, timeout=self._patience)
        for reply in replies:
            reply.add_done_callback(asyncio.Future.exception)  # the parent meets it through the reference
        pairs = zip(replies, refs, strict=True)
        return [reply.result() if reply.done() and reply.exception() is None else ref for reply, ref in pairs]


class Relay:
    """The parent's end of a relay. If its actor is lost, so are the workers whose replies it was to bring."""

    def __init__(self, patience: float) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        actors: Any = ray.remote(_RelayActor).options(num_cpus=0, scheduling_strategy=here)
        self._actor = actors.remote(patience)
        self._started = self._actor.ready.remote().future()
        self._known: set[bytes] = set()  # the workers whose handles it has
        self._has_failed = False

    @property
    def is_ready(self) -> bool:
        return self._started.done() and self._started.exception() is None and not self._has_failed

    def send(self, calls: list[RelayedCall]) -> None:
        new = {one.key: one.actor for one in calls if one.key not in self._known}
        call = self._actor.forward.remote(new, {one.key: tuple(one.request) for one in calls})
        call.future().add_done_callback(functools.partial(self._on_replies, calls))

    def _on_replies(self, calls: list[RelayedCall], call: concurrent.futures.Future[list[Any]]) -> None:
        """Hand the replies to their futures. This runs on a thread of Ray's, and so must not call Ray."""
        if (error := call.exception()) is not None:
            self._has_failed = True
            for one in calls:
                one.reply.set_exception(error)
            return
        for one, reply in zip(calls, call.result(), strict=True):
            self._known.add(one.key)
            one.reply.set_result(reply)

    def close(self) -> None:
        if ray.is_initialized():
            ray.kill(self._actor)
