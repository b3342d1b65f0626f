"""Saves and scores the Arcade Learning Environment.

Its state lacks the last action, which sticky actions repeat. In each frame the emulator draws one number for each of
two players from a Mersenne Twister, and keeps the last action if the number is below the chance of sticking. The
state has that generator, so it tells for how many frames the last action still matters.

The state also lacks the video chip's pictures, the shapes that it is drawing, and whether it is in the middle of a
frame. Most games set all that anew in each frame, except around a reset. The others get a log.
"""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from ale_py import ALEInterface, ALEState
from ale_py.env import AtariEnv
from gymnasium import Wrapper

from mprunner.envs.adapter import EnvAdapter, Later, QuickState, Reduced, Saving, StateTypes
from mprunner.envs.meter import override
from mprunner.envs.state import Unsaveable
from mprunner.envs.wrappers import stored
from mprunner.libraries import loaded_types

_WORDS, _SHIFT = 624, 397  # a twister's next words follow from a word, its neighbour and the word this far ahead
_DRAWS_PER_FRAME = 2
_PADDLE_BYTES = 8
_NOOP = 0
_FRAMES_OF_A_START = 1  # up to which a game's next picture may depend on its reset
_NOT_WHOLE = frozenset(
    {"tic_tac_toe_3d", "video_checkers", "video_chess"}  # they think for longer than a frame
    | {"et", "yars_revenge"}  # they draw shapes that an earlier frame has set
    | {"miniature_golf", "pitfall2"}  # their states change in loading
)
_WITH_STALE_PIXELS = frozenset({"alien"})  # now and then, in the first two frames after loading
_SAFE_SKIP = 4  # frames in a step, of which wrappers show the last two
_WHOLE_GAMES = {"reward_clipping": False, "episodic_life": False, "life_loss_info": False}


def _recipe_of(env: Any) -> dict[str, Any]:
    """Return the arguments that make an `AtariEnv` with the same emulator."""
    return {name: value for name, value in env._ezpickle_kwargs.items() if name != "render_mode"}


def _chance_of_sticking(ale: Any) -> float:
    """Return the chance that a frame repeats the last action. At 1 no action ever counts, so that is as good as 0."""
    return ale.getFloat("repeat_action_probability") % 1  # type: ignore[no-any-return]


def _obstacle(env: Any, wrappers: Iterable[Any] = ()) -> str | None:
    """Return why an `AtariEnv` cannot be copied, if so. Inside `wrappers` that skip frames, one more game can."""
    if env.continuous and _chance_of_sticking(env.ale):
        return "AtariEnv cannot tell the strength of a continuous action that sticks"
    game = env._ezpickle_kwargs.get("game")
    if game in _NOT_WHOLE or (game in _WITH_STALE_PIXELS and not any(map(_skips_frames, (env, *wrappers)))):
        return f"the emulator's state lacks a part of the game {game}"
    return None


def _skips_frames(layer: Any) -> bool:
    """Tell by the names that `AtariEnv`, `AtariPreprocessing` and the copies of `MaxAndSkipEnv` use."""
    skips = (stored(layer, name) for name in ("_frameskip", "frame_skip", "_skip"))
    return any(type(skip) is int and skip >= _SAFE_SKIP for skip in skips)


def _twister_in(text: bytes) -> tuple[slice, list[bytes], int]:
    """Return where a serialized state has the words of its generator, those words, and the position among them.

    The generator is a string after its length, and only the two paddles follow it. Some C++ libraries write no
    position, which then is the end.
    """
    start = text.rindex(b"\0", 0, -_PADDLE_BYTES) + 1
    numbers = text[start:-_PADDLE_BYTES].split()
    words = numbers[:_WORDS]
    position = int(numbers[_WORDS]) if len(numbers) > _WORDS else _WORDS
    return slice(start, start + len(b" ".join(words))), words, position


def _sticky_frames(ale: Any, state: Any) -> int:
    """Return how many frames after `state` repeat the last action, whichever action is given."""
    if not (chance := _chance_of_sticking(ale)):
        return 0
    _, words, position = _twister_in(state.serialize())
    twister, frames = random.Random(0), 0
    twister.setstate((twister.VERSION, (*map(int, words), position), None))
    while twister.getrandbits(32) / 2**32 < chance:
        twister.getrandbits(32)  # the other player's
        frames += 1
    return frames


def _capture(env: Any) -> tuple[Any, int]:
    """Return the emulator's state, and an action that does what the last one does for as long as that sticks.

    Nothing can read the last action. So this plays the frames in which it sticks, and then tries which action,
    if it were the last, would give the same frames. The emulator ends up with that one.
    """
    ale = env.ale
    state = ale.cloneState(include_rng=True)
    if not state.getEpisodeFrameNumber() or not (frames := _sticky_frames(ale, state)):
        return state, _NOOP
    expected = list(_playing_on(ale, frames))
    for action in (one.value for one in ale.getLegalActionSet()):
        _restore(ale, state, action, frames)
        if all(found == wanted for found, wanted in zip(_playing_on(ale, frames), expected, strict=True)):
            if state.getEpisodeFrameNumber() <= _FRAMES_OF_A_START:
                _start_again(ale, state, action)
            else:
                ale.restoreState(state)
            return state, action
    _restore(ale, state, _NOOP, frames)
    raise Unsaveable("AtariEnv's last action, which may stick, is none of the legal ones")


def _playing_on(ale: Any, frames: int) -> Iterator[bytes]:
    for _ in range(frames):
        ale.act(_NOOP)
        yield ale.cloneState().serialize()


