"""`record`, which collects a policy's episodes on every core and stores them as a dataset."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from mprunner import arguments, seeds
from mprunner.choices import Compression
from mprunner.datasets import description, encoding, origins, resuming, twins
from mprunner.datasets.compression import AUTO, checked
from mprunner.datasets.constants import constants_of, without_moving
from mprunner.datasets.dataset import Dataset
from mprunner.datasets.folder import Folder
from mprunner.datasets.locations import Target, path_and_id
from mprunner.datasets.metadata import checked_entries, new_metadata, require_same_spaces
from mprunner.datasets.progress import Bar
from mprunner.datasets.writer import Writer
from mprunner.infos.entries import value_at
from mprunner.jobs.episodes import plan_for
from mprunner.jobs.plan import Plan
from mprunner.jobs.probe import warn_if_envs_remember
from mprunner.multi import MultiEpisodeRunner, collector_of, play_episodes, with_runners
from mprunner.shm import Key

MAX_EPISODES = 10**9 - 1  # shards have nine digits in their names
_PROGRESS = ("total_episodes", "total_steps", "dataset_size", "mprunner")


@dataclasses.dataclass(frozen=True)
class _Goal:
    """How many episodes or steps a recording is to have."""

    unit: str  # "episodes" or "steps"
    count: int

    @classmethod
    def checked(cls, episodes: int | None, steps: int | None, seed: Any, options: Any, repeats: int) -> _Goal:
        if (episodes is None) == (steps is None):
            raise ValueError(f"expected either episodes or steps, found episodes={episodes!r} and steps={steps!r}")
        if episodes is None:
            if hasattr(seed, "__len__") or arguments.is_list(options):
                raise ValueError("steps: a list of seeds or options needs a known number of episodes; pass episodes")
            return cls("steps", arguments.integer("steps", steps))
        if arguments.integer("episodes", episodes) * repeats > MAX_EPISODES:
            raise ValueError(f"episodes: expected at most {MAX_EPISODES // repeats}, found {episodes}")
        return cls("episodes", int(episodes) * repeats)

    def progress(self, writer: Writer, recording: dict[str, Any]) -> int:
        if self.unit == "steps":
            return writer.steps - int(recording.get("first_step", 0))
        return writer.episodes - int(recording.get("first", 0))


@dataclasses.dataclass(frozen=True)
class _Start:
    """The three ways to start a recording: with a new dataset, where the last one stopped, or after it.

    Each returns the episodes to play and the metadata to go on from. `stored` is the metadata that the dataset has now.
    """

    runner: MultiEpisodeRunner
    policy: Any
    plan: Plan
    has_seed: bool
    compression: str | None
    fresh: dict[str, Any]  # the metadata of an empty dataset
    users_entries: dict[str, Any]  # of that

    def first(self, append: bool) -> tuple[Plan, dict[str, Any]]:
        """Start a new dataset."""
        return self.plan, self._with(self.fresh, self._recording(self.plan, {}) | ({"first": 0} if append else {}))

    def is_under_way(self, stored: dict[str, Any]) -> bool:
        """Tell whether the last recording is that of an earlier try of this call with `append`."""
        if "first" not in stored.get("mprunner", {}).get("recording", {}):
            return False
        return not stored["mprunner"]["complete"] or not resuming.changes(stored, self._as_resumed(stored)[1])

    def resumed(self, stored: dict[str, Any]) -> tuple[Plan, dict[str, Any]]:
        """Go on with the last recording, if it has the same settings."""
        plan, fresh = self._as_resumed(stored)
        resuming.require_same_settings(stored, fresh)
        first = resuming.recording_of(stored).get("first", 0)
        fresh["mprunner"]["recording"]["constants"] = resuming.recording_of(stored).get("constants", {})
        merged = stored if first else stored | fresh | {key: stored[key] for key in _PROGRESS}
        return dataclasses.replace(plan, start=stored["total_episodes"] - first), merged

    def _as_resumed(self, stored: dict[str, Any]) -> tuple[Plan, dict[str, Any]]:
        root = resuming.recording_of(stored)["root"]
        plan = self.plan if self.has_seed else dataclasses.replace(self.plan, root=root)
        return plan, self._with(self.fresh, self._recording(plan, stored))

    def appended(
        self, stored: dict[str, Any], dataset: Dataset, described: description.EnvDescription
    ) -> tuple[Plan, dict[str, Any]]:
        """Add a further recording, if the dataset has the same env."""
        self._require_appendable(stored, dataset, described)
        plan, earlier = self.plan, origins.recordings(stored)
        if not self.has_seed:  # a new runner would otherwise play the first recording's episodes again
            plan = dataclasses.replace(plan, root=seeds.derive(plan.root, "append", stored["total_episodes"]))
        recording = self._recording(plan, stored)
        recording |= {"first": stored["total_episodes"], "first_step": stored["total_steps"]}
        recording |= {"dataset": self.fresh["dataset_id"], "metadata": self.users_entries}
        merged = self._with(stored, recording)
        merged["mprunner"]["earlier_recordings"] = earlier
        return plan, merged

    def _require_appendable(
        self, stored: dict[str, Any], dataset: Dataset, described: description.EnvDescription
    ) -> None:
        if "mprunner" not in stored:
            raise ValueError(
                f"append: mprunner did not write {dataset.id!r}, and cannot add to its files safely. "
                f"Append to a copy: datasets.combine([{dataset.id!r}], new_id)"
            )
        require_same_spaces(dataset, described.observation_space, described.action_space, "the runner's")
        changes = resuming.differences(resuming.spec_of(stored), resuming.spec_of(self.fresh))
        if changes and stored.get("env_spec"):
            raise ValueError(
                f"append: {dataset.id!r} has another {', '.join(changes)}. Record under another id, and combine the two"
            )

    def _recording(self, plan: Plan, stored: dict[str, Any]) -> dict[str, Any]:
        compression = self.compression
        if compression == AUTO and (earlier := origins.recordings(stored)):
            compression = earlier[-1]["settings"]["compression"]
        settings = resuming.settings_of(self.runner, self.policy, plan, compression)
        return {"root": plan.root, "settings": settings, "constants": constants_of(self.policy)}

    def _with(self, metadata: dict[str, Any], recording: dict[str, Any]) -> dict[str, Any]:
        return metadata | {"mprunner": metadata["mprunner"] | {"recording": recording}}


def record(
    runner: MultiEpisodeRunner,
    policy: Any,
    dataset_id: Target,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seed: seeds.Seed = None,
    options: Any = None,
    root: str | os.PathLike[str] | None = None,
    resume: bool = False,
    metadata: Mapping[str, Any] | None = None,
    compression: Compression | None = AUTO,
    append: bool = False,
    ordered: bool = True,
    repeats: int = 1,
    policy_seed: int | np.random.SeedSequence | None = None,
) -> Dataset:
    """Play a policy's episodes on every core, and write them as a Minari dataset.

    The episodes are the same that `runner.episodes` would give. They are committed to the disk every two seconds, and
    when an exception ends the call. Committed episodes survive however the process ends.

    Args:
        runner: The `MultiEpisodeRunner` whose envs play.
        policy: The policy, as for `MultiEpisodeRunner.rollout`.
        dataset_id: An id of the form `(namespace/)name-vN`, or the dataset's folder as a `Path`.
        episodes: The number of starts to play. Each start gives `repeats` episodes in a row.
        steps: An alternative to `episodes`, which stores whole episodes until they have at least this many steps.
        seed: As for `MultiEpisodeRunner.episodes`. A list needs `episodes`. With None, a resumed run keeps its seed.
        options: One dict for every reset, or a list with a dict for each of `episodes`.
        root: The folder of all datasets. The default is `$MINARI_DATASETS_PATH`, or else `~/.minari/datasets`.
        resume: Whether to go on with the dataset if it exists, up to the same or a larger size.
        metadata: Further JSON entries for Minari's metadata, such as "algorithm_name" or "author".
        compression: "auto" compresses images, or keeps the setting of an existing dataset. "gzip" and "lzf" compress
            every large array, and None compresses nothing. All are lossless.
        append: Whether to add a further recording to the dataset if it exists. The new recording may have another
            policy and seed, and `episodes` or `steps` counts the new recording alone.
        ordered: False lets a free env take the next episode at once. The episodes are still stored in the order of
            their starts.
        repeats: How often each start is played in a row, with independent samples of the policy.
        policy_seed: A seed that gives other samples of the policy from the same starts.

    Returns:
        The opened `Dataset`.

    Raises:
        FileExistsError: The dataset exists, and neither `resume` nor `append` is set.
        ValueError: Both or neither of `episodes` and `steps` are given, the dataset was recorded with other settings,
            or `append` would store the same episodes again.
        TypeError: Minari cannot hold one of the env's spaces.
        RuntimeError: Another writer is at work on the dataset.
    """
    if not isinstance(runner, MultiEpisodeRunner):
        raise TypeError(f"runner: expected a MultiEpisodeRunner, found {runner!r:.80}")
    goal = _Goal.checked(episodes, steps, seed, options, arguments.integer("repeats", repeats))
    path, dataset_id = path_and_id(dataset_id, root)
    collector = collector_of(runner)
    if any(keys[0] == encoding.EXTRAS for keys in collector.config.rules.info_paths):
        raise ValueError(f"info_keys: a dataset keeps the policy's extras as {encoding.EXTRAS!r}; rename that key")
    method, described = checked(compression), description.EnvDescription.of(runner, "runner")
    fresh = new_metadata(dataset_id, described, metadata)
    with contextlib.closing(Folder(dataset_id, path)) as folder:
        if not (resume or append):
            folder.require_absent(
                "pass resume=True (--resume) to go on with it or append=True (--append) to add to it, "
            )
        stored = folder.stored()
        n_runners = None
        if resume and stored is not None and (not append or not stored.get("mprunner", {}).get("complete", True)):
            n_runners = resuming.n_runners_of(stored, runner.n_envs)
        earlier = None  # the dataset that a new recording is added to
        with with_runners(runner, n_runners) as collector:
            count = -(-min(goal.count, MAX_EPISODES) // repeats)
            plan = plan_for(collector, "record", count, seed, options, ordered, repeats, policy_seed)
            warn_if_envs_remember(collector, "record")
            start = _Start(runner, policy, plan, seed is not None, method, fresh, checked_entries(metadata, []))
            if stored is None:
                plan, fresh = start.first(append)
            elif not append or (resume and start.is_under_way(stored)):
                plan, fresh = start.resumed(stored)
                _check_end(runner, policy, plan, goal, Dataset(folder.path), fresh["mprunner"]["recording"])
            else:
                plan, fresh = start.appended(stored, earlier := Dataset(folder.path), described)
        recording = fresh["mprunner"]["recording"]
        with Writer(folder, fresh, recording["settings"]["compression"]) as writer:
            if goal.progress(writer, recording) < goal.count:
                unseen = list(collector.config.rules.info_paths)
                with contextlib.closing(play_episodes(runner, policy, plan)) as played:
                    new = played if earlier is None else twins.unless_twin(played, earlier)
                    new = new if collector.central is None else without_moving(recording["constants"], policy, new)
                    _fill(writer, new, goal, recording, dataset_id, unseen)
                _warn_of_unseen(unseen)
    return Dataset(folder.path)


def _check_end(
    runner: MultiEpisodeRunner, policy: Any, plan: Plan, goal: _Goal, dataset: Dataset, recording: dict[str, Any]
) -> None:
    """Raise unless an unbroken run would have stored the last episode of `dataset` too."""
    if not plan.start:
        return
    last, steps = dataset[-1], dataset.total_steps - recording.get("first_step", 0)
    least = plan.start if goal.unit == "episodes" else steps - len(last) + 1
    if goal.count < least:
        raise ValueError(
            f"{goal.unit}: {dataset.id!r} holds more already, so expected at least {least}, found {goal.count}"
        )
    resuming.require_same_episode(runner, policy, plan, last)


def _has(info: dict[Any, Any], path: Key) -> bool:
    """Tell whether any row of `info` has the entry at `path`."""
    mask = value_at(info, (*path[:-1], f"_{path[-1]}"))
    return mask is not ... and bool(mask.any())


def _warn_of_unseen(paths: list[Key]) -> None:
    if paths:
        keys = [path[0] if len(path) == 1 else path for path in paths]
        arguments.warn(
            f"record: no step or reset had the info_keys {keys}. Check their spelling against the env's info"
        )


def _fill(writer: Writer, episodes: Any, goal: _Goal, recording: dict[str, Any], name: str, unseen: list[Key]) -> None:
    """Write `episodes` until the goal is reached, and remove from `unseen` the paths of the infos that appear."""
    unit, done = f" {goal.unit}", goal.progress(writer, recording)
    with Bar(desc=name, total=goal.count, initial=done, unit=unit, disable=None) as bar:
        for episode in episodes:
            writer.add(episode, {})
            unseen[:] = [path for path in unseen if not (_has(episode.info, path) or _has(episode.reset_info, path))]
            del episode  # its part of the ring is free for the next
            before, done = done, min(goal.progress(writer, recording), goal.count)
            bar.update(done - before)
            if done == goal.count:
                break
