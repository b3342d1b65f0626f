"""The service that holds a worker's share of a vector env."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from gymnasium.vector import AutoresetMode

from mprunner import pickling, seeds
from mprunner.envs import make
from mprunner.envs.casting import as_reward, mismatch
from mprunner.envs.group import blame
from mprunner.envs.spaces import Codec
from mprunner.shm import Block, attach
from mprunner.stepping import outbox
from mprunner.stepping.streams import Streams
from mprunner.vector import actions, infos, lane
from mprunner.workers.channel import Spinner
from mprunner.workers.objects import Objects
from mprunner.workers.pulse import Pulse

OBS = ("obs",)
_SMALL_BYTES = 1 << 16  # up to here a longer reply costs less than a second exchange

End: TypeAlias = tuple[int, bool, bool, tuple[Any, infos.Info] | None]
"""An env, `terminated`, `truncated`, and its last observation and info if it was reset at once."""

Reply: TypeAlias = tuple[list[float], list[End], infos.Packed, outbox.Manifest | None]
"""Rewards, ended episodes, infos, and the variable-size part of the observations."""

Errand: TypeAlias = tuple[int, Callable[..., Any], bytes]
"""An env, a function to call with it, and the pickle of the further arguments."""


@dataclass(frozen=True)
class Setup:
    sources: dict[int, make.Source]
    mode: AutoresetMode
    own_process: bool
    replaceable: bool
    replayed: list[Errand]  # for a replacement: what `set_attr` has set
    seeds: dict[int, int | None]  # for a replacement: each env's first seed
    registry: make.Registry = field(default_factory=make.Registry)


class VectorHost(Objects):
    """`step` and `reset` serve consecutive envs, and write their observations into a block of the parent's.

    A worker that replaces a dead one answers them with None until it is told, by `recall`, where
    the envs stood.
    """

    def __init__(self, setup: Setup, pulse: Pulse) -> None:
        self._setup = setup
        self._streams = Streams(seeds.root_of(None, "seed"))
        if setup.own_process:  # or every fork would draw the same numbers from `numpy.random`
            self._streams.activate()
        super().__init__({env: functools.partial(self._make, source) for env, source in setup.sources.items()}, pulse)
        first = next(iter(self.objects.values()))
        self._observations, self._actions = Codec(first.observation_space, "obs"), Codec(first.action_space, "action")
        self._steps = {index: pulse.beating(env.step) for index, env in self.objects.items()}
        self._latest: dict[int, Any] = {}
        self._due: set[int] = set()  # envs whose next step is a reset
        self._held: dict[int, outbox.Pieces] = {}
        self._unknown, self._spinner = set(setup.seeds), Spinner()
        self.apply(setup.replayed)
        for env, seed in setup.seeds.items():
            self._call_for(env, functools.partial(self._reset, env, seed=seed))

    def _make(self, source: make.Source) -> Any:
        env = make.make(source)
        if any(getattr(env, "unwrapped", env) is getattr(other, "unwrapped", other) for other in self.objects.values()):
            raise ValueError("env_fns: expected a new env from each call, found the same one twice; make it inside")
        return env

    def _stop(self, index: int) -> None:
        self._call_for(index, getattr(self.objects[index], "close", lambda: None))

    def _blame(self, error: Exception, index: int) -> None:
        blame(error, f"env {index}")

    def describe(self) -> list[tuple[Any, Any]]:
        """Each env's observation and action space."""
        return [(env.observation_space, env.action_space) for env in self.objects.values()]

    def apply(self, errands: list[Errand]) -> list[Any]:
        return [
            self._call_for(env, functools.partial(function, self.objects[env], *pickling.loads(args)))
            for env, function, args in errands
        ]

    def reset(
        self, block: Block, row: int, first: int, count: int, wanted: list[bytes | None], seed: int | None
    ) -> Reply | None:
        """`wanted` has the pickled keywords of each env's reset, or None to leave that env as it is."""
        if any(kwargs is None and env in self._unknown for env, kwargs in enumerate(wanted, first)):
            return None
        if seed is not None and self._setup.own_process:
            self._streams.reseed(seed)
        columns, found = self._columns(block, row, count), []
        for env, kwargs in enumerate(wanted, first):
            self._pulse.check()
            try:
                found.append({} if kwargs is None else self._reset(env, **pickling.loads(kwargs)))
                self._observations.write(columns, env - first, self._latest[env])
            except Exception as error:
                self._blame(error, env)
                raise
            self._unknown.discard(env)
        return [], [], infos.pack(found), self._manifest(first, columns)

    def _reset(self, env: int, **kwargs: Any) -> Any:
        result = self.objects[env].reset(**kwargs)
        if not isinstance(result, tuple) or len(result) != 2:
            raise mismatch("reset", "(obs, info)", result)
        self._pulse.beat()
        self._latest[env], self._steps[env] = result[0], self._pulse.beating(self.objects[env].step)
        self._due.discard(env)
        return result[1]

    def step(self, block: Block, row: int, first: int, count: int, packed: list[Any]) -> Reply | None:
        if self._unknown and not self._unknown.isdisjoint(range(first, first + count)):
            return None
        columns, plain = self._columns(block, row, count), self._observations.plain
        column, dtype, shape = (None, None, None) if plain is None else (columns[0], plain.dtype, plain.shape)
        steps, latest, due, check, ndarray = self._steps, self._latest, self._due, self._pulse.check, np.ndarray
        rewards, ends, found, env = [], [], [], first
        try:
            for env, action in enumerate(actions.unpack(self._actions, packed, count), first):
                check()
                if env in due:
                    reward, info = 0.0, self._reset(env)
                else:
                    latest[env], reward, terminated, truncated, info = steps[env](action)
                    if type(reward) is not float:
                        reward = as_reward(reward)
                    if terminated or truncated:
                        flags = bool(terminated), bool(truncated)
                        final, info = self._end(env, info)
                        ends.append((env, *flags, final))
                obs = latest[env]
                if type(obs) is ndarray and obs.dtype is dtype and obs.shape == shape:
                    column[env - first] = obs  # type: ignore[index]
                else:
                    self._observations.write(columns, env - first, obs)
                rewards.append(reward)
                found.append(info)
        except Exception as error:
            self._blame(error, env)
            raise
        return rewards, ends, infos.pack(found), None if plain else self._manifest(first, columns)

    def linger(self, block: Block, spins: bool) -> Reply | None:
        return lane.linger(block, self.step, self._spinner if spins else None)  # type: ignore[no-any-return]

    def _end(self, env: int, info: Any) -> tuple[tuple[Any, infos.Info] | None, Any]:
        """The episode's last observation and info if the env is reset now, and the info to report."""
        if self._setup.mode is AutoresetMode.SAME_STEP:
            final = copy.deepcopy((self._latest[env], info or {}))  # the reset may reuse either object
            return final, self._reset(env)
        if self._setup.mode is AutoresetMode.NEXT_STEP:
            self._due.add(env)
        return None, info

    def _columns(self, block: Block, row: int, count: int) -> list[np.ndarray]:
        shared = attach(block)
        if self._observations.fixed:
            return [column[row : row + count] for column in shared.values()]
        keys = [(*OBS, at) for at in range(len(self._observations.leaves))]
        return [shared[key][row : row + count] if key in shared else np.empty(count, object) for key in keys]

    def _manifest(self, first: int, columns: list[np.ndarray]) -> outbox.Manifest | None:
        if self._observations.fixed:
            return None
        pieces = {key: [values] for key, values in self._observations.pack(OBS, columns).items() if len(key) > 2}
        self._held[first] = pieces
        # What a worker holds dies with it, and its replacement could not deliver.
        by_value = self._setup.replaceable or sum(values.nbytes for (values,) in pieces.values()) <= _SMALL_BYTES
        return outbox.manifest(pieces, 1, by_value)

    def deliver(self, moves: list[outbox.Move]) -> None:
        outbox.deliver(self._held, moves)

    def recall(self, states: dict[int, tuple[Any, bool]]) -> None:
        """Take over from a dead worker: each env's last reported observation, and whether its episode had ended."""
        for env in self._unknown.intersection(states):
            obs, ended = states[env]
            self._latest[env] = obs
            self._unknown.discard(env)
            if ended:
                self._due.add(env)
            else:
                self._steps[env] = functools.partial(_lost_step, obs)


def _lost_step(obs: Any, action: Any) -> tuple[Any, float, bool, bool, infos.Info]:
    return obs, 0.0, False, True, {"worker_restarted": True}
