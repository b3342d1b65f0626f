"""The parent's side of a vector env, whichever interface it wears.

    step:   lease ──► one request per worker: the block's name, its rows, the actions' bytes
    finish: observations, in the lease ◄── one reply per worker: rewards, ends, infos

Only observations are leased, so a caller who keeps rewards or infos holds no shared memory.
Steps that follow one another take a `lane` in place of the pool's sockets.
`send` makes one request per env instead, so that each env is reported as soon as it has stepped.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from mprunner import arguments, seeds
from mprunner.calls.assembly import Assembly, Part
from mprunner.envs.spaces import Codec
from mprunner.errors import EpisodeEnded
from mprunner.pickling import ByValue
from mprunner.ragged import Ragged
from mprunner.shm import Columns, Layout, Lease, Ring
from mprunner.vector import actions, infos, system
from mprunner.vector.blueprint import Blueprint
from mprunner.vector.host import OBS, Reply
from mprunner.vector.items import Items
from mprunner.vector.lane import Lane, Lanes
from mprunner.workers.pool import Call, Pool
from mprunner.workers.session import Session, worker_names


@dataclass(slots=True)
class Request:
    """A step or reset of consecutive envs, whose observations go to `lease` from `row` on."""

    envs: range
    lease: Lease
    row: int
    message: tuple[Any, ...]
    call: Call


Work: TypeAlias = tuple[Lease, list[Request], list[Lane]]
"""A step or reset of all envs, on its way as requests or else through lanes."""

Batch: TypeAlias = tuple[Any, np.ndarray, np.ndarray, np.ndarray, list[tuple[int, infos.Packed]], list[infos.Final]]
"""Observations, rewards (none after a reset), `terminated`, `truncated`, infos, and the episodes that were reset."""


class Engine:
    """Starts the workers. `spaces` has each env's observation and action space, which must be laid out alike."""

    def __init__(self, blueprint: Blueprint, max_bytes: int | None) -> None:
        limit = None if max_bytes is None else arguments.integer("max_bytes", max_bytes)
        self.blueprint, self.count = blueprint, len(blueprint.sources)
        self.session = Session(blueprint.options, worker_names("env", blueprint.shares), blueprint.recipe)
        self.sent: dict[int, Request] = {}
        self._ring = Ring(self.session.catalog, limit)
        self._sound = False  # whether every env is known to stand where it was last reported
        self._ended: set[int] = set()
        options = blueprint.options
        self._notes_ends = blueprint.mode is AutoresetMode.DISABLED or options.max_restarts > 0
        # A worker's replacement would know nothing of a request that was taken from a lane.
        self._direct = options.n_workers > 0 and not options.max_restarts and system.has_semaphores()
        self._lanes = Lanes(self.session.catalog, options.n_workers)
        self._last: dict[int, tuple[list[Any], int]] = {}  # with restarts: a copy of each env's batch, and its row
        self.session.start("mprunner.vector.host")
        try:
            with self.session as pool:
                self.spaces = [pair for worker in pool.ask_all("describe") for pair in worker]
            self.observations, self._actions = Codec(self.spaces[0][0], "obs"), Codec(self.spaces[0][1], "action")
        except BaseException:
            self.close(quickly=True)
            raise
        self._layout = Layout(self.observations.specs(OBS, (self.count,)))

    @property
    def pids(self) -> list[int]:
        return [] if self.session.pool is None else self.session.pool.pids

    @property
    def restarts(self) -> int:
        return 0 if self.session.pool is None else self.session.pool.restarts

    def close(self, quickly: bool = False) -> None:
        try:
            self._lanes.release()
            self.session.abort() if quickly else self.session.stop()
        finally:
            self.sent, self._last = {}, {}
            self._ring.close()

    def reset(self, wanted: Mapping[int, dict[str, Any]]) -> Work:
        """Start to reset the envs in `wanted`, each with its keywords. A reset of all drops what is in flight."""
        pickles = {env: ByValue(kwargs, "options").data for env, kwargs in wanted.items()}
        given = {env: kwargs["seed"] for env, kwargs in wanted.items() if kwargs.get("seed") is not None}
        with self.session as pool:
            if len(wanted) < self.count:
                self._require_sound()
            lease = self._ring.lease(self._layout)
            self._sound, self.sent, requests = False, {}, []
            pool.cancel()
            self._lanes.close()
            self.blueprint.seeds |= given
            self._ended.difference_update(wanted)
            for share in self.blueprint.shares:
                seed = seeds.derive(*(given[env] for env in share)) if all(env in given for env in share) else None
                where = lease.block, share.start, share.start, len(share)
                requests.append(self._submit(pool, lease, "reset", *where, [pickles.get(env) for env in share], seed))
            return lease, requests, []

    def step(self, batch: Any, direct: bool = True) -> Work:
        """Start to step every env. Without `direct` it takes no lanes, so that `has_answered` can tell."""
        with self.session as pool:
            if self._ended or not self._sound:
                self._require_steppable(range(self.count))
            shares = self.blueprint.shares
            packed, lease = actions.pack(self._actions, batch, shares), self._ring.lease(self._layout)
            block, self._sound = lease.block, False
            asked = [(block, share.start, share.start, len(share), packed[at]) for at, share in enumerate(shares)]
            if not (direct and self._direct):
                self._lanes.close()
            elif lanes := self._lanes.ask(pool, asked, lease):
                return lease, [], lanes
            return lease, [self._submit(pool, lease, "step", *args) for args in asked], []

    def _submit(self, pool: Pool, lease: Lease, *message: Any) -> Request:
        _, _, row, first, count, *_ = message
        call = pool.submit(self.blueprint.homes[first], *message, keep=lease)
        return Request(range(first, first + count), lease, row, message, call)

    def has_answered(self, calls: Sequence[Call], timeout: float) -> bool:
        with self.session as pool:
            return len(pool.ready(calls, len(calls), timeout)) == len(calls)

    def finish(self, work: Work) -> Batch:
        """The outcome of `step` or `reset`."""
        lease, requests, lanes = work
        with self.session as pool:
            replies = [lane.reply(lanes) for lane in lanes] if lanes else self._replies(pool, requests)
            batch = self._gather(pool, self.blueprint.shares, replies, lease.columns, self.count)
            self._sound = True
            return batch

    def send(self, batch: Any, envs: list[int]) -> None:
        """Start to step `envs`, none of which is in `sent`."""
        with self.session as pool:
            self._require_steppable(envs)
            packed = actions.pack(self._actions, batch, [range(row, row + 1) for row in range(len(envs))])
            lease = self._ring.lease(Layout(self.observations.specs(OBS, (len(envs),))))
            self._sound = False
            self._lanes.close()
            for row, env in enumerate(envs):
                self.sent[env] = self._submit(pool, lease, "step", lease.block, row, env, 1, packed[row])
            self._sound = True

    def recv(self, least: int, timeout: float | None) -> tuple[list[int], Batch] | None:
        """All envs of `sent` that have stepped, once there are `least`. None after `timeout`."""
        with self.session as pool:
            self._require_sound()
            sent, self.sent, self._sound = self.sent, {}, False
            calls = [request.call for request in sent.values()]
            before, done = 0, len(pool.ready(calls, least, timeout))
            while before < done < len(calls):  # replies that came while the caller was busy
                before, done = done, len(pool.ready(calls, len(calls), 0))
            envs = sorted(env for env, request in sent.items() if request.call.done) if done >= least else []
            batch = self._gather_sent(pool, [sent.pop(env) for env in envs]) if envs else None
            self.sent, self._sound = sent, True
            return None if batch is None else (envs, batch)

    def _gather_sent(self, pool: Pool, requests: list[Request]) -> Batch:
        replies, keys = self._replies(pool, requests), requests[0].lease.columns
        columns = {key: np.stack([request.lease.columns[key][request.row] for request in requests]) for key in keys}
        return self._gather(pool, [request.envs for request in requests], replies, columns, len(requests))

    def _require_sound(self) -> None:
        if not self._sound:
            raise ResetNeeded("call reset() for all envs first: at the start, and after a call that failed")

    def _require_steppable(self, envs: Sequence[int]) -> None:
        self._require_sound()
        if self.blueprint.mode is AutoresetMode.DISABLED and (ended := sorted(self._ended.intersection(envs))):
            raise EpisodeEnded(
                f"the episodes of envs {ended} have ended, and autoreset is disabled; "
                'call reset(options={"reset_mask": terminated | truncated}) first'
            )

    def _replies(self, pool: Pool, requests: list[Request]) -> list[Reply]:
        pool.results([request.call for request in requests])
        return [request.call.value or self._repeat(pool, request) for request in requests]

    def _repeat(self, pool: Pool, request: Request) -> Any:
        """Tell a worker's replacement where the envs stood, and ask again."""
        states = {}
        for env in request.envs:
            leaves, row = self._last[env]
            states[env] = (self.observations.join([leaf[row] for leaf in leaves]), env in self._ended)
        while request.call.value is None:
            recall = pool.submit(request.call.worker, "recall", ByValue(states, "observations"))
            request.call = pool.submit(request.call.worker, *request.message, keep=request.lease)
            pool.results([recall, request.call])
        return request.call.value

    def _gather(self, pool: Pool, spans: list[range], replies: list[Reply], columns: Columns, count: int) -> Batch:
        """Join the replies about the envs `spans`, whose observations of a fixed size are in `columns`."""
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        rewards, found, finals, row = [], [], [], 0
        for at, (earned, ends, packed, _) in enumerate(replies):
            envs = spans[at]
            rewards += earned
            found.append((len(envs), packed))
            if self._ended and earned:
                self._ended.difference_update(envs)
            for env, *flags, final in ends:
                place = row + env - envs.start
                terminated[place], truncated[place] = flags
                if final is not None:
                    finals.append((place, *final))
                elif self._notes_ends:
                    self._ended.add(env)
            row += len(envs)
        codec = self.observations
        leaves = list(columns.values()) if codec.fixed else self._assemble(pool, spans, replies, columns)
        if self.blueprint.options.max_restarts:
            copies = [leaf.copy() for leaf in leaves]  # the caller may write to its own
            self._last |= {env: (copies, row) for row, env in enumerate(env for envs in spans for env in envs)}
        return codec.join(leaves), np.array(rewards), terminated, truncated, found, finals

    def _assemble(self, pool: Pool, spans: list[range], replies: list[Any], columns: Columns) -> list[Any]:
        """All leaves. Those of variable size become flat values and offsets, in a lease of their own."""
        assembly, parts, count = Assembly(), [], 0
        for envs, reply in zip(spans, replies, strict=True):
            parts.append(Part(self.blueprint.homes[envs.start], envs.start, reply[3], slice(count, count + len(envs))))
            count += len(envs)
        assembly.add(OBS, (count,), parts)
        lease = assembly.lease(self._ring)
        if assembly.moves:
            self._lanes.close()
            pool.results([pool.submit(at, "deliver", moves, keep=lease) for at, moves in assembly.moves.items()])
        leaves = self.observations.view_leaves(OBS, columns | assembly.tables[OBS], (count,))
        return [Items(leaf) if isinstance(leaf, Ragged) else leaf for leaf in leaves]

    def start_on(self, envs: Sequence[int], function: Callable[..., Any], *args: Any) -> list[Call]:
        """Start `function(env, *args)` for each of `envs`, in its worker and on its own copy of `args`."""
        data = ByValue(args, "args and kwargs").data
        with self.session as pool:
            self._lanes.close()
            return [pool.submit(self.blueprint.homes[env], "apply", [(env, function, data)]) for env in envs]

    def results(self, calls: Sequence[Call]) -> list[Any]:
        with self.session as pool:
            return [value for (value,) in pool.results(calls)]

    def assign(self, setter: Callable[[Any, str, Any], Any], name: str, values: Mapping[int, Any]) -> None:
        """Run `setter(env, name, value)` for each env in `values`, and again in its worker's replacements."""
        errands = {(env, name): (env, setter, ByValue((name, value), "values").data) for env, value in values.items()}
        with self.session as pool:
            self._lanes.close()
            pool.results([pool.submit(self.blueprint.homes[e[0]], "apply", [e]) for e in errands.values()])
            self.blueprint.attributes |= errands
