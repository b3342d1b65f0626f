"""Each runner's own streams of `numpy.random`, `random` and other libraries, and of its policy's generators.

The global generators hold one runner's state at a time. They are swapped only when the runner changes.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from mprunner import interrupts, libraries, seeds
from mprunner.policy.adapter import FrameworkAdapter, frameworks
from mprunner.serialize import generators, global_streams
from mprunner.workers import imports

T = TypeVar("T")

_active: RngState | None = None
_active_in = 0  # the thread that activated it
_borrowing = threading.RLock()
_adapters: tuple[generators.RandomAdapter, ...] = ()
"""Those whose generators are swapped. Looking for more may import something, which the guard of an import must not."""


class RngState:
    """The state of every random stream of one runner."""

    def __init__(self, seed: int) -> None:
        self._generators: Sequence[generators.Found] = ()
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        """Start all streams over."""
        self._seed = seed
        self._states: dict[Any, Any] = {}  # a stream that is not here yet starts from the seed
        self._generators = ()
        if _active is self:
            self._load()

    def activate(self) -> None:
        """Put these streams into the global generators, where they stay until others are activated.

        In the user's own process, call this only inside `borrowing_globals`.
        """
        if _active is self:
            return
        if interrupts.are_ignored:  # holding them would cost more than the swap
            self._swap_in()
        else:
            with interrupts.held():
                self._swap_in()

    def _swap_in(self) -> None:
        global _active, _active_in
        _await_imports()
        _find_adapters()
        if _active is not None:
            _active._save()
        _active, _active_in = self, threading.get_ident()
        self._load()

    def lend(self, found: Sequence[generators.Found]) -> None:
        """Have a policy's generators draw from this runner's streams, until `take_back`."""
        for index, (kind, generator) in enumerate(found):
            state = self._states.get((index, kind))
            if state is None:
                generators.seed(generator, kind, seeds.derive(self._seed, index))
            else:
                generators.set_state(generator, state)
        self._generators = found

    def take_back(self) -> None:
        """Keep the state that the lent generators have reached."""
        for index, (kind, generator) in enumerate(self._generators):
            self._states[index, kind] = generators.get_state(generator)
        self._generators = ()

    @contextlib.contextmanager
    def lent_to(self, found: Sequence[generators.Found]) -> Iterator[None]:
        """Lend these streams to the user's own generators, which are afterwards as they were."""
        own = [generators.get_state(generator) for _, generator in found]
        try:
            self.lend(found)
            yield
        finally:
            self.take_back()
            for (_, generator), state in zip(found, own, strict=True):
                generators.set_state(generator, state)

    def state(self) -> tuple[int, dict[Any, Any]]:
        """Return the seed and the streams' states, as checkpoints store them."""
        if _active is self:
            self._save()
        states = self._states.copy()
        states |= {(at, kind): generators.get_state(lent) for at, (kind, lent) in enumerate(self._generators)}
        if "numpy" in states:
            states["numpy"] = global_streams.portable_numpy(states["numpy"])
            states["random"] = global_streams.portable_python(states["random"])
        for adapter in _adapters:
            adapter.make_portable(states)
        return self._seed, states

    def restore(self, state: tuple[int, dict[Any, Any]]) -> None:
        """Go on from what `state` returned."""
        self._seed, self._states = state[0], state[1].copy()
        if _active is self:
            self._load()

    @contextlib.contextmanager
    def left_alone(self) -> Iterator[None]:
        """Undo any draws from these active streams in a block where the user expects none, as in a `__setstate__`."""
        with self._restored():
            yield
            _find_adapters()

    @contextlib.contextmanager
    def _restored(self) -> Iterator[None]:
        self._save()
        try:
            yield
        finally:
            self._load()

    def _save(self) -> None:
        self._states["numpy"], self._states["random"] = global_streams.save_numpy(), global_streams.save_python()
        for adapter in _adapters:
            adapter.save_globals(self._states)

    def _load(self) -> None:
        if "numpy" in self._states:
            global_streams.load_numpy(self._states["numpy"])
            global_streams.load_python(self._states["random"])
        else:
            np.random.seed(seeds.derive(self._seed, "numpy") % 2**32)
            random.seed(seeds.derive(self._seed, "random"))
        for adapter in _adapters:
            adapter.load_globals(self._states, self._seed)


