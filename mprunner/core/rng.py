"""Each runner's own `numpy.random`, `random` and `torch` streams, and those of its policy's generators.

The global generators hold one runner's state at a time. They are swapped only when the runner changes.
"""

from __future__ import annotations

import contextlib
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from mprunner import interrupts, seeds
from mprunner.core import global_streams
from mprunner.policy import generators
from mprunner.spaces.casting import as_array
from mprunner.workers import imports

T = TypeVar("T")

_active: RngState | None = None
_active_in = 0  # the thread that activated it
_borrowing = threading.RLock()


def _after_fork() -> None:
    global _borrowing
    _borrowing = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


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
        if _active is not None:
            _active._save()
        imports.when_torch_loads(_on_torch)
        _active, _active_in = self, threading.get_ident()
        self._load()

    def lend(self, found: Sequence[generators.Found]) -> None:
        """Have a policy's generators draw from this runner's streams, until `take_back`."""
        for key, generator in _keyed(found) if found else ():
            state = self._states.get(key)
            if state is None:
                generators.seed(generator, key[1], seeds.derive(self._seed, key[0]))
            else:
                generators.set_state(generator, state)
        self._generators = found

    def take_back(self) -> None:
        for key, generator in _keyed(self._generators) if self._generators else ():
            self._states[key] = generators.get_state(generator)
        self._generators = ()

    @contextlib.contextmanager
    def lent_to(self, found: Sequence[generators.Found]) -> Iterator[None]:
        """`lend` and `take_back` for the user's own generators, which are afterwards as they were."""
        own = [generators.get_state(generator) for _, generator in found]
        try:
            self.lend(found)
            yield
        finally:
            self.take_back()
            for (_, generator), state in zip(found, own, strict=True):
                generators.set_state(generator, state)

    def state(self) -> tuple[int, dict[Any, Any]]:
        """As checkpoints store it."""
        if _active is self:
            self._save()
        states = self._states.copy()
        if "numpy" in states:
            states["numpy"] = global_streams.portable_numpy(states["numpy"])
            states["random"] = global_streams.portable_python(states["random"])
        if "torch" in states:
            states["torch"] = as_array(states["torch"])
        return self._seed, states

    def restore(self, state: tuple[int, dict[Any, Any]]) -> None:
        self._seed, self._states = state[0], state[1].copy()
        if _active is self:
            self._load()

    @contextlib.contextmanager
    def left_alone(self) -> Iterator[None]:
        """For active streams, around code of which the user does not expect a draw, such as an env's `__setstate__`."""
        self._save()
        try:
            yield
        finally:
            self._load()

    def _save(self) -> None:
        self._states["numpy"], self._states["random"] = global_streams.save_numpy(), global_streams.save_python()
        if (torch := sys.modules.get("torch")) is not None:
            self._states["torch"] = torch.default_generator.get_state()
            if torch.cuda.is_initialized():
                self._states["cuda"] = [state.numpy() for state in torch.cuda.get_rng_state_all()]

    def _load(self) -> None:
        if "numpy" in self._states:
            global_streams.load_numpy(self._states["numpy"])
            global_streams.load_python(self._states["random"])
        else:
            np.random.seed(seeds.derive(self._seed, "numpy") % 2**32)
            random.seed(seeds.derive(self._seed, "random"))
        if "torch" in sys.modules:
            self._load_torch(sys.modules["torch"])

    def _load_torch(self, torch: Any) -> None:
        if "torch" in self._states:
            state = self._states["torch"]
            torch.default_generator.set_state(torch.from_numpy(state) if type(state) is np.ndarray else state)
        else:
            torch.default_generator.manual_seed(seeds.derive(self._seed, "torch"))
        if torch.cuda.is_initialized():
            if "cuda" in self._states:
                torch.cuda.set_rng_state_all([torch.from_numpy(state) for state in self._states["cuda"]])
            else:
                torch.cuda.manual_seed_all(seeds.derive(self._seed, "cuda"))


class CallersRng(RngState):
    """For envs in the user's own process that draw from the user's own streams, as in a plain loop."""

    def activate(self) -> None:
        pass


def rng_seed(env_seeds: Sequence[int], label: int) -> int:
    """The seed of a runner whose envs have `env_seeds`. `label` tells apart runners whose envs share a seed."""
    return seeds.derive(env_seeds[0], label)


def borrowing_globals(function: Callable[..., T], /, *args: Any) -> T:
    """Call `function`, which may activate any `RngState`, and then give the global generators their state back."""
    global _active, _active_in
    with _borrowing:
        before = _active
        outer = before or RngState(int.from_bytes(os.urandom(7)))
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


def _keyed(found: Sequence[generators.Found]) -> list[tuple[tuple[int, generators.GeneratorKind], Any]]:
    return [((at, kind), generator) for at, (kind, generator) in enumerate(found)]


def _on_torch(torch: Any) -> None:
    """An env or a policy has just imported torch, and may draw from it at once."""
    if _active is not None:
        _active._load_torch(torch)


def guard_against_imports() -> None:
    """From now on a module that draws or seeds while it is imported leaves the active streams as they were.

    A process imports it once, so otherwise a runner's data would depend on whether it is the first to need it.
    """
    imports.guard_with(_import_guard)


def _import_guard() -> contextlib.AbstractContextManager[None] | None:
    return _active.left_alone() if _active is not None and _active_in == threading.get_ident() else None


def as_in_a_worker(function: Callable[..., T], /, *args: Any) -> T:
    """`borrowing_globals` on one torch thread, since the number of threads can change a last bit."""
    return on_torch_threads(1, lambda: borrowing_globals(function, *args))


def torch_threads() -> int | None:
    """None unless torch is loaded."""
    torch = sys.modules.get("torch")
    return None if torch is None else int(torch.get_num_threads())


def on_torch_threads(count: int | None, function: Callable[..., T], /, *args: Any) -> T:
    before = torch_threads()
    if before is None or count in (None, before):
        return function(*args)
    try:
        sys.modules["torch"].set_num_threads(count)
        return function(*args)
    finally:
        sys.modules["torch"].set_num_threads(before)
