"""The parent's side of a vector env, whichever interface it wears.

    step:   lease ──► one request per worker: the block's name, its rows, the actions' bytes
    finish: observations, in the lease ◄── one reply per worker: rewards, ends, infos

Only observations are leased, so a caller who keeps rewards or infos holds no shared memory.
`send` makes one request per env instead, so that each env is reported as soon as it has stepped.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from mprunner.vector import actions, infos
from mprunner.vector.blueprint import Blueprint
from mprunner.vector.host import OBS
from mprunner.vector.items import Items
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


class Batch(NamedTuple):
    """Some envs' results. After a reset there are no rewards."""

    obs: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: list[tuple[int, infos.Packed]]
    finals: list[tuple[int, Any, infos.Info]]  # row, last observation and last info of envs that were reset at once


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
            self.session.abort() if quickly else self.session.stop()
        finally:
            self.sent, self._last = {}, {}
            self._ring.close()

    def reset(self, wanted: Mapping[int, dict[str, Any]]) -> list[Request]:
        """Start to reset the envs in `wanted`, each with its keywords. A reset of all drops what is in flight."""
        pickles = {env: ByValue(kwargs, "options").data for env, kwargs in wanted.items()}
        given = {env: kwargs["seed"] for env, kwargs in wanted.items() if kwargs.get("seed") is not None}
        with self.session as pool:
            if len(wanted) < self.count:
                self._require_sound()
            lease = self._ring.lease(self._layout)
            self._sound, self.sent, requests = False, {}, []
            pool.cancel()
            self.blueprint.seeds |= given
            self._ended.difference_update(wanted)
            for worker, share in enumerate(self.blueprint.shares):
                seed = seeds.derive(*(given[env] for env in share)) if all(env in given for env in share) else None
                message = ("reset", lease.block, share.start, share.start, [pickles.get(env) for env in share], seed)
                requests.append(Request(share, lease, share.start, message, pool.submit(worker, *message, keep=lease)))
            return requests

    def step(self, batch: Any) -> list[Request]:
        """Start to step every env."""
        with self.session as pool:
            self._require_steppable(range(self.count))
            columns, lease = actions.checked(self._actions, batch, self.count), self._ring.lease(self._layout)
            self._sound, requests = False, []
            for worker, share in enumerate(self.blueprint.shares):
                first = share.start
                message = ("step", lease.block, first, first, len(share), actions.pack(columns, first, share.stop))
                requests.append(Request(share, lease, first, message, pool.submit(worker, *message, keep=lease)))
            return requests

    def has_answered(self, calls: Sequence[Call], timeout: float) -> bool:
        with self.session as pool:
            return len(pool.ready(calls, len(calls), timeout)) == len(calls)

    def finish(self, requests: list[Request]) -> Batch:
        """The outcome of `step` or `reset`."""
        with self.session as pool:
            batch = self._gather(pool, requests, requests[0].lease.columns, self.count)
            self._sound = True
            return batch

    def send(self, batch: Any, envs: list[int]) -> None:
        """Start to step `envs`, none of which is in `sent`."""
        with self.session as pool:
            self._require_steppable(envs)
            columns = actions.checked(self._actions, batch, len(envs))
            lease = self._ring.lease(Layout(self.observations.specs(OBS, (len(envs),))))
            self._sound = False
            for row, env in enumerate(envs):
                message = ("step", lease.block, row, env, 1, actions.pack(columns, row, row + 1))
                call = pool.submit(self.blueprint.homes[env], *message, keep=lease)
                self.sent[env] = Request(range(env, env + 1), lease, row, message, call)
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
            batch = self._gather(pool, [sent.pop(env) for env in envs], None, len(envs)) if envs else None
            self.sent, self._sound = sent, True
            return None if batch is None else (envs, batch)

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

    def _gather(self, pool: Pool, requests: list[Request], columns: Columns | None, count: int) -> Batch:
        """Wait for `requests`. Without `columns`, their rows lie in several leases and are copied together."""
        pool.results([request.call for request in requests])
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        rewards, found, finals, row = [], [], [], 0
        for request in requests:
            earned, ends, packed, _ = request.call.value or self._repeat(pool, request)
            rewards += earned
            found.append((len(request.envs), packed))
            if earned and self._ended:
                self._ended.difference_update(request.envs)
            for env, *flags, final in ends:
                at = row + env - request.envs.start
                terminated[at], truncated[at] = flags
                if final is None:
                    self._ended.add(env)
                else:
                    finals.append((at, *final))
            row += len(request.envs)
        if columns is None:
            columns = {
                key: np.stack([r.lease.columns[key][r.row] for r in requests]) for key in requests[0].lease.columns
            }
        obs = self._observe(pool, requests, columns, count)
        return Batch(obs, np.array(rewards), terminated, truncated, found, finals)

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

    def _observe(self, pool: Pool, requests: list[Request], columns: Columns, count: int) -> Any:
        codec = self.observations
        if codec.fixed:
            leaves: list[Any] = list(columns.values())
        else:
            leaves = codec.view_leaves(OBS, columns | self._assemble(pool, requests, count), (count,))
            leaves = [Items(leaf) if isinstance(leaf, Ragged) else leaf for leaf in leaves]
        if self.blueprint.options.max_restarts:
            copies = [leaf.copy() for leaf in leaves]  # the caller may write to its own
            self._last |= {env: (copies, row) for row, env in enumerate(e for r in requests for e in r.envs)}
        return codec.join(leaves)

    def _assemble(self, pool: Pool, requests: list[Request], count: int) -> Columns:
        """The variable-size leaves, as flat values and offsets in a lease of their own."""
        assembly, parts, row = Assembly(), [], 0
        for request in requests:
            rows = slice(row, row + len(request.envs))
            parts.append(Part(request.call.worker, request.envs.start, request.call.value[3], rows))
            row = rows.stop
        assembly.add(OBS, (count,), parts)
        lease = assembly.lease(self._ring)
        pool.results([pool.submit(worker, "deliver", moves, keep=lease) for worker, moves in assembly.moves.items()])
        return assembly.tables[OBS]

    def start_on(self, envs: Sequence[int], function: Callable[..., Any], *args: Any) -> list[Call]:
        """Start `function(env, *args)` for each of `envs`, in its worker and on its own copy of `args`."""
        data = ByValue(args, "args and kwargs").data
        with self.session as pool:
            return [pool.submit(self.blueprint.homes[env], "apply", [(env, function, data)]) for env in envs]

    def results(self, calls: Sequence[Call]) -> list[Any]:
        with self.session as pool:
            return [value for (value,) in pool.results(calls)]

    def assign(self, setter: Callable[[Any, str, Any], Any], name: str, values: Mapping[int, Any]) -> None:
        """Run `setter(env, name, value)` for each env in `values`, and again in its worker's replacements."""
        errands = {(env, name): (env, setter, ByValue((name, value), "values").data) for env, value in values.items()}
        with self.session as pool:
            pool.results([pool.submit(self.blueprint.homes[e[0]], "apply", [e]) for e in errands.values()])
            self.blueprint.attributes |= errands
