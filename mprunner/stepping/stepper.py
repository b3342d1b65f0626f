"""A runner at work: its envs, streams and recurrent state, and the ways of running the loop on them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from mprunner import seeds as seeding
from mprunner.envs.group import Group, SerialGroup
from mprunner.envs.tape import Tape
from mprunner.errors import RingFull
from mprunner.policy.agents import make_caller
from mprunner.policy.calling import Decide, Decision
from mprunner.policy.memory import Memory
from mprunner.policy.replica import Replicas, Ticket
from mprunner.shm import Columns
from mprunner.stepping import pieces
from mprunner.stepping.loop import Stepping, Times, advance
from mprunner.stepping.outbox import Pieces
from mprunner.stepping.schema import Kind, Schema, is_guessed
from mprunner.stepping.streams import Streams
from mprunner.workers.pulse import Pulse

CENTRAL = "central"
Source = Ticket | str | None
"""Where actions come from: a snapshot, `CENTRAL` for the parent's policy, or None for random ones."""

EpisodeBlock = tuple[int, list[int], list[Any], int]
"""A block's number, each env's seed and options, and how many of the episodes are wanted."""

_FIRST_CHUNK = 64
_CHUNK_BYTES = 1 << 22


class Sink(Protocol):
    """Takes the steps of a `fill`, in the worker."""

    def write(self, first_env: int, first_step: int, tape: Tape, latest: list[np.ndarray]) -> Any:
        """Store a closed tape without `next_obs`. `latest` are the observations after its last row.

        Returns what the parent must know to commit the chunk, or None.
        """


@dataclass
class Outcome:
    """What a runner has to show for a call, beyond what it wrote into shared memory."""

    parts: dict[Any, Pieces] = field(default_factory=dict)
    episodes: np.ndarray | None = None  # rows of (step, env, return, length)
    facts: Any = None


