"""`ReplayBuffer`: the public face of the package."""

from __future__ import annotations

import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Self

import gymnasium
import numpy as np

from mprunner import arguments
from mprunner.engine.collector import Collector
from mprunner.envs.spaces import Codec, VariableLeaf
from mprunner.jobs import fill
from mprunner.policy.skeleton import ParentOnly
from mprunner.replay import files
from mprunner.replay.adding import Adder, End, steps_of
from mprunner.replay.filling import Fillers, Filling, Mark
from mprunner.replay.links import Span
from mprunner.replay.sample import Sample
from mprunner.replay.spare import Spare
from mprunner.replay.store import Store
from mprunner.results import Episode, History, Rollout

_SETTINGS = ("capacity", "n_step", "gamma", "frame_stack")
_SPACES = ("observation_space", "action_space")


class ReplayBuffer(ParentOnly):
    """The newest `capacity` transitions, in shared memory, with each observation stored once.

    `runner.fill(buffer, policy, steps)` has workers write into it, and `add` takes any result.
    Threads may share it: writers take turns, and sampling goes on during a `fill`. Its memory is
    freed when it is dropped. A policy may hold one, and travels to the workers without it.

    Args:
        capacity: the number of transitions, of all envs together.
        observation_space: one env's, of a fixed size. So is `action_space`.
        n_step: the most steps that a sampled transition spans.
        gamma: the discount for one step.
        frame_stack: the number of frames that the env stacks along the first axis of each
            observation, oldest first. Each frame is then stored once.
    """

    def __init__(
        self,
        capacity: int,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int | None = None,
    ) -> None:
        capacity = arguments.integer("capacity", capacity)
        self._n_step, self._gamma = arguments.integer("n_step", n_step), arguments.fraction("gamma", gamma)
        observations = _fixed_codec(observation_space, "obs", "observation_space")
        self._frame_stack = None if frame_stack is None else _checked_frame_stack(frame_stack, observations)
        actions = _fixed_codec(action_space, "action", "action_space")
        self._store = store = Store(capacity, observations, actions, self._frame_stack)
        self._adder, self._fillers, self._rng = Adder(store), Fillers(store), np.random.default_rng(0)

    @property
    def capacity(self) -> int:
        return self._store.links.capacity

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        return self._store.observations.space

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        return self._store.actions.space

    @property
    def n_step(self) -> int:
        return self._n_step

    @property
    def gamma(self) -> float:
        return self._gamma

    @property
    def frame_stack(self) -> int | None:
        return self._frame_stack

    @property
    def nbytes(self) -> int:
        """The memory that it takes. Only the part for episodes' first observations ever grows."""
        return self._store.nbytes

    def __len__(self) -> int:
        """The number of transitions that can be sampled."""
        self._store.require_owner()
        with self._store.lock:
            return len(self._store.links)

    def __repr__(self) -> str:
        return f"ReplayBuffer({len(self)} of {self.capacity} transitions)"

    def add(self, data: History | Rollout | Episode, *, stream: Hashable = None) -> None:
        """Copy `data` in. If it does not fit the spaces, nothing changes.

        `stream` names the sequence that these rows continue, such as an env's index, so that n-step
        returns run on from its last `add`. Without it a `Rollout` continues the last such `Rollout`,
        and a `History` stands alone. Either way a row continues another only if the episode is still
        running and its `obs` is that row's `next_obs`.
        """
        try:
            hash(stream)
        except TypeError:
            raise TypeError(f"stream: expected something hashable, found {stream!r:.80}") from None
        steps = steps_of(data, self._store.observations, self._store.actions)
        self._adder.add(steps, stream, stream is not None or isinstance(data, Rollout))

    def sample(self, batch_size: int, rng: np.random.Generator | None = None) -> Sample:
        """`batch_size` transitions, drawn uniformly and with replacement.

        Without `rng` the buffer uses a generator of its own, which starts alike in every run.
        """
        batch_size = arguments.integer("batch_size", batch_size)
        if not (rng is None or isinstance(rng, np.random.Generator)):
            raise TypeError(f"rng: expected a generator such as numpy.random.default_rng(seed), found {rng!r:.80}")
        store, rows, links = self._store, self._store.rows, self._store.links
        store.require_owner()
        with store.lock:
            if not len(links):
                raise ValueError("sample: the buffer is empty; call runner.fill(buffer, ...) or buffer.add(...) first")
            drawn = links.draw(batch_size, self._rng if rng is None else rng)
            slots = drawn % rows.size
            last, reward, discount = links.follow(slots, self._n_step, self._gamma)
            obs, next_obs, terminated = links.obs(slots), links.next_obs(last), rows.terminated.take(last)
            action = store.actions.join([column.take(slots, 0) for column in rows.actions])
        discount[terminated] = 0
        join = store.observations.join
        return Sample(join(obs), action, reward, join(next_obs), terminated, discount, drawn % links.capacity)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the buffer to the file `path`. If that fails, an earlier file there stays as it was."""
        store, links = self._store, self._store.links
        bounds: dict[str, np.ndarray] = {}
        header = {name: getattr(self, name) for name in _SETTINGS}
        for name in _SPACES:
            header[name] = files.describe_space(getattr(self, name), name, bounds)
        store.require_owner()
        with store.turn:
            ends = [(name, end) for name, end in self._adder.ends.items() if isinstance(name, str | int | None)]
            header |= {
                "span": links.span,
                "spare": (links.spare.size, links.spare.oldest, links.spare.end),
                "streams": [(name, end.row, end.running.tolist()) for name, end in ends],
                "fills": self._fillers.marks(),
                "rng": self._rng.bit_generator.state,
            }
            files.write(Path(path), header, bounds | self._arrays())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The buffer that `save` wrote to `path`. Runs no pickle. A damaged file raises `ValueError`."""
        with files.reading(Path(path)) as reader:
            header = reader.header
            settings = {name: header[name] for name in _SETTINGS}
            settings.update((name, files.build_space(header[name], name, reader)) for name in _SPACES)
            buffer = cls(**settings)
            links = buffer._store.links
            links.span, links.spare = Span(*header["span"]), Spare(links.rows.frames, header["spare"][0])
            links.spare.oldest, links.spare.end = header["spare"][1:]
            for name, array in buffer._arrays().items():
                reader.read_into(name, array)
            buffer._adder.ends.update((name, End(row, np.array(on, bool))) for name, row, on in header["streams"])
            buffer._fillers.loaded = [Mark(*mark) for mark in header["fills"]]
            buffer._rng.bit_generator.state = header["rng"]
        return buffer

    def _arrays(self) -> dict[str, np.ndarray]:
        """Views of all that has been written, by its name in a file."""
        rows, links = self._store.rows, self._store.links
        columns = {"reward": rows.reward, "terminated": rows.terminated}
        columns |= {"sources": links.sources, "after": links.after, "hole": links.hole}
        columns |= {f"frame.{at}": column for at, column in enumerate(rows.frames)}
        columns |= {f"action.{at}": column for at, column in enumerate(rows.actions)}
        spare = {f"spare.{at}": column for at, column in enumerate(links.spare.frames)}
        return {name: column[: links.span.head] for name, column in columns.items()} | spare

    def __reduce__(self) -> Any:
        raise TypeError("a ReplayBuffer lives in this process's shared memory; keep it with buffer.save(path)")


