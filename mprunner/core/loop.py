"""The one stepping loop: ask the actor, step the envs, record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import cast

from gymnasium.vector import AutoresetMode

from mprunner.core import plain_loop
from mprunner.core.runner import Runner
from mprunner.core.schema import Kind
from mprunner.core.trajectory import Trajectory
from mprunner.errors import RingFull
from mprunner.inference.client import CentralActor, WorkerLane
from mprunner.infos.log import LastValues
from mprunner.policy.actor import LegalActor, LocalActor, RandomActor
from mprunner.policy.caller import NO_INPUTS
from mprunner.workers.heartbeat import CANCELLED, Cancelled, Heartbeat

FIRST_CHUNK = 64  # steps. Each later chunk of an episode is as long as all before it
_CHUNK_BYTES = 1 << 22

AfterStep = Callable[[Sequence[Runner]], None]


def advance(
    runners: Sequence[Runner],
    trajectories: Sequence[Trajectory],
    mode: AutoresetMode,
    heartbeat: Heartbeat,
    first_step: int = 0,
    after_step: AfterStep | None = None,
) -> None:
    """Fill each runner's trajectory, or as much of it as is needed until all its envs are done.

    The runners move in lock step, and all of a lane ask before any waits for its answer. So with
    central inference a worker needs one exchange for each step and lane, however many runners it hosts.
    """
    going = list(zip(runners, trajectories, strict=True))
    if after_step is None and len(going) == 1 and plain_loop.suits(*going[0]):
        resets = mode is AutoresetMode.SAME_STEP
        plain_loop.PlainLoop(runners[0], trajectories[0], heartbeat).advance(first_step, resets)
        if resets:
            return
    else:
        for runner, trajectory in going:
            trajectory.begin(runner.group.obs, runner.group.offset, first_step, runner.group.reset_infos)
    if False in runners[0].group.done or len(going) > 1:
        _advance(going, mode, heartbeat, after_step)
    for runner, trajectory in zip(runners, trajectories, strict=True):
        trajectory.close()
        trajectory.show_last_step(runner.group)


@dataclass(slots=True)
class _Turn:
    """Runners that ask together. Only central inference has a lane."""

    lane: WorkerLane | None
    going: list[tuple[Runner, Trajectory]]

    def ask(self) -> None:
        for runner, trajectory in self.going:
            if runner.inputs is None:
                runner.actor.ask(trajectory.latest, runner.group.starting, NO_INPUTS)
            else:
                _ask_with_inputs(runner, trajectory)
        if self.lane is not None:
            self.lane.send()

    def drop_finished(self) -> None:
        self.going = [pair for pair in self.going if False in pair[0].group.done]


def _turns(going: list[tuple[Runner, Trajectory]]) -> list[_Turn]:
    first = going[0][0].actor
    if not isinstance(first, CentralActor):
        return [_Turn(None, going)]
    return [
        _Turn(lane, [pair for pair in going if cast(CentralActor, pair[0].actor).lane is lane]) for lane in first.lanes
    ]


def _advance(
    going: list[tuple[Runner, Trajectory]], mode: AutoresetMode, heartbeat: Heartbeat, after_step: AfterStep | None
) -> None:
    """With several lanes each asks again right after its step, so that the parent answers it while the next steps."""
    may_end_early, some_are_over = mode is AutoresetMode.DISABLED, False
    words, call_id, turns = heartbeat.words, heartbeat.call_id, _turns(going)
    # Other runners, or a policy in this very process, put their own random streams in place between two steps.
    shares_rng = len(going) > 1 or not isinstance(going[0][0].actor, LocalActor | RandomActor | LegalActor)
    asks_ahead, has_asked, last = len(turns) > 1 and after_step is None, False, going[0][1].steps - 1
    for step in range(going[0][1].filled, last + 1):
        if words[CANCELLED] >= call_id:
            raise Cancelled
        clock = perf_counter()
        for turn in () if has_asked else turns:
            turn.ask()
        has_asked = asks_ahead and step != last
        for turn in turns:
            if turn.lane is not None:
                turn.lane.receive()
            for runner, trajectory in turn.going:
                group, timings = runner.group, runner.timings
                decision = runner.actor.answer()
                out = trajectory.add_decision(decision, group.starting)
                if shares_rng:
                    runner.rng.activate()
                decided = perf_counter()
                timings.policy_seconds += decided - clock
                group.needs_reset = True
                group.step(decision.action, out, trajectory, mode)
                trajectory.end_step()
                clock = perf_counter()
                timings.env_seconds += clock - decided
                if may_end_early and False not in group.done:
                    some_are_over = True
            if has_asked:
                if some_are_over:
                    turn.drop_finished()
                turn.ask()
        if after_step is not None:
            after_step([runner for turn in turns for runner, _ in turn.going])
        if some_are_over:
            for turn in turns:
                turn.drop_finished()
            if not any(turn.going for turn in turns):
                break
    for turn in turns if has_asked else ():  # they have asked for nothing, but each question gets its answer
        assert turn.lane is not None
        turn.lane.receive()


def _ask_with_inputs(runner: Runner, trajectory: Trajectory) -> None:
    if trajectory.filled:
        trajectory.show_last_step(runner.group)
    inputs = runner.gather_inputs(trajectory.latest)
    trajectory.add_inputs(inputs)
    runner.actor.ask(trajectory.latest, runner.group.starting, inputs)


def chunk_length(taken: int, step_bytes: int) -> int:
    """How many more steps to make room for, in an episode that has `taken` so far."""
    return min(max(taken, FIRST_CHUNK), max(1, _CHUNK_BYTES // step_bytes))


@dataclass
class Playout:
    """A runner's way to the ends of its episodes, whose length nobody knows beforehand."""

    runner: Runner
    wanted: int  # how many of its first envs must finish
    room: Trajectory | None = None  # for all of the steps, if the caller has some
    last_values: LastValues | None = None  # gets the infos of steps that are not stored
    chunks: list[Trajectory] = field(default_factory=list)  # what has been stored

    def __post_init__(self) -> None:
        self._lengths_before = self.runner.group.episode_steps()

    def is_over(self) -> bool:
        return all(self.runner.group.done[: self.wanted])

    def steps(self) -> list[int]:
        """How many each env has taken."""
        pairs = zip(self.runner.group.episode_steps(), self._lengths_before, strict=True)
        return [now - before for now, before in pairs]

    def next_chunk(self, kind: Kind, steps: int, store: bool) -> Trajectory:
        if not store:
            return self.runner.scratch_trajectory(kind, steps, self.last_values)
        self.chunks.append(self.room or self.runner.private_trajectory(kind, steps))
        return self.chunks[-1]


def play_out(
    playouts: Sequence[Playout],
    kind: Kind,
    steps: int | None,
    max_bytes: int | None,
    heartbeat: Heartbeat,
    after_step: AfterStep | None = None,
) -> None:
    """Step without resetting, until the wanted episodes have ended or `steps` have been taken.

    `max_bytes` is the most that a runner may store, or None to store nothing.
    """
    row_bytes, width = playouts[0].runner.schema.row_bytes(kind), playouts[0].runner.group.width
    taken = 0
    while taken != steps and (going := [playout for playout in playouts if not playout.is_over()]):
        length = chunk_length(taken, row_bytes * width)
        length = length if steps is None else min(length, steps - taken)
        chunks = [playout.next_chunk(kind, length, max_bytes is not None) for playout in going]
        advance([playout.runner for playout in going], chunks, AutoresetMode.DISABLED, heartbeat, taken, after_step)
        taken += max(chunk.filled for chunk in chunks)
        if max_bytes is not None and any(sum(playout.steps()) * row_bytes > max_bytes for playout in going):
            raise RingFull(f"after {taken} steps the episode no longer fits max_bytes; lower max_steps or steps")
    for playout in playouts:
        playout.runner.timings.steps = playout.steps()