class Stepper:
    def __init__(self, group: Group, streams: Streams, replicas: Replicas, pulse: Pulse) -> None:
        self.group, self.streams = group, streams
        self.schema = Schema(group.observations, group.actions)
        self.memory, self.times = Memory(group.width), Times()
        self.taken = [0] * group.width  # steps in the last call
        self._replicas, self._pulse = replicas, pulse
        self._scratch: tuple[tuple[int, int], Tape] | None = None

    def reseed(self, seeds: Sequence[int], label: int, options: Sequence[Any]) -> None:
        """Start over as a new runner would whose envs have these seeds and whose index is `label`."""
        self.streams.reseed(stream_seed(seeds, label))
        self.group.reset(range(self.group.width), seeds, options)

    def decider(self, source: Source) -> Decide | None:
        """The policy as it was frozen, drawing from this runner's streams until `streams.take_back()`."""
        group, memory, caller = self.group, self.memory, None
        if isinstance(source, tuple):
            replica, columns = self._replicas.find(source)
            policy, generators = replica.renew(columns)
            caller = replica.caller = replica.caller or make_caller(policy, group.observations, group.actions)
            self.streams.lend(generators)
        memory.begin(caller, group.starting)
        if caller is None:
            return None if source == CENTRAL else lambda _: Decision(group.sample(), {})
        if caller.initial_state is None:
            return caller.for_batches_of(group.width)
        return lambda obs: memory.decide(caller, obs, group.starting)

    def peek(self, source: Source) -> Any:
        """The first env's action for its present observation. A recurrent state stays as it is."""
        decide = self.decider(source)
        assert decide is not None
        state = [leaf.copy() for leaf in self.memory.leaves]
        action = self.group.actions.rows(decide(self.group.obs)[0])[0]
        self.memory.leaves = state
        return action

    def rollout(self, source: Source, steps: int, kind: int, shared: Columns | None) -> Stepping[Outcome]:
        """Exactly `steps` steps, into this runner's stretch of `shared` if there is one."""
        group, decide, outcome = self.group, self.decider(source), Outcome()
        if self.memory.axes is not None:
            outcome.facts = self.memory.axes
            outcome.parts["state"] = {("state", at): [leaf.copy()] for at, leaf in enumerate(self.memory.leaves)}
        if shared is None:
            tape = self.schema.private_tape(kind, steps, group.width)
        else:
            mine = (slice(None), group.span)
            tape = self.schema.tape(kind, {key: column[mine] for key, column in shared.items() if not is_guessed(key)})
        yield from advance(group, decide, tape, True, self._pulse, self.times)
        self.taken = [steps] * group.width
        if left := pieces.of_rollout(self.schema, tape, shared is not None):
            outcome.parts["steps"] = left
        if kind == Kind.LEAN_ROLLOUT:
            outcome.parts |= pieces.instead_of_next_obs(tape, group.obs)
        outcome.episodes = _stacked(tape.episodes)
        return outcome

    def fill(self, source: Source, steps: int, sink: Sink) -> Stepping[Outcome]:
        """Exactly `steps` steps, handed to `sink` in chunks."""
        group, decide, episodes, notes, start = self.group, self.decider(source), [], [], 0
        while start < steps:
            tape = self._reused_tape(Kind.LEAN_ROLLOUT, min(steps - start, _FIRST_CHUNK))
            yield from advance(group, decide, tape, True, self._pulse, self.times)
            if (note := sink.write(group.offset, start, tape, group.obs)) is not None:
                notes.append(note)
            if (ended := _stacked(tape.episodes)) is not None:
                episodes.append(ended + np.array([start, 0, 0, 0]))
            start += tape.steps
        self.taken = [steps] * group.width
        return Outcome(episodes=_stacked(episodes), facts=notes)

    def collect(
        self, source: Source, steps: int | None, shared: Columns | None, budget: int | None, fps: float | None
    ) -> Stepping[Outcome]:
        """Up to `steps` steps or the end of each episode. `shared` is `[n_envs, steps, ...]`.

        `budget` is the most bytes to store, or None to store nothing. `fps` asks for rendering.
        """
        group, tape = self.group, None
        if shared is not None:
            columns = {key: column[group.span].swapaxes(0, 1) for key, column in shared.items() if not is_guessed(key)}
            tape = self.schema.tape(Kind.HISTORY, columns)
        render = None if fps is None else self._renderer(fps)
        tapes = yield from self._until_done(self.decider(source), Kind.HISTORY, steps, tape, budget, render)
        parts = {at: pieces.of_env(self.schema, tapes, at, n) for at, n in enumerate(self.taken) if tapes}
        return Outcome(parts, facts=(self.taken, group.done))

    def episodes(self, source: Source, block: EpisodeBlock, budget: int | None) -> Stepping[Outcome]:
        """One whole episode in each env, of which the first `wanted` are kept.

        The others are stepped too, so that the batches do not depend on how many are wanted.
        """
        group, (label, seeds, options, wanted) = self.group, block
        assert isinstance(group, SerialGroup)
        began = time.perf_counter()
        self.reseed(seeds, label, options)
        tapes = yield from self._until_done(self.decider(source), Kind.EPISODE, None, None, budget, None, wanted)
        parts = {}
        for at in range(wanted if tapes else 0):
            rows = pieces.of_env(self.schema, tapes, at, self.taken[at], group.obs)
            parts[at, "obs"] = {key: rows.pop(key) for key in list(rows) if key[0] == "obs"}
            parts[at, "steps"] = rows
        totals = [(self.taken[at], *group.totals(at)) for at in range(wanted)]
        return Outcome(parts, facts=(time.perf_counter() - began, totals))

    def _until_done(
        self,
        decide: Decide | None,
        kind: int,
        steps: int | None,
        tape: Tape | None,
        budget: int | None,
        after_step: Callable[[], None] | None,
        wanted: int | None = None,
    ) -> Stepping[list[Tape]]:
        """Step without resetting, on `tape` or else on as many chunks as it takes."""
        group, tapes, total = self.group, [], 0
        before, row_bytes = list(group.lengths), 0 if tape else self.schema.row_bytes(kind) * group.width
        while total != steps and not all(group.done[:wanted]):
            if tape is None:
                chunk = min(max(total, _FIRST_CHUNK), max(1, _CHUNK_BYTES // row_bytes))
                chunk = chunk if steps is None else min(chunk, steps - total)
                tape = self.schema.private_tape(kind, chunk, group.width) if budget else self._reused_tape(kind, chunk)
            yield from advance(group, decide, tape, False, self._pulse, self.times, after_step)
            total += tape.filled
            if budget:
                tapes.append(tape)
                if (sum(group.lengths) - sum(before)) * row_bytes > budget * group.width:
                    raise RingFull(
                        f"after {total} steps the episode no longer fits max_bytes; lower max_steps or steps"
                    )
            tape = None
        self.taken = [now - then for now, then in zip(group.lengths, before, strict=True)]
        return tapes

    def _reused_tape(self, kind: int, steps: int) -> Tape:
        if self._scratch is not None and self._scratch[0] == (kind, steps):
            self._scratch[1].clear()
        else:
            self._scratch = (kind, steps), self.schema.private_tape(kind, steps, self.group.width)
        return self._scratch[1]

    def _renderer(self, fps: float) -> Callable[[], None]:
        due = time.monotonic()

        def render() -> None:
            nonlocal due
            for at, env in enumerate(self.group.envs):
                self.group.on_env(at, env.render)
            due = max(due + 1 / fps, time.monotonic())
            time.sleep(max(0.0, due - time.monotonic()))

        return render

    def stats(self, duration: float) -> list[dict[str, Any]]:
        """Each env's statistics, for a last call that took `duration` seconds."""
        group, times = self.group, self.times
        waited = max(0.0, duration - times.env - times.policy)
        shared = {"duration": duration, "env_time": times.env, "policy_time": times.policy, "wait_time": waited}
        return [
            shared | {"steps": steps, "episode_return": total, "episode_length": length}
            for steps, (total, length) in zip(self.taken, map(group.totals, range(group.width)), strict=True)
        ]


def stream_seed(seeds: Sequence[int], label: int) -> int:
    return seeding.derive(seeds[0], label)


def _stacked(episodes: list[Any]) -> np.ndarray | None:
    if not episodes:
        return None
    return np.array(episodes, np.float64) if isinstance(episodes[0], tuple) else np.concatenate(episodes)
