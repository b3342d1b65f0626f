"""`rollout`, `collect` and `fill`, as the parent runs them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mprunner.calls.assembly import Assembly, Part
from mprunner.calls.team import Exchange, Frozen, Team
from mprunner.envs.tape import DONE
from mprunner.errors import EpisodeEnded
from mprunner.policy.memory import arrange
from mprunner.results import History, Rollout
from mprunner.shm import Columns, Layout, Lease
from mprunner.stepping.jobs import Report
from mprunner.stepping.schema import Kind, Specs, is_guessed
from mprunner.stepping.stepper import CENTRAL

_LARGEST_GUESS = 1 << 26  # bytes that `collect` leases on the chance that no episode ends early


@dataclass(frozen=True)
class EpisodeStats:
    """The episodes that ended during a `fill`, with the same meaning as in a `Rollout`."""

    episode_returns: np.ndarray
    episode_lengths: np.ndarray
    episode_envs: np.ndarray
    episode_steps: np.ndarray


class Batches:
    """Runs the calls, and remembers which extras and infos each kind had last time.

    Room for those is leased up front, so that a steady loop needs no second exchange.
    """

    def __init__(self, team: Team) -> None:
        self._team, self._history_row_bytes = team, team.schema.row_bytes(Kind.HISTORY)
        self._optional: dict[int, Specs] = {kind: {} for kind in Kind}  # with the shape of one row
        self._layouts: dict[int, tuple[tuple[int, int], Layout]] = {}

    def _lease(self, kind: int, lead: tuple[int, int]) -> Lease | None:
        team = self._team
        if kind not in self._layouts or self._layouts[kind][0] != lead:
            rows = {key: (team.n_envs,) if key[0] == "state" else lead for key in self._optional[kind]}
            guessed = {key: (rows[key] + row, dtype) for key, (row, dtype) in self._optional[kind].items()}
            self._layouts[kind] = (lead, Layout(team.schema.specs(kind, lead) | guessed))
        lease = team.ring.lease(self._layouts[kind][1])  # also without shared memory: it refuses the absurd
        return lease if team.pool.host.shares_memory else None

    def _remember(self, kind: int, columns: Columns, lead: int) -> None:
        optional = {
            key: (column.shape[1 if key[0] == "state" else lead :], column.dtype)
            for key, column in columns.items()
            if is_guessed(key) and column.dtype != object
        }
        if optional != self._optional[kind]:
            # An info that comes and goes keeps its room.
            self._optional[kind] = {
                key: spec for key, spec in self._optional[kind].items() if key[0] == "info"
            } | optional
            self._layouts.pop(kind, None)

    def _parts(self, reports: dict[int, list[Report]], name: str, index: Any) -> list[Part]:
        """Each runner's part `name`, at `index(its envs)`."""
        width, shares = self._team.blueprint.width, self._team.blueprint.shares
        return [
            Part(worker, (position, name), report[0].get(name, {}), index(slice(runner * width, (runner + 1) * width)))
            for worker, some in reports.items()
            for position, (runner, report) in enumerate(zip(shares[worker], some, strict=True))
        ]

    def start_rollout(self, frozen: Frozen, steps: int, next_obs: bool) -> PendingRollout:
        kind = int(Kind.ROLLOUT if next_obs else Kind.LEAN_ROLLOUT)
        lease = self._lease(kind, (steps, self._team.n_envs))
        exchange = self._team.jobs("rollout", frozen, steps, kind, lease and lease.block, keep=lease)
        return PendingRollout(
            exchange, frozen, kind, (steps, self._team.n_envs), {} if lease is None else lease.columns
        )

    def finish_rollout(self, pending: PendingRollout) -> Rollout:
        team, kind = self._team, pending.kind
        found: dict[str, Columns] = {}

        def plan(reports: dict[int, list[Report]]) -> list[Assembly]:
            if not any(report[0] for some in reports.values() for report in some):
                return []
            assembly = self._plan_rollout(pending, reports)
            found.update(assembly.tables)
            return [assembly]

        reports = [report for some in pending.exchange.finish(plan).values() for report in some]
        columns = pending.columns
        if found or self._optional[kind]:
            columns = {key: c for key, c in columns.items() if not is_guessed(key)}
            columns |= found.get("steps", {}) | found.get("state", {})
            self._remember(kind, columns, 2)
        fields = team.schema.fields(kind, columns, pending.lead)
        fields["_next_obs"] = fields.pop("next_obs", None)
        if kind == Kind.LEAN_ROLLOUT:
            for name in ("last", "final"):
                fields[f"{name}_obs"] = team.schema.observations.view(("obs",), found[name], ())
        if team.central is not None and pending.frozen.sources[0] == CENTRAL:
            fields["initial_state"] = team.central.initial_state
        elif found.get("state"):
            axes = next(report[2] for report in reports if report[2] is not None)
            fields["initial_state"] = arrange(axes, [found["state"][key] for key in sorted(found["state"])])
        team.done, team.stale = [False] * team.n_envs, False
        return Rollout(**fields, version=pending.frozen.version, **vars(_episode_stats(reports)))

    def _plan_rollout(self, pending: PendingRollout, reports: dict[int, list[Report]]) -> Assembly:
        assembly, envs = Assembly(), (self._team.n_envs,)
        steps = self._parts(reports, "steps", lambda mine: (slice(None), mine))
        assembly.add("steps", pending.lead, steps, pending.columns)
        assembly.add("state", envs, self._parts(reports, "state", lambda mine: mine), pending.columns)
        if pending.kind == Kind.LEAN_ROLLOUT:
            done = pending.columns[DONE] if pending.columns else np.hstack([part.manifest[DONE] for part in steps])
            ranks = np.cumsum(done).reshape(done.shape) - 1
            assembly.add("last", envs, self._parts(reports, "last", lambda mine: mine))
            finals = self._parts(reports, "final", lambda mine: ranks[:, mine][done[:, mine]])
            assembly.add("final", (int(ranks[-1, -1]) + 1,), finals)
        return assembly

    def collect(self, frozen: Frozen, steps: int | None, fps: float | None, store: bool) -> list[History | None]:
        team, lease = self._team, None
        whole: dict[str, Any] = {}
        largest = min(_LARGEST_GUESS, team.ring.max_bytes // 8)
        if store and steps is not None and steps * team.n_envs * self._history_row_bytes <= largest:
            lease = self._lease(Kind.HISTORY, (team.n_envs, steps))

        def plan(reports: dict[int, list[Report]]) -> list[Assembly]:
            parts, start = [], 0
            for worker, some in reports.items():
                for position, (manifests, _, (taken, _)) in enumerate(some):
                    for at, manifest in manifests.items():
                        parts.append(Part(worker, (position, at), manifest, slice(start, start + taken[at])))
                        start += taken[at]
            guess = lease and {key: c.reshape(-1, *c.shape[2:]) if c.size else c for key, c in lease.columns.items()}
            assembly = Assembly()
            assembly.add("steps", (start,), parts, guess)
            whole.update(columns=assembly.tables["steps"], parts=parts)
            return [assembly]

        budget = team.ring.max_bytes if store else None
        exchange = team.jobs("collect", frozen, steps, lease and lease.block, budget, fps, keep=lease)
        reports = exchange.finish(plan)
        team.done = [done for some in reports.values() for report in some for done in report[2][1]]
        team.stale = False
        if not store:
            return [None] * team.n_envs
        self._remember(Kind.HISTORY, whole["columns"], 1)
        merged = team.schema.history(whole["columns"])
        return [merged._rows(part.index.start, part.index.stop) for part in whole["parts"]]

    def require_running(self) -> None:
        if any(self._team.done):
            ended = [env for env, done in enumerate(self._team.done) if done]
            raise EpisodeEnded(f"the episode has ended in envs {ended}; call reset(i) on each env i that is_done()")

    def fill(self, buffer: Any, frozen: Frozen, steps: int) -> EpisodeStats:
        """`buffer._filling` assigns the slots, which count only once they are committed."""
        team = self._team
        with buffer._filling(team, steps) as filling:
            found = team.jobs("fill", frozen, steps, filling.sink, keep=buffer).finish(lambda _: ())
            reports = [report for some in found.values() for report in some]
            filling.commit([note for report in reports for note in report[2]])
        team.done, team.stale = [False] * team.n_envs, False
        return _episode_stats(reports)


@dataclass(frozen=True, slots=True)
class PendingRollout:
    exchange: Exchange
    frozen: Frozen
    kind: int
    lead: tuple[int, int]
    columns: Columns


def _episode_stats(reports: list[Report]) -> EpisodeStats:
    ended = [report[1] for report in reports if report[1] is not None]
    if not ended:
        return EpisodeStats(np.empty(0), np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.int64))
    rows = np.concatenate(ended)
    steps, envs, returns, lengths = rows[np.argsort(rows[:, 0], kind="stable")].T
    return EpisodeStats(returns.copy(), lengths.astype(np.int64), envs.astype(np.int64), steps.astype(np.int64))