def _load(ale: Any, state: Any, last_action: int) -> None:
    """Put an emulator into `state`, whatever it has played before.

    A reset leaves pictures that show through the next frames, and in Qbert and Tetris ends in the middle of a frame.
    An emulator that is wrong about that plays another game, or writes past its picture.
    """
    if state.getEpisodeFrameNumber() <= _FRAMES_OF_A_START:
        _start_again(ale, state, last_action)
        return
    if not ale.getEpisodeFrameNumber():
        ale.act(_NOOP)
    _restore(ale, state, last_action, _sticky_frames(ale, state))


def _start_again(ale: Any, state: Any, last_action: int) -> None:
    """Reach `state` as its game did, by a reset and at most one frame."""
    for _ in range(_sticky_frames(ale, ale.cloneState(include_rng=True))):  # so that the next action takes over
        ale.act(_NOOP)
    ale.reset_game()
    if ale.getEpisodeFrameNumber() < state.getEpisodeFrameNumber():
        ale.act(last_action)
    ale.restoreState(state)


def _restore(ale: Any, state: Any, last_action: int, frames: int) -> None:
    """Put the emulator into `state`, with `last_action` as the one that sticks for the next `frames`."""
    ale.restoreState(state)
    if frames:
        for _ in range(frames + 1):
            ale.act(last_action)
        ale.restoreState(state)


def _load_emulator(later: Later, present: Any, recipe: dict[str, Any], state: Any, last_action: int) -> Any:
    """Return the emulator of the `present` env if that was made alike, or else a new one. It gets its state later."""
    env = present if isinstance(present, AtariEnv) and _recipe_of(present) == recipe else AtariEnv(**recipe)
    later(functools.partial(_load, env.ale, state, last_action))
    return env.ale


def _prepare_quickly(env: Any, saved: tuple[dict[str, Any], Any, int]) -> Callable[[], None]:
    if saved[0] != _recipe_of(env):
        raise Unsaveable(f"expected that of an AtariEnv with {_recipe_of(env)}, found {saved[0]}")
    return functools.partial(_load, env.ale, *saved[1:])


def _reseeded(ale: Any, seed: int) -> Any:
    """Return the emulator's state with other words in the generator, which no method can seed in mid-game.

    The draws stay until the next action has taken over, since the last action is known only for those frames. Each
    new word has as many digits as the old one, so that no length in the state changes.
    """
    state = ale.cloneState(include_rng=True)
    span, words, position = _twister_in(text := state.serialize())
    draws = range(position, position + _DRAWS_PER_FRAME * (_sticky_frames(ale, state) + 1))
    kept = {(draw + step) % _WORDS for draw in draws for step in (0, 1, _SHIFT)}
    for at, new in enumerate(np.random.default_rng(seed).integers(2**32, size=_WORDS).tolist()):
        if at not in kept:
            words[at] = b"%0*d" % (len(words[at]), new % 10 ** len(words[at]))
    return ALEState(text[: span.start] + b" ".join(words) + text[span.stop :])


class Atari(EnvAdapter):
    priority = 1  # above Gymnasium's, which knows every `EzPickle`
    stored_names: ClassVar[Mapping[str, Any]] = {"atari": _load_emulator}

    def may_share_process(self, layer: Any) -> bool:
        return type(layer) is AtariEnv

    def with_true_scores(self, env: Any, make: Callable[[], Any]) -> Any:
        """Make the vector env again, since it keeps none of its settings, and change three of them on the way."""
        for kind in loaded_types(("ale_py.vector_env", "AtariVectorEnv")):
            if isinstance(env, kind):
                construct = kind.__init__
                with contextlib.ExitStack() as undo:
                    override(
                        undo,
                        kind,
                        "__init__",
                        lambda *args, _call=construct, **given: _call(*args, **given | _WHOLE_GAMES),
                    )
                    return make()
        return None

    def needs_log(self, layer: Any) -> bool:
        return isinstance(layer, AtariEnv) and _obstacle(layer) is not None

    def quick_state(self, layer: Any) -> QuickState | None:
        if type(layer) is not AtariEnv or layer.continuous or _obstacle(layer):
            return None
        return QuickState(
            ("ale", "_action_set"),
            lambda: (_recipe_of(layer), *_capture(layer)),
            functools.partial(_prepare_quickly, layer),
        )

    def seed_simulator(self, layer: Any, seed: int) -> None:
        if isinstance(layer, AtariEnv) and _chance_of_sticking(layer.ale):
            layer.ale.restoreState(_reseeded(layer.ale, seed))

    def state_types(self) -> StateTypes:
        return StateTypes(simulators=(ALEInterface,))

    def reduce(self, obj: Any, saving: Saving) -> Reduced | None:
        if not isinstance(obj, ALEInterface):
            return None
        for env in saving.objects():
            if isinstance(env, AtariEnv) and env.ale is obj:
                around = [one for one in saving.objects() if isinstance(one, Wrapper) and one.unwrapped is env]
                if obstacle := _obstacle(env, around):
                    raise Unsaveable(obstacle)
                return _load_emulator, (saving.later, saving.counterpart(env), _recipe_of(env), *_capture(env))
        raise Unsaveable("an ALEInterface belongs to no AtariEnv")

    def constructor_arguments(self, obj: Any) -> list[str] | None:
        # The arguments must go on describing the emulator, which loading may replace.
        return [] if isinstance(obj, AtariEnv) else None
