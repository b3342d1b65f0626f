"""`get_env_state` and `set_env_state`, which copy one env into others in the middle of an episode."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mprunner import seeds
from mprunner.core.collector import Collector
from mprunner.core.request import Effect, PlainRequest, Report
from mprunner.core.runner import Runner
from mprunner.core.worker import Worker
from mprunner.envs import log_calls, wrappers
from mprunner.envs.serial import SerialGroup
from mprunner.envs.state import Unsaveable, quick
from mprunner.jobs import checkpoint_envs
from mprunner.jobs.reset import renew
from mprunner.policy.actor import PolicyActor
from mprunner.policy.plans import Plans
from mprunner.serialize import bytecode, pickling
from mprunner.workers.transport import Jobs, Pace

FORMAT = 1


@dataclass(frozen=True, eq=False)
class EnvState:
    """Holds a copy of one env in mid-episode, from `MultiEpisodeRunner.get_env_state`. It can be pickled.

    Attributes:
        obs: The env's present observation, without a batch axis.
        episode_return: The return of the episode so far.
        episode_length: The number of steps of the episode so far.
        done: Whether the episode has ended, so that the env needs a reset.
        parts: The saved env, and the policy's recurrent state and chunk of actions. Only `set_env_state` reads this.
    """

    obs: Any
    episode_return: float
    episode_length: int
    done: bool  # whether the episode has ended, so that the env needs a reset
    parts: dict[str, Any] = field(repr=False)  # all the rest, which is for `set_env_state` alone


def _memory_of(actor: PolicyActor, row: int) -> bytes:
    """Return what a policy keeps for one env: its recurrent state, and the rest of its plan."""
    return pickling.dumps_reply((actor.hidden.row(row), None if actor.plans is None else actor.plans.row(row)))


def _give_memory(actor: PolicyActor, row: int, memory: bytes) -> None:
    hidden, plan = pickling.loads(memory)
    actor.hidden.set_row(row, hidden)
    actor.plans = Plans.with_row(actor.plans, actor.hidden.count, row, plan)


def _central_place(collector: Collector, env: int) -> tuple[PolicyActor, int]:
    assert collector.central is not None
    cohort = next(cohort for cohort in collector.central.cohorts if env in cohort.envs)
    return cohort.actor, cohort.envs.index(env)


def _make_of(group: SerialGroup, layers: list[Any]) -> tuple[list[Any], ...]:
    """Return what two envs must have in common for one to become a copy of the other."""
    columns = (*group.obs, *group.last_action, group.last_reward)
    return [type(layer).__name__ for layer in layers], [(column.shape[1:], column.dtype.str) for column in columns]


class GetState(NamedTuple):
    """The job that copies one env."""

    env: int

    def run(self, worker: Worker) -> EnvState:
        runner, at = worker.find(self.env)
        if not runner.has_been_reset:
            runner.activate()
        group, layers = runner.group, wrappers.layers(runner.group.envs[at])
        assert isinstance(group, SerialGroup)
        try:
            data = None if at in group.logs else group.on_thread(at, quick.save, layers)
            saved = _save_in_full(worker, runner, at) if data is None else {"quick": data}
        except Unsaveable as reason:
            raise TypeError(
                f"get_env_state: env {self.env} cannot be copied: {reason}. "
                "Give it the methods get_state() and set_state(state)"
            ) from None
        parts = {
            "format": FORMAT,
            "python": bytecode.PYTHON,
            "make": _make_of(group, layers),
            "env": saved,
            "row": pickling.dumps_reply(group.row(at)),
            "memory": _memory_of(runner.local, at),
        }
        return EnvState(group.copy_of_obs(at), *group.totals(at), group.done[at], parts)


def _save_in_full(worker: Worker, runner: Runner, at: int) -> dict[str, Any]:
    runner.activate()
    save = functools.partial(checkpoint_envs.save, worker, runner, at, restart_episodes=False, alone=True)
    with runner.rng.left_alone():
        return runner.group.on_thread(at, save)


class SetState(NamedTuple):
    """The job that turns some of a worker's envs into copies."""

    parts: dict[str, Any]
    envs: list[int]
    seeds: list[int | None]

    def run(self, worker: Worker) -> Report[str | None]:
        """Report why the state does not fit, if so. Then no env has changed."""
        places = list(map(worker.find, self.envs))
        try:
            loads = [self._prepare(worker, runner, at) for runner, at in places]
        except Unsaveable as reason:
            return Report(worker.ended(), str(reason))
        for (runner, at), load, seed in zip(places, loads, self.seeds, strict=True):
            runner.activate()
            group = runner.group
            assert isinstance(group, SerialGroup)
            load()
            group.set_row(at, pickling.loads(self.parts["row"]), "quick" in self.parts["env"])
            _give_memory(runner.local, at, self.parts["memory"])
            if seed is not None:
                group.on_env(at, log_calls.seed_generators, group.envs[at], seed)
                group.seed_samplers([at], [seed])
            worker.heartbeat.beat()
        return Report(worker.ended(), None)

    def _prepare(self, worker: Worker, runner: Runner, at: int) -> Callable[[], None]:
        runner.activate()
        group, saved, layers = runner.group, self.parts["env"], wrappers.layers(runner.group.envs[at])
        assert isinstance(group, SerialGroup)
        for own, found in zip(_make_of(group, layers), self.parts["make"], strict=True):
            if own != found:
                raise Unsaveable(f"expected that of an env with {own}, as env {group.offset + at} is, found {found}")
        if "quick" in saved:
            commit = quick.prepare(layers, saved["quick"])
            logged = group.logged(at, commit, log_calls.load_quickly, saved["quick"])
            return lambda: group.on_thread(at, logged)
        with runner.rng.left_alone():
            prepared = checkpoint_envs.prepare(worker, runner, at, saved, checkpoint_envs.ALONE, restart_episodes=False)
        if prepared.obstacle is not None:
            raise Unsaveable(prepared.obstacle)

        def load() -> None:
            with runner.rng.left_alone():
                if prepared.whole is not None:
                    group.on_thread(at, prepared.whole)
                else:
                    checkpoint_envs.replay(worker, [(runner, at, saved["log"])], alone=True)

        return load


