"""`ReplayBuffer`, which checks arguments and passes them on to the rest of the package."""

from __future__ import annotations

import functools
import multiprocessing.util
import os
import weakref
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, Self

import gymnasium
import numpy as np

from mprunner import arguments
from mprunner.core.collector import Collector
from mprunner.errors import SpaceMismatch
from mprunner.jobs import fill
from mprunner.replay import files
from mprunner.replay.contents import FOLDER_VERSION, Contents, settings_in
from mprunner.replay.extras import checked_names
from mprunner.replay.folder import HEADER, Folder, identity_of
from mprunner.replay.priorities import checked_priorities
from mprunner.replay.reservation import FillReservation, require_room_for_agents
from mprunner.replay.sample import Sample, Sequences, numbers_of
from mprunner.replay.steps import reward_shape_of
from mprunner.replay.storage import Storage
from mprunner.replay.store import Settings, Store
from mprunner.results import Episode, History, Rollout, parts_of
from mprunner.serialize.pickling import ParentOnly
from mprunner.spaces.codec import Codec, VariableLeaf
from mprunner.spaces.forms import ObjectForm

_USUAL_BETA = 0.4

_in_folders: weakref.WeakValueDictionary[object, ReplayBuffer] = weakref.WeakValueDictionary()


class ReplayBuffer(ParentOnly):
    """Keeps the newest `capacity` transitions in shared memory or in files, and stores each observation once.

    `MultiEpisodeRunner.fill` has the workers write into a buffer, and `add` copies a result in. `len(buffer)` is the
    number of transitions that can be sampled.

    Threads may share a buffer. Writers then take turns, and sampling goes on during a `fill`. Using a buffer in a
    forked process raises `ClosedError`. A policy may hold a buffer, and reaches the workers without it. The memory is
    reserved at once, and freed when the buffer is dropped.

    Args:
        capacity: The most transitions to keep, of all envs together.
        observation_space: The observation space of one env, made of Gymnasium's own spaces.
        action_space: The action space of one env, made of Gymnasium's own spaces.
        n_step: The most steps that a sampled transition spans.
        gamma: The discount for one step, from 0 to 1.
        frame_stack: The number of frames that the env stacks along the first axis of each observation, oldest first.
            Each frame is then stored once.
        extras: The names of what else to store with each transition. An output of the policy goes by its own name, an
            input of the policy by "inputs.SOURCE", and an entry of the step's info by "info.KEY".
        alpha: An exponent from 0 to 1, with which a transition is sampled in proportion to `priority ** alpha`. None
            samples uniformly.
        path: A new folder, in whose files the transitions then lie. The buffer may then be larger than memory, and
            `load` opens it again however the process has ended.

    Raises:
        TypeError: A space is a custom space whose values are not strings.
        ValueError: The observations do not have `frame_stack` frames along their first axis.
        MemoryError: The buffer does not fit in memory.
        FileExistsError: The folder `path` is not empty.
        OSError: The buffer does not fit on the disk.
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
        extras: Iterable[str] = (),
        alpha: float | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        capacity = arguments.integer("capacity", capacity)
        n_step, gamma = arguments.integer("n_step", n_step), arguments.fraction("gamma", gamma)
        observations = _codec(observation_space, "obs", "observation_space")
        frame_stack = None if frame_stack is None else _checked_frame_stack(frame_stack, observations)
        actions = _codec(action_space, "action", "action_space")
        alpha = None if alpha is None else arguments.fraction("alpha", alpha)
        settings = Settings(capacity, n_step, gamma, frame_stack, checked_names(extras), alpha)
        if path is None:
            self._contents = Contents(settings, observations, actions, Storage())
            return
        folder = path if isinstance(path, Folder) else Folder.create(_absolute(path))
        try:
            self._contents = Contents(settings, observations, actions, folder)
            if folder.is_new:
                self._contents.flush()
                self._close_at_end(folder)
        except BaseException:
            if folder.is_new:
                folder.abandon()
            raise

    def _close_at_end(self, folder: Folder) -> None:
        """Have a folder flushed when the buffer is dropped or the process ends, also one of `multiprocessing`'s."""
        multiprocessing.util.Finalize(self, self._contents.close_quietly, exitpriority=0)
        _in_folders[os.getpid(), folder.identity] = self

    @property
    def _store(self) -> Store:
        return self._contents.store

    @property
    def capacity(self) -> int:
        """The most transitions that the buffer keeps."""
        return self._store.settings.capacity

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        """The observation space of one env."""
        return self._store.observations.space

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        """The action space of one env."""
        return self._store.actions.space

    @property
    def n_step(self) -> int:
        """The most steps that a sampled transition spans."""
        return self._store.settings.n_step

    @property
    def gamma(self) -> float:
        """The discount for one step."""
        return self._store.settings.gamma

    @property
    def frame_stack(self) -> int | None:
        """The number of frames in each observation, or None."""
        return self._store.settings.frame_stack

    @property
    def extras(self) -> tuple[str, ...]:
        """The names of what else is stored with each transition."""
        return self._store.settings.extras

    @property
    def alpha(self) -> float | None:
        """The exponent of the priorities, or None if the buffer samples uniformly."""
        return self._store.settings.alpha

    @property
    def path(self) -> Path | None:
        """The folder of a buffer in files, or None for a buffer in memory."""
        return self._contents.storage.path

    @property
    def nbytes(self) -> int:
        """The bytes that the buffer takes, in memory or in files. The first use of extras or sequences adds more."""
        return self._store.nbytes

    def __len__(self) -> int:
        """Return the number of transitions that can be sampled."""
        with self._store.locked():
            return len(self._store.links)

    def __repr__(self) -> str:
        where = "" if self.path is None else f" in {self.path}"
        return f"ReplayBuffer({len(self._store.links)} of {self.capacity} transitions{where})"

    def add(self, data: History | Rollout | Episode | Iterable[Episode], *, stream: Hashable = None) -> None:
        """Copy the transitions of a result or a dataset into the buffer.

        A transition continues an earlier transition only if it is the same env's very next step. In a turn-based game,
        a move whose outcome has yet to come is stored when the next batch is added.

        Args:
            data: A `History`, `Rollout` or `Episode` of one agent, or a `Dataset`, which is added episode by episode.
            stream: A name for the sequence that these steps continue, such as an env's index, so that n-step returns
                run on from the last `add` with that name. A `Rollout` needs no name, and a `History` without a name
                stands alone.

        Raises:
            SpaceMismatch: The data does not fit the spaces, or lacks one of `extras`. Nothing is added, except for the
                earlier episodes of a dataset.
            TypeError: The data has several agents. Add `data.agent(name)` instead.
            ValueError: A `Rollout` has been flattened, or has more envs than `capacity`.
        """
        try:
            hash(stream)
        except TypeError:
            raise TypeError(f"stream: expected something hashable, found {stream!r:.80}") from None
        for at, one in enumerate(parts_of(data)):
            try:
                if isinstance(one, History | Rollout | Episode):
                    self._contents.expect_rewards(reward_shape_of(one))
                adder = self._contents.adder
                adder.add(one, adder.check(one), stream)
            except SpaceMismatch as error:
                if at:
                    error.add_note(f"in episode {at} of the dataset. Those before it have been added")
                raise
        if (total := getattr(data, "total_steps", 0)) > self.capacity:
            arguments.warn(
                f"add: the dataset has {total} steps, of which the buffer keeps only the last {self.capacity}"
            )

    def sample(
        self, batch_size: int, rng: np.random.Generator | None = None, *, beta: float | None = None
    ) -> Sample[np.ndarray]:
        """Draw transitions with replacement, either uniformly or by priority if the buffer has `alpha`.

        Args:
            batch_size: The number of transitions.
            rng: The generator to draw with. By default the buffer uses its own, which starts alike in every run.
            beta: The exponent of the importance weights of a buffer with `alpha`, from 0 to 1. The default is 0.4.

        Returns:
            A `Sample` whose fields are `[batch_size, ...]`.

        Raises:
            ValueError: The buffer is empty, every priority is 0, or `beta` is given to a buffer without `alpha`.
        """
        batch_size, rng, store = arguments.integer("batch_size", batch_size), self._generator(rng), self._store
        if beta is not None and store.priorities is None:
            raise ValueError("beta: this buffer has no priorities. Make it with ReplayBuffer(..., alpha=0.6)")
        beta = _USUAL_BETA if beta is None else arguments.fraction("beta", beta)
        with store.locked():
            if not len(store.links):
                raise ValueError("sample: the buffer is empty; call runner.fill(buffer, ...) or buffer.add(...) first")
            if store.priorities is None:
                return store.transitions(store.links.draw(batch_size, rng))
            numbers, weight = store.priorities.draw(batch_size, beta, rng)
            sample = store.transitions(numbers)
        sample.weight = weight
        return sample

    def gather(self, index: Any) -> Sample[np.ndarray]:
        """Read the transitions that are now at the given places.

        Args:
            index: Integers of any shape, such as the `index` of a `Sample` or of an `EpisodeStats`.

        Returns:
            A `Sample` whose fields are `[*index.shape, ...]`. A single integer gives `[1, ...]`.

        Raises:
            IndexError: A place holds no transition.
        """
        store = self._store
        with store.locked():
            numbers = np.atleast_1d(store.links.numbers_at(index))
            return store.transitions(numbers)

    def update_priorities(self, sample: Sample, priorities: Any) -> None:
        """Give new priorities to the transitions of a sample. Transitions that have since been overwritten are skipped.

        Args:
            sample: The whole `Sample` that `sample` or `gather` returned, or its `torch()`.
            priorities: An array or a tensor of `[B]`, with numbers from 0 to 1e250. A transition of priority 0 is never
                drawn.

        Raises:
            ValueError: The buffer has no `alpha`, the sample is from another buffer, or the priorities have the wrong
                shape or are out of range.
            TypeError: `sample` is not a `Sample`, or was put together from its fields.
        """
        store = self._store
        if store.priorities is None:
            raise ValueError("update_priorities: this buffer has none. Make it with ReplayBuffer(..., alpha=0.6)")
        numbers = numbers_of(sample, store.storage.key)
        checked = checked_priorities(priorities, numbers.shape)
        with store.locked():
            store.storage.begin_change()
            store.priorities.update(numbers.reshape(-1), checked)

    def sample_sequences(
        self, batch_size: int, length: int, rng: np.random.Generator | None = None, *, within_episode: bool = False
    ) -> Sequences[np.ndarray]:
        """Draw sequences of consecutive steps of one env each, uniformly among all such sequences in the buffer.

        Args:
            batch_size: The number of sequences.
            length: The number of steps of each sequence.
            rng: The generator to draw with, as for `sample`.
            within_episode: Whether each sequence stays inside one episode. Otherwise it may run on into the env's next
                episode.

        Returns:
            `Sequences` whose fields are `[length, batch_size, ...]`.

        Raises:
            ValueError: The buffer has no sequence of this length.
        """
        batch_size, length = arguments.integer("batch_size", batch_size), arguments.integer("length", length)
        rng, store = self._generator(rng), self._store
        with store.locked():
            is_possible = length <= len(store.links)
            numbers = store.runs(bool(within_episode)).sequences(batch_size, length, rng) if is_possible else None
            if numbers is not None:
                return store.sequences(numbers)
        raise ValueError(
            f"length: the buffer has no {length} consecutive steps of one {'episode' if within_episode else 'env'} "
            f"among its {len(self)}. Fill it further, ask for fewer, or give `add` a `stream` for each env"
        )

    def future(self, index: Any, rng: np.random.Generator | None = None) -> np.ndarray:
        """Draw for each given step a step of the same episode, uniformly from that step to the episode's newest step.

        Args:
            index: The places of the steps, as integers of any shape.
            rng: The generator to draw with, as for `sample`.

        Returns:
            The places of the drawn steps, in the shape of `index`. Pass them to `gather` before the next write.

        Raises:
            IndexError: A place holds no transition.
        """
        rng, store = self._generator(rng), self._store
        with store.locked():
            numbers = store.links.numbers_at(index)
            later = store.runs(True).future(numbers.reshape(-1), rng)
        return np.reshape(later % self.capacity, numbers.shape)

    def _generator(self, rng: Any) -> np.random.Generator:
        if not (rng is None or isinstance(rng, np.random.Generator)):
            raise TypeError(f"rng: expected a generator such as numpy.random.default_rng(seed), found {rng!r:.80}")
        return self._contents.rng if rng is None else rng

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the buffer to one file, which `load` reads.

        Args:
            path: The file to write. If writing fails, an earlier file at this path stays as it was.

        Raises:
            IsADirectoryError: `path` is a folder.
        """
        if Path(path).is_dir():
            hint = "" if self.path is None else ". To bring the buffer's own folder up to date, call flush()"
            raise IsADirectoryError(f"path: expected the name of a file, found the folder {os.fspath(path)}{hint}")
        self._contents.save(Path(path))

    def flush(self) -> None:
        """Wait until the disk has all of a buffer in files, with its generator and the end of each sequence.

        If this and `runner.state_dict()` are the last things that a process does, a new process can go on bit for bit.
        For a buffer in memory it does nothing.
        """
        self._contents.flush()

    def close(self) -> None:
        """Flush the buffer, and let another process open its folder. Any later use raises `ClosedError`.

        The end of a `with` block does the same, and so do dropping the buffer and the end of the program.
        """
        self._contents.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, unflushed: bool = False) -> Self:
        """Read a saved buffer, or open the folder of a buffer in files. No pickle is run.

        A folder is used in place, by one process at a time. If this process has the folder open, that buffer is
        returned.

        Args:
            path: The file that `save` wrote, or the folder of a buffer that had a `path`.
            unflushed: Whether to open a folder whose last changes were not flushed, on another machine or after a
                restart of this machine. Such changes are whole unless the machine itself crashed, which the files
                cannot show.

        Raises:
            FileNotFoundError: There is no such file, or the folder holds no buffer.
            ValueError: The files are damaged, are of a later version, or need `unflushed=True`.
            RuntimeError: Another process has the folder open.
        """
        if _absolute(path).is_dir():
            return cls._open(_absolute(path), unflushed)
        with files.opened(Path(path)) as reader:
            if "folder" in reader.header:
                raise ValueError("it is only the header of one. Pass its folder")
            buffer = cls(**settings_in(reader))
            buffer._contents.restore_rows(reader)
            buffer._contents.restore_positions(reader)
        return buffer

    @classmethod
    def _open(cls, path: Path, unflushed: bool) -> Self:
        known = _in_folders.get((os.getpid(), identity_of(path)))
        if known is not None and known._store.owner is not None:
            if not isinstance(known, cls):
                raise RuntimeError(f"{path}: this process has it open as a {type(known).__name__}; close that first")
            return known
        folder = Folder.open(path)
        try:
            with files.opened(path / HEADER, "the header of an intact folder") as reader:
                if reader.header["folder"] != FOLDER_VERSION:
                    raise ValueError(f"the folder has the layout {reader.header['folder']}, of a later release")
                folder.read_notes()
                buffer = cls(**settings_in(reader), path=folder)
                buffer._contents.restore_positions(reader)
            if folder.may_be_torn() and not unflushed:
                raise ValueError(
                    f"{path}: its process ended without a flush, on another machine or before this one restarted. "
                    "The rows are whole unless that machine crashed or lost power. If it did not, pass unflushed=True"
                )
        except BaseException:
            folder.release()
            raise
        buffer._close_at_end(folder)
        return buffer

    def __reduce__(self) -> Any:
        raise TypeError("a ReplayBuffer lives in this process's shared memory; keep it with buffer.save(path)")


def _absolute(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"path: expected the name of a folder, found {path!r:.80}")
    return Path(path).expanduser().resolve()


def _codec(space: gymnasium.Space[Any], name: str, argument: str) -> Codec:
    """Return the codec of a space, or raise if a buffer cannot hold its values."""
    if not isinstance(space, gymnasium.Space):
        raise TypeError(f"{argument}: expected a gymnasium.spaces.Space, found {space!r:.80}")
    codec = Codec(space, name)
    if not codec.leaves:
        raise TypeError(f"{argument}: expected a space with at least one value, found {space}")
    if custom := _custom_parts(codec):
        raise TypeError(
            f"{argument}: expected Gymnasium's own spaces or one of strings, since a buffer stores no pickles. "
            f"Found the custom space of {custom[0]} in {space}"
        )
    return codec


def _custom_parts(codec: Codec) -> list[str]:
    variable = [leaf for leaf in codec.leaves if isinstance(leaf, VariableLeaf)]
    inner = [name for leaf in variable for part in leaf.codecs for name in _custom_parts(part)]
    return [leaf.name for leaf in variable if isinstance(leaf.form, ObjectForm)] + inner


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
def _reserve(buffer: ReplayBuffer, collector: Collector, steps: int) -> FillReservation:
    contents = buffer._contents
    contents.expect_rewards(collector.schema.reward_shape)
    return FillReservation(contents.store, contents.cursors, collector, steps)


@fill.make_adder.register
def _make_adder(
    buffer: ReplayBuffer, collector: Collector, steps: int, agents: list[Any]
) -> Callable[[Rollout], Callable[[], np.ndarray]]:
    require_room_for_agents(buffer._store, collector, steps, agents)
    buffer._contents.expect_rewards(())
    adder = buffer._contents.adder
    return lambda side: functools.partial(adder.add, side, adder.check(side), None)
