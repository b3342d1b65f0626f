"""`EnvAdapter`: how an outside library tells mprunner about its envs and wrappers."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeAlias

from mprunner import libraries

Totals: TypeAlias = tuple[float, int]
"""An episode's return and length."""


class Monitor(Protocol):
    """Reads the counters of a wrapper that records returns and lengths. A *game* is an episode as that sees it."""

    layer: Any  # the wrapper
    key: Any  # under which it puts {"r": return, "l": length} into the info of a game's last step

    def start(self) -> object:
        """Return an object that the wrapper replaces on each reset. It is compared by identity."""

    def games(self) -> int:
        """Return how many games have ended."""

    def running(self) -> Totals:
        """Return the totals of the present game, also once it has ended."""

    def last(self) -> Totals | None:
        """Return the totals of the last game that has ended, or None if the wrapper has not kept them."""


class EnvAdapter(libraries.Adapter):
    """What mprunner knows about one library's envs. Override only what applies to that library.

    Every adapter is asked about every object, so a method first checks the object's type. For an object of another
    library it returns what the default does. A `layer` is one wrapper, or the env inside all wrappers. No method is
    called for each step.
    """

    # Making and adapting

    def find_env(self, env_id: str) -> Any:
        """Return the Gymnasium `EnvSpec` for this id, or a function that makes the env. None if the id is unknown."""
        return None

    def adapt(self, env: Any) -> Any:
        """Return a Gymnasium env around `env`, which has this library's interface. None leaves it as it is."""
        return None

    def takes_turns(self, env: Any) -> bool | None:
        """Tell whether the agents of a multi-agent env act in turn (True) or all at once (False)."""
        return None

    # Wrappers

    def keeps_inner_env(self, layer: Any) -> bool:
        """Tell whether this wrapper never replaces the env inside it. Any other is checked after each reset."""
        return False

    def monitor(self, layer: Any) -> Monitor | None:
        """Return a `Monitor` if this layer records returns and lengths. Its figures then count before the runner's."""
        return None

    def game_ender(self, layer: Any) -> Callable[[], None] | None:
        """Return a function that makes the next reset begin a new game, if this layer makes an episode of each life."""
        return None

    def remembers_episodes(self, layer: Any) -> bool:
        """Tell whether this layer carries statistics through a seeded reset, as a normaliser does."""
        return False

    def reset_has_side_effects(self, layer: Any) -> bool:
        """Tell whether this layer would record or refuse a reset whose episode is never played."""
        return False

    # Natively vectorised envs

    def report_key(self, layer: Any) -> Hashable:
        """Return the info key under which this layer of a vector env reports returns and lengths, or None."""
        return None

    def score_settings(self, env: Any) -> list[str]:
        """Return the names of the settings by which this vector env reports single lives or clipped rewards."""
        return []

    def forwarded_method(self, env: Any, name: str) -> Callable[[], Any] | None:
        """Return a function that calls a method, such as `action_masks`, on each env inside this vector env.

        The function gives a sequence with an item for each env. Return None unless all of them have the method.
        """
        return None

    def seeded_config(self, env: Any) -> Hashable:
        """Return the whole configuration, with the seed, of a vector env that takes a seed only when it is made.

        Such an env is made anew for each seed, and two with equal configurations count as clones. Return None for an
        env whose `reset` takes the seed.
        """
        return None


def env_adapters() -> tuple[EnvAdapter, ...]:
    """Return the `EnvAdapter`s of the libraries that this process has imported."""
    return libraries.adapters(EnvAdapter)


def first_answer(question: Callable[[EnvAdapter], Any]) -> Any:
    """Put `question` to each adapter, and return the first answer that is not None."""
    for adapter in env_adapters():
        if (answer := question(adapter)) is not None:
            return answer
    return None
