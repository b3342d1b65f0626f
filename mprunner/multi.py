"""`MultiEpisodeRunner`: many envs on many cores, with the policy beside them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium

from mprunner import arguments, seeds
from mprunner.calls import checkpoints, control, iteration
from mprunner.calls.batches import Batches, EpisodeStats
from mprunner.calls.episodes import Episodes, Plan
from mprunner.calls.setup import Settings
from mprunner.calls.team import Team
from mprunner.errors import ClosedError
from mprunner.evaluation import Comparison, Evaluation
from mprunner.policy.calling import with_keyword
from mprunner.policy.publish import Snapshot
from mprunner.results import Episode, History, Rollout
from mprunner.runner import DEFAULT_MAX_STEPS
from mprunner.workers.session import Session, worker_names
from mprunner.workers.wrapper import MultiProcWrapper

MAX_LAG = 64


class MultiEpisodeRunner(MultiProcWrapper):
    """`n_runners` runners of `envs_per_runner` envs each, hosted by worker processes.

    Data depends on the seed, `n_runners` and `envs_per_runner`, and never on the workers or on
    timing. Calls from several threads take turns. After a call that failed or was interrupted, the
    next one starts new episodes.

    Args:
        env_id: an id, an `EnvSpec`, a function that makes an env, or a list with one for each env.
        max_steps: truncates every episode.
        n_runners: the number of policy calls per step, each with random streams of its own.
        base_seed: env i is first reset with `base_seed + 1 + i`. Also a list with each env's seed,
            a `SeedSequence`, or None for fresh entropy.
        envs_per_runner: the batch size of each policy call.
        native: make one natively vectorised env for each runner. A function takes `num_envs`.
        timeout: seconds without a finished step, reset or call after which a worker counts as stuck.
        max_restarts: how many dead or stuck workers are replaced, in all.
        max_bytes: the most shared memory for results. By default half of what is available.
        info_keys: entries of `info` to store. A tuple is the path to a nested one.
        inference: "local" runs the policy in the workers, "central" in this process.
        batch: with central inference, whether one forward pass answers all runners.
        backend: "process", or "ray" for Ray actors.
        resources: with Ray, each actor's options, such as `{"num_cpus": 2}`.

    `daemon`, `autostart`, `n_workers` and `start_method` are those of `MultiProcWrapper`.
    """

    def __init__(
        self,
        env_id: Any,
        max_steps: int = DEFAULT_MAX_STEPS,
        n_runners: int = 2,
        base_seed: seeds.Seed = 0,
        daemon: bool = True,
        autostart: bool = True,
        *,
        envs_per_runner: int = 1,
        n_workers: int | None = None,
        native: bool = False,
        start_method: str | None = None,
        timeout: float | None = None,
        max_restarts: int = 0,
        max_bytes: int | None = None,
        info_keys: Sequence[Any] = (),
        inference: str = "local",
        batch: bool = True,
        backend: str = "process",
        resources: Mapping[str, Any] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "autostart", "__class__")}
        self._settings = settings = Settings.checked(**given)
        blueprint = settings.blueprint
        self._shares, self.max_steps, self.n_envs = blueprint.shares, blueprint.rules.max_steps, len(blueprint.sources)
        self._session = Session(settings.options, worker_names("env", self._shares, blueprint.width), blueprint.recipe)
        self._started: tuple[Team, Batches] | None = None
        if autostart:
            self.start()

    def start(self) -> None:
        """Start the workers, and make and reset the envs. Does nothing if they are running."""
        if self._started is None or self._session.stopped:
            team = self._settings.start(self._session)
            self._started = team, Batches(team)

    def __del__(self) -> None:
        if getattr(self, "_started", None) is not None:  # an open stream would keep the ring until a collection
            self._team.release()

    def stop(self) -> None:
        """Close every env once and end the workers, within about five seconds. Results stay valid."""
        try:
            super().stop()
        finally:
            if self._started is not None:
                self._team.release()

    @property
    def _team(self) -> Team:
        if self._started is None:
            raise ClosedError("this has not been started; call start() first")
        return self._started[0]

    @property
    def _batches(self) -> Batches:
        assert self._started is not None
        return self._started[1]

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        """One env's."""
        return self._team.schema.observation_space

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        """One env's."""
        return self._team.schema.action_space

    @property
    def restarts(self) -> int:
        """How many workers have been replaced."""
        return 0 if self._session.pool is None else self._session.pool.restarts

    def reset(
        self, env_id: int | None = None, *, seed: seeds.Seed = None, options: dict[str, Any] | None = None
    ) -> None:
        """Start a new episode in env `env_id`, or in all. `options` serve this reset only.

        For all envs, `seed` gives what a new runner with that `base_seed` would. For one env it is
        that env's seed.
        """
        with self._session:
            control.reset(self._team, env_id, seed, options)

    def is_done(self) -> list[bool]:
        """For each env, whether its episode has ended and needs a `reset`. Asks no worker."""
        with self._session:
            return list(self._team.done)

    def get_stats(self) -> list[dict[str, Any]]:
        """For each env, the last call's `duration` and `steps`, and `episode_return` and `episode_length`.

        `env_time`, `policy_time` and `wait_time` divide the duration, in seconds, for its runner.
        """
        with self._session as pool:
            self._team.cancel_abandoned()
            return [stats for worker in pool.ask_all("stats", self._team.duration) for stats in worker]

    def publish(self, policy: Any) -> Snapshot:
        """Freeze `policy` as it is now."""
        with self._session:
            return self._team.policies.publish(policy)

    def collect(
        self, learner: Any, steps: int | None = None, render: bool = False, fps: float = 30, store: bool = False
    ) -> list[History | None]:
        """Advance each env by `steps` (None: no bound) or to its episode's end. Never resets.

        Returns each env's `History` if `store` is set. Raises `EpisodeEnded`, before anything
        steps, if an episode is over already.
        """
        steps = None if steps is None else arguments.integer("steps", steps)
        rate = arguments.positive("fps", fps) if render else None
        with self._session:
            self._settings.refuse_if_native("collect")
            self._team.prepare()
            self._batches.require_running()
            return self._batches.collect(self._team.freeze(learner), steps, rate, store)

    def rollout(self, policy: Any, steps: int, *, next_obs: bool = True) -> Rollout:
        """Advance each env by exactly `steps`, resetting as episodes end.

        `next_obs=False` stores each observation once, which halves the memory and the copying.
        """
        steps = arguments.integer("steps", steps)
        with self._session:
            team, batches = self._ready_to_run(next_obs)
            return batches.finish_rollout(batches.start_rollout(team.freeze(policy), steps, next_obs))

    def stream(self, policy: Any, steps: int, lag: int = 1, *, next_obs: bool = True) -> Iterator[Rollout]:
        """Yield rollouts for ever, collecting the next while the caller works on this one.

        Batch k + `lag` uses the policy as it is when batch k is handed out. `call`, `get_attr`,
        `set_attr` and `get_stats` take effect after that batch. Any call that moves the envs ends
        the stream and starts new episodes.
        """
        steps, lag = arguments.integer("steps", steps), arguments.integer("lag", lag, 0)
        if lag > MAX_LAG:
            raise ValueError(f"lag: expected at most {MAX_LAG}, found {lag}")
        with self._session:
            team, batches = self._ready_to_run(next_obs)
            work = iteration.stream(team, batches, policy, steps, lag, next_obs)
            return iteration.Iteration("stream", self, self._session, team, work)

    def fill(self, buffer: Any, policy: Any, steps: int) -> EpisodeStats:
        """Like `rollout`, but workers write into `buffer`, a `mprunner.replay.ReplayBuffer`."""
        steps = arguments.integer("steps", steps)
        if not hasattr(buffer, "_filling"):
            raise TypeError(f"buffer: expected a mprunner.replay.ReplayBuffer, found {buffer!r:.80}")
        with self._session:
            team, batches = self._ready_to_run(True)
            return batches.fill(buffer, team.freeze(policy), steps)

    def _ready_to_run(self, next_obs: bool) -> tuple[Team, Batches]:
        team = self._team
        if not next_obs and not (team.schema.observations.fixed and team.agents is None):
            raise ValueError("next_obs=False: expected one agent and observations of a fixed size")
        team.prepare()
        if True in team.done:  # left by `collect`
            for env in [env for env, done in enumerate(team.done) if done]:
                control.reset(team, env, None, None)
        return team, self._batches

    def episodes(self, policy: Any, n: int, *, seed: seeds.Seed = None, options: Any = None) -> Iterator[Episode]:
        """Yield exactly `n` whole episodes, in index order.

        Episode k depends only on `seed`, k and `envs_per_runner`. `seed` may be a list of `n`. With
        None it follows from `base_seed` and differs from call to call. `options` is one dict, or a
        list of `n`. A later `rollout` or `collect` starts new episodes.
        """
        with self._session:
            return self._episodes(policy, self._plan("episodes", n, seed, options))

    def _episodes(self, policy: Any, plan: Plan, store: bool = True) -> Iterator[Any]:
        with self._session:
            team = self._team
            team.close_iteration()
            work = Episodes(team, team.freeze(policy), plan, store).run()
            return iteration.Iteration("episodes", self, self._session, team, work)

    def _plan(self, call: str, n: int, seed: seeds.Seed, options: Any) -> Plan:
        self._settings.refuse_if_native(call)
        team = self._team
        plan = Plan.checked(
            n, seed, options, seeds.derive(team.blueprint.seeds[0], "episodes", team.counts["episodes"])
        )
        team.counts["episodes"] += seed is None
        if (layer := control.remembering(team)) is not None:
            arguments.warn(
                f"{call}: {layer} remembers earlier episodes through a seeded reset, so an episode depends on "
                "which worker ran it and cannot be replayed from its seed. Freeze its statistics or leave it out."
            )
        return plan

    def evaluate(self, policy: Any, n: int, *, seed: seeds.Seed = None, deterministic: bool | None = None) -> Any:
        """An `Evaluation` over the episodes that `episodes` would give. Stores no observations.

        A dict of policies gives a `Comparison` on the same seeds. `deterministic` is passed to
        policies that have such a parameter.
        """
        with self._session:
            plan, evaluations = self._plan("evaluate", n, seed, None), {}
            compares = isinstance(policy, Mapping) and set(policy) != set(self._team.agents or ())
            for name, one in policy.items() if compares else [(None, policy)]:
                one = one if deterministic is None else with_keyword(one, "deterministic", deterministic)
                used, returns, lengths = zip(*self._episodes(one, plan, store=False), strict=True)
                evaluations[name] = Evaluation.of(returns, lengths, used)
        return Comparison(evaluations) if compares else evaluations[None]

    def call(self, name: str, /, *args: Any, envs: Any = None, **kwargs: Any) -> list[Any]:
        """Call a method of each env, through its wrappers. `envs` is an index or a list; None means all."""
        with self._session:
            return control.on_envs(self._team, "call", envs, name, (args, kwargs))

    def get_attr(self, name: str, envs: Any = None) -> list[Any]:
        """An attribute of each of `envs`, from the outermost wrapper that has it."""
        with self._session:
            return control.on_envs(self._team, "get", envs, name, None)

    def set_attr(self, name: str, values: Any, envs: Any = None) -> None:
        """Set an attribute where `get_attr` finds it. A list gives one value for each of `envs`.

        Restarted workers get the latest values again.
        """
        with self._session:
            control.on_envs(self._team, "set", envs, name, values)

    def exec_remote(self, fn_string: str, args: Any = None, kwargs: Any = None, proc: int | None = None) -> Any:
        """Call a method of every `EpisodeRunner`, or of runner `proc`."""
        with self._session as pool:
            self._team.prepare()
            self._team.new_call()  # it may step the envs
            result = super().exec_remote(fn_string, args, kwargs, proc)
            self._team.done = [done for worker in pool.ask_all("done") for done in worker]
            return result

    def latency(self) -> dict[str, Any]:
        """Central inference's recent latency (seconds) and throughput (actions per second), by percentile.

        `["agent"]` runs from a request's arrival here to its answer. `["observers"][i]` is the
        whole wait of runner i. Each has `["latency"]` and `["throughput"]` at 50, 75, 90 and 95.
        """
        with self._session:
            if self._team.central is None:
                raise RuntimeError('latency: only a runner with inference="central" has requests to time')
            return self._team.central.latency()

    def state_dict(self) -> dict[str, Any]:
        """All that another process needs to go on bit for bit, with any number of workers.

        It holds pickles, so load only states that you trust. The policy is not part of it.
        """
        with self._session:
            return checkpoints.save(self._team)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, which a runner with the same envs and layout of runners saved."""
        with self._session:
            checkpoints.load(self._team, state)