def _fixed_codec(space: gymnasium.Space[Any], name: str, argument: str) -> Codec:
    if not isinstance(space, gymnasium.Space):
        raise TypeError(f"{argument}: expected a gymnasium.spaces.Space, found {space!r:.80}")
    codec = Codec(space, name)
    variable = [leaf.name for leaf in codec.leaves if isinstance(leaf, VariableLeaf)]
    if variable or not codec.leaves:
        raise TypeError(
            f"{argument}: expected Box, Discrete, MultiDiscrete or MultiBinary spaces, alone or in a Dict or Tuple, "
            f"found {f'the variable-size {variable[0]} in ' if variable else ''}{space}"
        )
    return codec


def _checked_frame_stack(frame_stack: Any, observations: Codec) -> int:
    depth = arguments.integer("frame_stack", frame_stack)
    for leaf in observations.leaves:
        if leaf.shape[:1] != (depth,):
            raise ValueError(
                f"frame_stack: expected {leaf.name} to have {depth} frames along its first axis, as "
                f"FrameStackObservation(env, {depth}) gives, found shape {leaf.shape}"
            )
    return depth


@fill.reserve.register
def _reserve(buffer: ReplayBuffer, collector: Collector, steps: int) -> Filling:
    return Filling(buffer._store, buffer._fillers, collector, steps)
