"""`Scorecard`: what a worker notes of each episode beside its return, for `evaluate` and for `repeats`."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mprunner.core.runner import Runner
from mprunner.envs.film import Film, frame_of
from mprunner.infos.summary import InfoSummary
from mprunner.policy.determinism import Promise
from mprunner.shm import Key


class Wanted(NamedTuple):
    """What a call wants to know of one policy's episodes."""

    infos: Mapping[Key, str] = {}  # the name of a reducer for each path
    starts: bool = False
    agents: bool = False
    videos: Mapping[int, Path] = {}  # by episode
    promise: Promise | None = None  # if the policy must not sample
    others_rest: bool = False  # whether envs whose episodes are not wanted sit out, as they do for a population
    statistics: Mapping[int, bytes] = {}  # of each env's normalisers, if an env may be made anew during the call

    def has_details(self) -> bool:
        return bool(self.infos or self.starts or self.agents)


class Details(NamedTuple):
    """What was `Wanted` of one episode."""

    infos: list[float | None]
    start: bytes | None  # a digest of the first observation
    agents: list[float] | None  # the return of each


class Scorecard:
    """Follows the episodes of one runner's envs. Leave it as a context, which drops the videos that are not whole."""

    def __init__(self, runner: Runner, wanted: Wanted) -> None:
        self._runner, self._group, self._wanted = runner, runner.group, wanted
        self.infos = InfoSummary(wanted.infos, runner.group.width) if wanted.infos else None
        self._starts: dict[int, bytes] = {}
        self.films: dict[int, tuple[Film, contextlib.ExitStack]] = {}

    def __enter__(self) -> Scorecard:
        return self

    def __exit__(self, *_: object) -> None:
        for at in list(self.films):
            self._drop_film(at)

    def begin(self, envs: Sequence[int], episodes: Sequence[int]) -> None:
        """Note that `envs` have just been reset for these episodes."""
        if not (self._wanted.starts or self._wanted.videos):
            return
        group = self._group
        for at, episode in zip(envs, episodes, strict=True):
            if self._wanted.starts:
                columns = group.observations.pack(("obs",), [column[at : at + 1] for column in group.obs])
                self._starts[at] = _digest(list(columns.values()))
            if (path := self._wanted.videos.get(episode)) is not None:
                undo = contextlib.ExitStack()
                self.films[at] = group.on_env(at, Film, undo, group.envs[at], path), undo
                self._take_frame(at)

    def after_step(self) -> None:
        """Add a frame to each video, and finish those whose episodes are over."""
        for at in list(self.films):
            if at in self._group.lost:
                self._drop_film(at)
                continue
            self._take_frame(at)
            if self._group.done[at]:
                self.films.pop(at)[1].close()

    def _take_frame(self, at: int) -> None:
        self._runner.activate()
        with self._runner.rng.left_alone():  # so that a video changes no score
            frame = self._group.on_env(at, frame_of, self._group.envs[at])
            self._group.on_env(at, self.films[at][0].add_frame, frame)

    def _drop_film(self, at: int) -> None:
        with contextlib.suppress(InterruptedError), self.films.pop(at)[1]:
            raise InterruptedError

    def end(self, at: int) -> Details | None:
        """Return the details of the episode that env `at` has ended, unless none are wanted."""
        if not self._wanted.has_details():
            return None
        agents = list(self._group.envs[at].returns) if self._wanted.agents else None
        return Details([] if self.infos is None else self.infos.take(at), self._starts.get(at), agents)


def _digest(columns: list[np.ndarray]) -> bytes:
    return hashlib.blake2b(b"".join([column.tobytes() for column in columns]), digest_size=8).digest()
