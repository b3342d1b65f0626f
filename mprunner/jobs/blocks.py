"""The job behind `episodes`, `evaluate` and `record`: some blocks of whole episodes.

A *block* is some consecutive episodes, one in each env of a runner. It starts from its
own seeds, random streams and a fresh copy of the policy, so doing it again gives the same bits.
Block b always runs on runner `b % n_runners`, because nobody can tell whether envs are alike.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mprunner.core import outbox
from mprunner.core.collector import Collector
from mprunner.core.delivery import Delivery, Parcel
from mprunner.core.outbox import Manifest, Pieces
from mprunner.core.playout import Chunks, Playout, play_out, split_episodes
from mprunner.core.request import Request
from mprunner.core.runner import Runner
from mprunner.core.schema import Kind
from mprunner.core.snapshots import Policies
from mprunner.core.worker import PolicyAddress, Worker
from mprunner.envs import wrappers
from mprunner.envs.adapter import Totals
from mprunner.envs.serial import SerialGroup
from mprunner.jobs import promises
from mprunner.jobs.plan import Plan
from mprunner.jobs.scorecard import Details, Scorecard, Wanted
from mprunner.jobs.starts import FirstSeen, Starts
from mprunner.results import Episode
from mprunner.serialize.pickling import ByValue
from mprunner.shm import Columns
from mprunner.workers.failure import Failure
from mprunner.workers.service import LOST, Lost
from mprunner.workers.transport import Pace

JOB_SECONDS = 0.05  # episodes share a job until it takes this long, so that messages cost little
_SERIALS = itertools.count()
_JOINED_BYTES = 1 << 14  # short episodes share a lease up to this size, since one for each would cost a tenth more


class EpisodeBlock(NamedTuple):
    """One block, with all that its runner needs to play it."""

    number: int  # in the series
    label: int  # its number among the blocks of its own policy
    runner: int
    policies: tuple[PolicyAddress, ...]
    starts: Starts  # one for each env
    episodes: range  # those that are kept. Only a policy's last block can have more envs than that
    wanted: Wanted


class Played(NamedTuple):
    """The kept episodes of one block."""

    first: int  # the first episode's number in the plan
    steps: list[int]
    totals: list[Totals]  # a monitor's figures where there is one
    columns: list[tuple[int, Manifest]]  # if they are stored: of how many episodes at a time, and their columns
    details: list[Details | None]


class EpisodesReply(NamedTuple):
    """The episodes that a job has finished."""

    blocks: dict[int, Played]  # by their numbers in the series
    failure: Failure | None = None  # what the block after those raised
    seconds: float = 0.0


class _Finished(NamedTuple):
    """With `on_env_error="restart"`: one env's whole episode, which is kept while its block is played again."""

    steps: int
    totals: Totals
    pieces: Pieces | None  # if it is stored
    details: Details | None


class BlocksJob(NamedTuple):
    """The workers' half of `episodes` and `evaluate`."""

    blocks: list[EpisodeBlock]
    max_bytes: int | None  # None to store nothing, and to play whole games
    opens_call: bool
    together: bool  # whether the blocks, one for each runner, move in lock step
    serial: int  # tells a job that is sent again from a new one

    def run(self, worker: Worker) -> EpisodesReply | Lost:
        runners = [] if self.max_bytes else [worker.runner(at) for at in {one.runner for one in self.blocks}]
        with scoring(runners, self.blocks[0].wanted):
            return self._run(worker)

    def _run(self, worker: Worker) -> EpisodesReply | Lost:
        began, finished, failure = time.perf_counter(), dict[int, Played](), None
        if self.opens_call:
            worker.begin_call()
        worker.outbox.allowance = outbox.SMALL_BYTES
        if worker.salvage[0] != self.serial:
            worker.salvage = self.serial, {}
        try:
            for blocks in [self.blocks] if self.together else [[block] for block in self.blocks]:
                while (played := self._run_together(worker, blocks)) is None:
                    if self.together:  # all workers must start over, since they share the policy's noise
                        return LOST
                finished |= played
        except Exception as error:
            if not finished:
                raise
            # Timing decides which blocks share a job, so it must not decide which reach the caller.
            failure = Failure.of(error)
        return EpisodesReply(finished, failure, time.perf_counter() - began)

    def _run_together(self, worker: Worker, blocks: list[EpisodeBlock]) -> dict[int, Played] | None:
        """Play some blocks. Returns None if an env has been made anew, whose episode must be played again."""
        # For each block that has been attempted, the episodes that are finished, by their envs' places.
        salvage: dict[int, dict[int, _Finished]] = worker.salvage[1]
        with contextlib.ExitStack() as stack:
            attempts: dict[Runner, _Attempt] = {}
            for block in blocks:
                runner = worker.runner(block.runner)
                card = stack.enter_context(Scorecard(runner, block.wanted))
                _start(runner, block, card, salvage.get(block.number))
                if block.wanted.promise is not None:
                    stack.enter_context(promises.kept(worker, runner, block.policies, block.wanted.promise))
                attempts[runner] = _Attempt(worker, block, card, self.max_bytes)
            playouts = worker.act(blocks[0].policies, list(attempts), functools.partial(self._play, worker, attempts))
        pairs = zip(attempts.values(), playouts, strict=True)
        if not worker.may_remake:
            return {attempt.block.number: attempt.played(playout) for attempt, playout in pairs}
        for attempt, playout in pairs:
            attempt.keep_finished(playout, salvage.setdefault(attempt.block.number, {}))
        if any(len(salvage[block.number]) < len(block.episodes) for block in blocks):
            return None
        return {block.number: _joined(worker, block, salvage[block.number]) for block in blocks}

    def _play(self, worker: Worker, attempts: dict[Runner, _Attempt], runners: list[Runner]) -> list[Playout]:
        def film(stepped: Sequence[Runner]) -> None:
            for runner in stepped:
                attempts[runner].card.after_step()

        playouts = [Playout(one, len(attempts[one].block.episodes), None, attempts[one].card.infos) for one in runners]
        is_filmed = any(attempt.card.films for attempt in attempts.values())
        play_out(playouts, Kind.EPISODE, None, self.max_bytes, worker.heartbeat, film if is_filmed else None)
        return playouts


