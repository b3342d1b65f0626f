"""The job behind `ordered=False`: a worker draws episodes for its free envs, for as long as one job should last.

A *relay* begins as a block does, from its own seeds, random streams and a fresh copy of the policy. An env whose
episode ends takes the next one, while any other env of the batch is still playing. So with one env, each episode is a
relay of its own, and has the bits that its block would.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mprunner.core import outbox
from mprunner.core.playout import Chunks, Playout, play_out
from mprunner.core.runner import Runner
from mprunner.core.schema import Kind
from mprunner.core.trajectory import Trajectory
from mprunner.core.worker import PolicyAddress, Worker
from mprunner.envs.serial import SerialGroup
from mprunner.jobs import promises
from mprunner.jobs.blocks import JOB_SECONDS, EpisodesReply, Played, scoring
from mprunner.jobs.plan import Plan
from mprunner.jobs.scorecard import Scorecard, Wanted
from mprunner.jobs.starts import Starts
from mprunner.workers.tickets import TicketAddress, Tickets

_RELAY_EPISODES = 16  # a relay's length in its longest episodes, so that its batch's emptying at the end costs little
_JOB_BYTES = 1 << 26


class RefillJob(NamedTuple):
    """The workers' half of `ordered=False`. A ticket is an episode's number in the plan."""

    tickets: TicketAddress
    policies: tuple[PolicyAddress, ...]
    plan: Any  # a `Plan`, by value
    max_bytes: int | None  # as in `BlocksJob`
    wanted: Wanted
    opens_call: bool

    def run(self, worker: Worker) -> EpisodesReply:
        """Return each episode that was played, by its ticket."""
        if self.opens_call:
            worker.begin_call()
        worker.outbox.allowance = outbox.SMALL_BYTES
        runner = max(worker.runners, key=lambda one: one.group.width)  # the others could only take turns with it
        with scoring([] if self.max_bytes else [runner], self.wanted), Scorecard(runner, self.wanted) as card:
            return EpisodesReply(_Shift(self, worker, runner, card).play())


class _Shift:
    """One run of a `RefillJob`: its relays, and how much more it may draw."""

    def __init__(self, job: RefillJob, worker: Worker, runner: Runner, card: Scorecard) -> None:
        self.job, self.worker, self.runner, self.card = job, worker, runner, card
        self.plan: Plan = job.plan
        self.tickets = Tickets(job.tickets)
        self.played: dict[int, Played] = {}
        self.steps = 0  # of the whole batch
        self._deadline = time.perf_counter() + JOB_SECONDS

    def may_draw(self, runs_short: bool = False) -> bool:
        """Tell whether to begin another episode. `runs_short` says that a relay has not yet paid for its end."""
        if (max_bytes := self.job.max_bytes) is not None:
            step_bytes = self.runner.schema.row_bytes(Kind.EPISODE) * self.runner.group.width
            if self.steps * step_bytes > min(_JOB_BYTES, max_bytes // 16):
                return False
        return runs_short or time.perf_counter() < self._deadline

    def play(self) -> dict[int, Played]:
        runner, policies, stop = self.runner, self.job.policies, self.plan.stop
        while (first := self.tickets.take(stop, self.may_draw())) is not None:
            numbers = [first]
            while len(numbers) < runner.group.width and (number := self.tickets.take(stop, True)) is not None:
                numbers.append(number)
            envs = range(len(numbers))
            Starts.of(self.plan, numbers).begin(runner, first, envs)
            assert isinstance(runner.group, SerialGroup)
            runner.group.leave_all_but(envs)
            runner.group.lost.clear()
            self.card.begin(envs, numbers)
            with promises.kept(self.worker, runner, policies, self.job.wanted.promise):
                self.worker.act(policies, [runner], functools.partial(self._relay, numbers))
        return self.played

    def _relay(self, numbers: list[int], _: list[Runner]) -> list[None]:
        relay = _Relay(self, numbers)
        play_out([relay], Kind.EPISODE, None, self.job.max_bytes, self.worker.heartbeat, relay.after_step)
        relay.store_ended()
        return [None]


class _Ended(NamedTuple):
    """An episode whose rows lie in a chunk that is not closed yet."""

    played: Played
    at: int
    start: int  # in the shift's steps
    last_obs: list[np.ndarray]


class _Relay(Playout):
    """A playout whose free envs take more episodes."""

    _chunk: Trajectory  # the present one

    def __init__(self, shift: _Shift, numbers: list[int]) -> None:
        super().__init__(shift.runner, shift.runner.group.width, info_summary=shift.card.infos)
        self._shift = shift
        self._playing = {at: (number, shift.steps) for at, number in enumerate(numbers)}  # with its first step
        self._ended: list[_Ended] = []
        self._began = self._chunks_began = shift.steps
        self._longest = 0

    def next_chunk(self, kind: Kind, steps: int, store: bool) -> Trajectory:
        self.store_ended()
        self._chunk = super().next_chunk(kind, steps, store)
        return self._chunk

    def after_step(self, _: Sequence[Runner]) -> None:
        self._shift.steps += 1
        if self._shift.card.films:
            self._shift.card.after_step()
        done = self.runner.group.done
        if done.count(False) < len(self._playing):
            for at in [at for at in self._playing if done[at]]:
                self._end(at)
            if self._playing:
                self._refill()

    def _end(self, at: int) -> None:
        shift, group, (number, start) = self._shift, self.runner.group, self._playing.pop(at)
        details, steps = shift.card.end(at), shift.steps - start
        self._longest = max(self._longest, steps)
        if at in group.lost:
            group.lost.remove(at)
            shift.tickets.put_back(number)
        elif shift.job.max_bytes is None:
            shift.played[number] = Played(number, [steps], [group.game_totals(at)], [], [details])
        else:
            played = shift.played[number] = Played(number, [steps], [group.totals(at)], [], [details])
            self._ended.append(_Ended(played, at, start, [column[at : at + 1].copy() for column in self._chunk.latest]))

    def _refill(self) -> None:
        shift, group = self._shift, self.runner.group
        longest = max(self._longest, shift.steps - min(start for _, start in self._playing.values()))
        may_draw, taken = shift.may_draw(shift.steps - self._began < _RELAY_EPISODES * longest), {}
        for at, done in enumerate(group.done):
            if done:
                if (number := shift.tickets.take(shift.plan.stop, may_draw)) is None:
                    break
                taken[at], self._playing[at] = number, (number, shift.steps)
        if taken:
            envs, numbers = list(taken), list(taken.values())
            Starts.of(shift.plan, numbers).refill(self.runner, envs)
            if self._chunk.latest is not group.obs:  # large observations lie in the chunk's next row
                for rows, fresh in zip(self._chunk.latest, group.obs, strict=True):
                    rows[envs] = fresh[envs]
            shift.card.begin(envs, numbers)

    def store_ended(self) -> None:
        """Describe the columns of the episodes that have ended, and drop the chunks that no other episode needs."""
        if not self._ended:
            return
        chunks, describe = Chunks(self.runner.schema, self.chunks.copy()), self._shift.worker.outbox.describe
        for played, at, start, last_obs in self._ended:
            pieces = chunks.episode_from(start - self._chunks_began, at, played.steps[0], last_obs)
            played.columns.append((1, describe(pieces)))
        self._ended.clear()
        needed = min((start for _, start in self._playing.values()), default=self._chunks_began)
        while self._chunks_began + self.chunks[0].filled <= needed and len(self.chunks) > 1:
            self._chunks_began += self.chunks.pop(0).filled
