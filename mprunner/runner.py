"""`EpisodeRunner`: one env, stepped in the caller's process."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any, Self

import gymnasium
import numpy as np

from mprunner import arguments, results, seeds
from mprunner.envs import adapters, make
from mprunner.envs.group import Rules, SerialGroup
from mprunner.envs.spaces import SIZES, Codec
from mprunner.errors import ClosedError, EpisodeEnded
from mprunner.policy.calling import is_random
from mprunner.policy.publish import Publisher, Snapshot
from mprunner.policy.replica import Replicas
from mprunner.ragged import offsets_of
from mprunner.results import History
from mprunner.shm import Catalog, Columns, Ring
from mprunner.shm.system import available_memory
from mprunner.stepping.loop import Times, resume
from mprunner.stepping.schema import Kind, Schema
from mprunner.stepping.stepper import Source, Stepper, stream_seed
from mprunner.stepping.streams import Streams, as_in_a_worker
from mprunner.workers.pulse import Pulse

DEFAULT_MAX_STEPS = 1_000_000


class EpisodeRunner:
    """Resets `env` with `seed`, and steps it through one episode at a time.

    It follows the rules of a runner in a worker: it has random streams of its own, and acts with a
    copy of the policy. `max_steps` truncates an episode, across calls.
    """

    def __init__(self, env: Any, max_steps: int = DEFAULT_MAX_STEPS, *, seed: int | None = None) -> None:
        rules, pulse = Rules(arguments.integer("max_steps", max_steps)), Pulse()
        first = [seeds.nth(seeds.root_of(None, "seed"), 0) if seed is None else arguments.integer("seed", seed, 0)]
        group = SerialGroup([adapters.adapt(env)], 0, rules, pulse.beating)
        self._adopt(Stepper(group, Streams(stream_seed(first, 0)), Replicas(2), pulse))
        self._run(group.reset, [0], first, [None])

    @classmethod
    def _around(cls, stepper: Stepper) -> EpisodeRunner:
        runner = cls.__new__(cls)
        runner._adopt(stepper)
        return runner

    def _adopt(self, stepper: Stepper) -> None:
        self.env, self.max_steps = stepper.group.envs[0], stepper.group.rules.max_steps
        self._stepper, self._duration = stepper, 0.0
        self._publisher: Publisher | None = None

    def reset(self) -> None:
        """Start a new episode."""
        group = self._stepper.group
        self._run(group.reset, range(group.width), None, [None] * group.width)

    def is_done(self) -> bool:
        """Whether the episode is over, so that `collect` needs a `reset` first."""
        return any(self._stepper.group.done)

    def act(self, learner: Any) -> Any:
        """The action that `learner` gives for the present observation. Nothing steps."""
        return self._run(self._stepper.peek, self._freeze(learner))

    def collect(
        self, learner: Any, steps: int | None = None, render: bool = False, fps: float = 30, store: bool = False
    ) -> History | None:
        """Step until `steps` are taken (None: no bound) or the episode ends. Never resets.

        Returns the transitions if `store` is set. Raises `EpisodeEnded` if the episode is over.
        """
        steps = None if steps is None else arguments.integer("steps", steps)
        rate = arguments.positive("fps", fps) if render else None
        began, stepper = time.perf_counter(), self._stepper
        if not isinstance(stepper.group, SerialGroup):
            raise TypeError("collect: a native env resets itself; use rollout")
        if self.is_done() and stepper.group.envs:
            raise EpisodeEnded("the episode has ended; call reset() first")
        stepper.times = Times()
        _, outcome = self._run(resume, stepper.collect(self._freeze(learner), steps, None, self._budget * store, rate))
        self._duration = time.perf_counter() - began
        if not store:
            return None
        parts = [{key: np.concatenate(arrays) for key, arrays in part.items()} for part in outcome.parts.values()]
        histories = [_history(stepper.schema, columns) for columns in parts]
        return histories[0] if len(histories) == 1 else results.merge(lambda: histories[0], histories)

    def get_stats(self) -> dict[str, Any]:
        """The last `collect`'s `duration` in seconds and `steps`, and `episode_return` and `episode_length`."""
        return self._stepper.stats(self._duration)[0]

    def stop(self) -> None:
        """Close the env. May be called twice."""
        self._publisher = None
        self._stepper.group.close()

    def close(self) -> None:
        """Another name for `stop()`."""
        self.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @staticmethod
    def init_run_history(observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> History:
        """A history without rows, with the shapes and dtypes of these spaces."""
        schema = Schema(Codec(observation_space, "obs"), Codec(action_space, "action"))
        tape = schema.private_tape(Kind.HISTORY, 0, 1)
        flat = [[column[:, 0] for column in leaves] for leaves in (tape.obs, tape.action, tape.next_obs)]
        return _history(schema, {key: column[:, 0] for key, column in tape.columns.items()} | schema.pack(*flat))

    @staticmethod
    def merge_histories(
        observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any], *sources: Any
    ) -> History:
        """`sources` end to end.

        The histories of one `collect`, in order, give views of their memory at no cost. Any others,
        plain tuples too, are concatenated.
        """
        return results.merge(lambda: EpisodeRunner.init_run_history(observation_space, action_space), sources)

    def _freeze(self, policy: Any) -> Source:
        if is_random(policy):
            return None
        if not isinstance(policy, Snapshot):
            self._publisher = self._publisher or Publisher(Ring(Catalog()), itertools.count())
            policy = self._publisher.publish(policy)
        return policy._skeleton_id, policy._lease.columns

    @functools.cached_property
    def _budget(self) -> int:
        return available_memory() // 2

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        if not self._stepper.group.envs:
            raise ClosedError("this runner was stopped")
        try:
            return as_in_a_worker(self._stepper.streams, function, *args)
        finally:
            self._stepper.streams.take_back()


def _history(schema: Schema, columns: Columns) -> History:
    return schema.history({key: offsets_of(c) if key[-1] == SIZES else c for key, c in columns.items()})


def make_runner(env_id: Any, seed: int | None = None, max_steps: int = DEFAULT_MAX_STEPS) -> EpisodeRunner:
    """An `EpisodeRunner` on a new env, from an id, an `EnvSpec` or a function that makes one."""
    return EpisodeRunner(make.make(make.resolve(env_id)), max_steps, seed=seed)