class CallersRng(RngState):
    """Leaves the user's own streams in place, for envs in the user's process that draw from those."""

    def activate(self) -> None:
        pass


def _new_callers() -> RngState:
    return RngState(int.from_bytes(os.urandom(7)))  # the seed of a library that is first imported during a call


_callers = _new_callers()
"""Holds the user's own streams while a runner's are in the global generators."""


def _after_fork() -> None:
    global _borrowing, _callers
    _borrowing, _callers = threading.RLock(), _new_callers()


os.register_at_fork(after_in_child=_after_fork)


def rng_seed(env_seeds: Sequence[int], label: int) -> int:
    """Return the seed of a runner whose envs have `env_seeds`. `label` tells apart runners whose envs share a seed."""
    return seeds.derive(env_seeds[0], label)


def borrowing_globals(function: Callable[..., T], /, *args: Any) -> T:
    """Call `function`, which may activate any `RngState`, and then give the global generators their state back."""
    global _active, _active_in
    with _borrowing:
        _find_adapters()
        before = _active
        outer = before or _callers
        try:
            _active_in = threading.get_ident()
            _active = outer  # the first `activate` saves the caller's state into it
            return function(*args)
        finally:
            try:
                _give_back(outer, before)
            except BaseException:  # a Ctrl-C that came before it could be put off
                _give_back(outer, before)
                raise


def _give_back(outer: RngState, before: RngState | None) -> None:
    global _active
    with interrupts.held():
        if _active is not outer and _active is not before:
            outer._swap_in()
        _active = before


def _find_adapters() -> None:
    """Take up the libraries that have been imported since the last look, and give them the active runner's streams."""
    global _adapters
    found = libraries.adapters(generators.RandomAdapter)
    if found == _adapters:
        return
    new, _adapters = [adapter for adapter in found if adapter not in _adapters], found
    if _active is not None:
        for adapter in new:
            adapter.load_globals(_active._states, _active._seed)


def _on_import(library: ModuleType) -> None:
    if _active is not None:
        libraries.load(library.__name__)
        _find_adapters()


@functools.cache
def _await_imports() -> None:
    """Watch for each library with a `streams.py`, since an env or a policy may import it and draw from it at once."""
    for library in libraries.having_file("streams"):
        imports.when_imported(library, _on_import)


def guard_against_imports() -> None:
    """Keep a module that draws or seeds while it is imported from changing the active streams, from now on.

    A process imports it once, so otherwise a runner's data would depend on whether it is the first to need it.
    """
    imports.guard_with(_import_guard)


def _import_guard() -> contextlib.AbstractContextManager[None] | None:
    return _active._restored() if _active is not None and _active_in == threading.get_ident() else None


def as_in_a_worker(function: Callable[..., T], /, *args: Any) -> T:
    """Do as `borrowing_globals` does, on the CPU and on one thread, since their number can change a last bit."""
    borrowing: Callable[..., T] = borrowing_globals
    contexts = [context for framework in frameworks() if (context := framework.on_host()) is not None]
    if not contexts:
        return on_threads(1, borrowing, function, *args)
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        return on_threads(1, borrowing, function, *args)


def thread_counts() -> dict[FrameworkAdapter, int]:
    """Return the number of threads on which each imported library computes, where that can be set."""
    return {framework: count for framework in frameworks() if (count := framework.threads()) is not None}


def on_threads(counts: dict[FrameworkAdapter, int] | int, function: Callable[..., T], /, *args: Any) -> T:
    """Call `function` with what `thread_counts` gave earlier, or with one count for all libraries."""
    changed = []
    try:
        for framework in frameworks():
            before = framework.threads()
            wanted = counts if isinstance(counts, int) else counts.get(framework)
            if before is not None and wanted is not None and wanted != before:
                changed.append((framework, before))
                framework.set_threads(wanted)
        return function(*args)
    finally:
        for framework, count in changed:
            framework.set_threads(count)
