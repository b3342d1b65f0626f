"""`Sampler`: one env's random actions, from the action space that the env has now."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mprunner import seeds
from mprunner.errors import SpaceMismatch
from mprunner.spaces.codec import Codec, copy_of


def _bounds(space: Any) -> Any:
    """Return all that a common space's samples depend on, which is quick to compare, or None for any other space."""
    kind = type(space)
    if kind is spaces.Discrete:
        return space.n, space.start
    if kind is spaces.Box:
        return space.low.tobytes(), space.high.tobytes()
    if kind is spaces.Dict or kind is spaces.Tuple:
        parts = [_bounds(part) for part in (space.spaces.values() if kind is spaces.Dict else space.spaces)]
        return None if None in parts else parts
    return (space.nvec.tobytes(), space.start.tobytes()) if kind is spaces.MultiDiscrete else None


class Sampler:
    """Samples a copy of an env's space, since envs of one class may share a space and with it a stream."""

    def __init__(self, env: Any, space: Space[Any] | None = None, position: tuple[int, int] = (0, 1)) -> None:
        """A checkpoint gives the copy, and the `position`."""
        self._env, self._original = env, env.action_space
        self.space = copy_of(self._original) if space is None else space
        self._bounds = _bounds(self.space)
        self._seed, self._draws = position  # the env's last seed, and the samples since
        self._is_seeded = True  # False while the copy has yet to be given `_seed`

    def position(self) -> tuple[int, int]:
        """Bring `space` up to date, and return what a checkpoint stores beside it."""
        self._catch_up()
        self._follow(self._env.action_space)
        return self._seed, self._draws

    def row(self) -> tuple[Any, ...]:
        """Return what `set_row` takes. For a simple space that is plain data, which is far quicker to copy."""
        position = self.position()
        is_simple = type(self._bounds) is tuple and type(self.space.np_random.bit_generator) is np.random.PCG64
        return position, self.space.np_random.bit_generator.state if is_simple else self.space

    def set_row(self, position: tuple[int, int], stream: Any) -> None:
        """Go on as the sampler of another env would, whose action space this env has by now."""
        if isinstance(stream, Space):
            self.space, self._bounds, self._original = stream, _bounds(stream), self._env.action_space
        else:
            self._follow(self._env.action_space)
            self.space.np_random.bit_generator.state = stream
        (self._seed, self._draws), self._is_seeded = position, True

    def seed(self, env_seed: int) -> None:
        """Seed the env's own space. The copy is seeded once it is used, as that costs as much as two quick steps."""
        self._seed, self._draws, self._is_seeded = env_seed, 0, False
        seeds.seed_actions(self._env.action_space, env_seed)
        if self._bounds is None:  # an unknown space's `seed` may do more, so it cannot wait
            self._catch_up()

    def _catch_up(self) -> None:
        if not self._is_seeded:
            seeds.seed_actions(self.space, self._seed)
            self._is_seeded = True

    def next_space(self) -> Space[Any]:
        """Return the space to draw the next action from."""
        self._catch_up()
        original = self._env.action_space
        bounds = (original.n, original.start) if type(original) is spaces.Discrete else _bounds(original)
        if original is not self._original or bounds != self._bounds:
            self._follow(original)
        self._draws += 1
        return self.space

    def _follow(self, original: Space[Any]) -> None:
        is_same = _bounds(original) == self._bounds
        if is_same and self._bounds is None:
            is_same = original is self._original or original == self.space
        if not is_same:
            if Codec(original, "action") != Codec(self.space, "action"):
                raise SpaceMismatch(f"action_space: expected the shapes and dtypes of {self.space}, found {original}")
            self.space = copy_of(original)
            self._bounds = _bounds(self.space)
            later_seed = seeds.again([self._seed], "replaced space", self._draws)[0]
            seeds.seed_actions(self.space, later_seed if self._draws else self._seed)
        self._original = original