class _Attempt(NamedTuple):
    """One playing of a block."""

    worker: Worker
    block: EpisodeBlock
    card: Scorecard
    max_bytes: int | None

    def played(self, playout: Playout) -> Played:
        """Return the block's episodes, none of which has been lost."""
        group, envs = playout.runner.group, range(playout.wanted)
        steps, columns = playout.runner.timings.steps[: playout.wanted], []
        details: list[Details | None] = [None] * len(envs)
        if self.block.wanted.has_details():
            details = list(map(self.card.end, envs))
        totals = list(map(group.game_totals if self.max_bytes is None else group.totals, envs))
        if self.max_bytes is not None:
            chunks, last_obs = Chunks(playout.runner.schema, playout.chunks), group.episode_ends()
            count = chunks.episodes_within(min(_JOINED_BYTES, self.max_bytes // 1024))
            for first in range(0, len(steps), count):
                some = steps[first : first + count]
                columns.append((len(some), self.worker.outbox.describe(chunks.episodes(first, some, last_obs))))
        return Played(self.block.episodes.start, steps, totals, columns, details)

    def keep_finished(self, playout: Playout, kept: dict[int, _Finished]) -> None:
        """Add to `kept` the block's episodes that have just been played to their end."""
        group, steps = playout.runner.group, playout.runner.timings.steps
        chunks, last_obs = Chunks(playout.runner.schema, playout.chunks), group.episode_ends()
        totals = group.game_totals if self.max_bytes is None else group.totals
        for at in range(playout.wanted):
            if at not in kept and at not in group.lost:
                pieces = None if self.max_bytes is None else chunks.episode(at, steps[at], last_obs)
                kept[at] = _Finished(steps[at], totals(at), pieces, self.card.end(at))


@contextlib.contextmanager
def scoring(runners: list[Runner], wanted: Wanted) -> Iterator[None]:
    """Have these runners' envs play whole games for their true scores within this block."""
    with contextlib.ExitStack() as stack:
        for runner in runners:
            stack.enter_context(runner.group.scoring(wanted.statistics))
        yield


def _start(runner: Runner, block: EpisodeBlock, card: Scorecard, kept: dict[int, _Finished] | None) -> None:
    """Reset a runner's envs for a block. After an attempt that has `kept` some episodes, only the missing ones play.

    Envs whose episodes are not wanted play too. The policy and the random streams serve the whole
    batch, so otherwise an episode would depend on how many follow it. The exceptions are `others_rest`,
    and an env that would record a video of such an episode, or refuse it.
    """
    group, starts, count = runner.group, block.starts, len(block.episodes)
    group.lost.clear()
    if count < group.width and isinstance(group, SerialGroup):  # noqa: SIM102
        if block.wanted.others_rest or wrappers.reset_has_side_effects(group.envs[count:]):
            starts = starts._replace(seeds=starts.seeds[:count])
    missing = range(count) if kept is None else [at for at in range(count) if at not in kept]
    playing = range(len(starts.seeds)) if kept is None else missing
    starts.begin(runner, block.label, playing)
    if len(playing) < group.width:
        assert isinstance(group, SerialGroup)
        group.leave_all_but(playing)
    card.begin(missing, block.episodes if kept is None else [block.episodes[at] for at in missing])


def _joined(worker: Worker, block: EpisodeBlock, kept: dict[int, _Finished]) -> Played:
    steps, totals, pieces, details = zip(*(kept[at] for at in sorted(kept)), strict=True)
    columns = [(1, worker.outbox.describe(one)) for one in pieces if one is not None]
    return Played(block.episodes.start, list(steps), list(totals), columns, list(details))


class Score(NamedTuple):
    """All that is kept of an episode that is not stored."""

    seed: int  # -1 if none replays it
    total_reward: Any
    length: int
    details: Details | None


class EpisodeSeries(NamedTuple):
    """What one call of `episodes` or `evaluate` asks for.

    Each of the `policies` plays all of the plan's blocks. The parent numbers the blocks on from one policy to the next.
    """

    collector: Collector
    policies: list[Policies]
    plan: Plan
    store: bool
    wanted: list[Wanted]  # of each policy
    first_seen: FirstSeen
    blocks_each: int  # how many blocks each policy plays

    def numbers(self) -> range:
        return range(self.collector.config.block_of(self.plan.start), len(self.policies) * self.blocks_each)

    @property
    def max_bytes(self) -> int | None:
        """The most that a runner may store, or None if episodes are only scored."""
        return self.collector.ring.max_bytes if self.store else None

    def job(self, numbers: Sequence[int], opens_call: bool) -> BlocksJob:
        together = self.policies[0].central is not None
        return BlocksJob(list(map(self._block, numbers)), self.max_bytes, opens_call, together, next(_SERIALS))

    def _block(self, number: int) -> EpisodeBlock:
        plan, config = self.plan, self.collector.config
        policy, label = divmod(number, self.blocks_each)
        episodes = config.episodes_of(label)
        starts = Starts.of(plan, episodes)
        if plan.options is not None:
            starts = starts._replace(options=ByValue(starts.options, "options"))
        return EpisodeBlock(
            number=number,
            label=label,
            runner=label % config.n_runners,
            policies=self.policies[policy].addresses,
            starts=starts,
            episodes=episodes[: plan.stop - episodes.start],
            wanted=self.wanted[policy],
        )


class EpisodesRequest(Request[EpisodesReply, dict[int, Sequence[Episode | Score]]]):
    """The parent's half of jobs that play episodes. Its result has each finished block's episodes, by its number."""

    pace = Pace.OVERLAPPING
    jobs: dict[int, Any]  # by worker

    def __init__(self, series: EpisodeSeries, jobs: dict[int, Any], keep: object = None) -> None:
        super().__init__(jobs, (series.policies, keep), series.policies[0])
        self.series = series
        self._parcels: dict[int, list[Parcel]] = {}  # by block

    def blocks(self) -> dict[int, Played]:
        """Return each block that was played, by its number."""
        return {number: played for reply in self.replies.values() for number, played in reply.blocks.items()}

    def deliveries(self) -> Sequence[Delivery]:
        """Plan a lease for each episode or few short ones, so that keeping one keeps little else."""
        self._parcels = {
            number: [Parcel(worker, manifest) for _, manifest in played.columns]
            for worker, reply in self.replies.items()
            for number, played in reply.blocks.items()
        }
        return [parcel for parcels in self._parcels.values() for parcel in parcels]

    def result(self) -> dict[int, Sequence[Episode | Score]]:
        return {number: self._results_of(played, self._parcels.pop(number)) for number, played in self.blocks().items()}

    def _results_of(self, played: Played, parcels: list[Parcel]) -> Sequence[Episode | Score]:
        plan, collector = self.series.plan, self.series.collector
        numbers = range(played.first, played.first + len(played.steps))
        earlier = max(0, plan.start - played.first)  # a resumed recording has these episodes already
        if plan.repeats > 1:
            for k, details in zip(numbers[earlier:], played.details[earlier:], strict=True):
                self.series.first_seen.add(k, details and details.start)
        seeds = [None] * len(numbers) if collector.config.native else map(plan.seed, numbers)  # its envs share a seed
        if not self.series.store:
            scores = zip(seeds, played.totals, played.details, strict=True)
            return [Score(-1 if seed is None else seed, *totals, details) for seed, totals, details in scores]
        columns: list[Columns] = []
        for (count, _), parcel in zip(played.columns, parcels, strict=True):
            columns += split_episodes(parcel.columns, played.steps[len(columns) : len(columns) + count])
        fields, kind = collector.schema.fields, Kind.EPISODE
        return [
            Episode(**fields(kind, own, (steps,)), seed=seed, options=plan.options_of(k), total_reward=total)
            for k, seed, own, steps, (total, _) in zip(
                numbers, seeds, columns, played.steps, played.totals, strict=True
            )
        ][earlier:]