def _ask(collector: Collector, jobs: Jobs[Worker, Any], effect: Effect) -> dict[int, Any]:
    request = PlainRequest(jobs, effect)
    request.pace = Pace.STEADY
    return collector.run(request)


def _require_single_envs(collector: Collector, call: str) -> None:
    if collector.config.native:
        raise TypeError(f"{call}: a native env is one object whose envs cannot be copied singly; use state_dict")


def get_env_state(collector: Collector, env: int) -> EnvState:
    _require_single_envs(collector, "get_env_state")
    collector.catch_up()
    if collector.iteration is None:
        renew(collector)
    elif not collector.episodes_are_current:
        raise RuntimeError("get_env_state: the envs are in no episode that could go on; first end the open iterator")
    (state,) = _ask(collector, {collector.config.worker_of(env): GetState(env)}, Effect.NONE).values()
    if collector.central is not None:
        state.parts["memory"] = _memory_of(*_central_place(collector, env))
    return state  # type: ignore[no-any-return]


def set_env_state(collector: Collector, state: Any, envs: Sequence[int], seed: seeds.Seed) -> None:
    _require_single_envs(collector, "set_env_state")
    if not isinstance(state, EnvState) or state.parts["format"] != FORMAT:
        raise TypeError(f"state: expected what get_env_state() returned, found {state!r:.80}")
    parts = state.parts
    if parts["python"] != bytecode.PYTHON and bytecode.is_in(pickle.dumps(parts)):
        raise ValueError("state: it has a function as bytecode of another version of Python, which this one cannot run")
    if len(set(envs)) != len(envs):
        raise ValueError(f"envs: expected each env once, found {list(envs)!r:.200}")
    env_seeds = [None] * len(envs) if seed is None else seeds.spread(seed, len(envs), "seed")
    jobs: dict[int, Any] = {}
    for env, one in zip(envs, env_seeds, strict=True):
        job = jobs.setdefault(collector.config.worker_of(env), SetState(parts, [], []))
        job.envs.append(env)
        job.seeds.append(one)
    if not jobs:
        return
    renew(collector)
    collector.break_chain()
    obstacle = None
    for worker, report in _ask(collector, jobs, Effect.MOVES).items():
        obstacle = obstacle or report.value
        if collector.central is not None and report.value is None:
            for env in jobs[worker].envs:
                _give_memory(*_central_place(collector, env), parts["memory"])
    if obstacle is not None:
        raise ValueError(f"state: {obstacle}")
