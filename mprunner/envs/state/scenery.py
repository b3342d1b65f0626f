"""Objects that show or log what an env does, and hold none of its state. They are known by type."""

from __future__ import annotations

import io
import operator
import os
import sys
import zlib
from typing import Any, TypeAlias

from mprunner.libraries import loaded_types

_WINDOWS = (
    ("gym.envs.classic_control.rendering", "Viewer"),
    ("gymnasium.envs.mujoco.mujoco_rendering", "BaseRender"),
    ("mujoco", "GLContext"),
    ("mujoco", "MjrContext"),
    ("mujoco", "MjvScene"),
    ("mujoco", "Renderer"),
    ("mujoco.viewer", "Handle"),
    ("pygame.font", "Font"),
    ("pygame.freetype", "Font"),
    ("pygame.joystick", "JoystickType"),
    ("pygame.mixer", "Channel"),
    ("pygame.mixer", "Sound"),
    ("pygame.window", "Window"),
    ("pyglet.window", "BaseWindow"),
    ("tkinter", "Misc"),
    ("tkinter", "Image"),
)
_LOGS = (
    ("multiprocessing.managers", "BaseProxy"),
    ("stable_baselines3.common.monitor", "ResultsWriter"),
    ("tempfile", "TemporaryDirectory"),
    ("torch.utils.tensorboard.writer", "SummaryWriter"),
    ("tqdm.std", "tqdm"),
)
_FIGURES = (("matplotlib.artist", "Artist"), ("matplotlib.backend_bases", "FigureCanvasBase"))
_SPECS = (("gymnasium.envs.registration", "EnvSpec"), ("gym.envs.registration", "EnvSpec"))

OpenFile: TypeAlias = tuple[str, str | None]
"""The path of a file that is being written, and its encoding if it is text."""


class Scenery:
    """The types of the libraries that are loaded now."""

    def __init__(self) -> None:
        self.specs = loaded_types(*_SPECS)
        self.figures = loaded_types(*_FIGURES)  # which can be copied too, but each copy would open a window
        self._mask = loaded_types(("pygame.mask", "Mask"))
        self._fixed = loaded_types(*_WINDOWS, *_LOGS)
        self._surface, self._clock = loaded_types(("pygame", "Surface")), loaded_types(("pygame.time", "Clock"))

    def is_fixed(self, obj: Any) -> bool:
        """Whether `obj` cannot be copied, so that a loaded env keeps its own."""
        if isinstance(obj, io.IOBase):
            in_memory = isinstance(obj, io.BytesIO | io.StringIO)
            return not in_memory and obj not in (sys.stdout, sys.stderr) and (obj.closed or not obj.readable())
        if isinstance(obj, self._surface):
            return obj is sys.modules["pygame"].display.get_surface()
        return isinstance(obj, self._fixed + self.figures)

    def reduce(self, obj: Any) -> tuple[Any, ...] | None:
        """How to copy pygame's objects. An env may well keep its state in a surface's pixels."""
        if isinstance(obj, self._clock):
            return new_clock, ()
        if not isinstance(obj, self._surface + self._mask):
            return None
        pygame = sys.modules["pygame"]
        surface: Any = obj
        if isinstance(obj, self._mask):
            return pygame.mask.from_surface, (surface.to_surface(unsetcolor=(0, 0, 0, 0)),)
        if (parent := surface.get_parent()) is not None and not self.is_fixed(surface.get_abs_parent()):
            return operator.methodcaller("subsurface", (*surface.get_offset(), *surface.get_size())), (parent,)
        form = surface.get_size(), surface.get_flags() & pygame.SRCALPHA, surface.get_bitsize(), surface.get_masks()
        palette = [tuple(colour) for colour in surface.get_palette()] if surface.get_bitsize() == 8 else None
        pixels = zlib.compress(pygame.Surface.copy(surface).get_buffer().raw, 1)
        has_started = pygame.display.get_init() or pygame.font.get_init()
        looks = palette, surface.get_colorkey(), surface.get_alpha()
        return new_surface, (type(obj), form, pixels, looks, has_started)


def open_file(obj: Any) -> OpenFile | None:
    name = getattr(obj, "name", None) if isinstance(obj, io.IOBase) and not obj.closed else None
    return (os.path.abspath(name), getattr(obj, "encoding", None)) if isinstance(name, str) else None


def open_again(file: OpenFile) -> Any:
    """For an env that believes that it has opened its log."""
    path, encoding = file
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return open(path, "a" if encoding else "ab", encoding=encoding)


def new_clock() -> Any:
    import pygame

    return pygame.time.Clock()


def new_surface(kind: Any, form: tuple[Any, ...], pixels: bytes, looks: tuple[Any, ...], has_started: bool) -> Any:
    import pygame

    if has_started:  # an env that has its surface takes that for granted
        pygame.init()
    palette, colorkey, alpha = looks
    surface = kind.__new__(kind)
    pygame.Surface.__init__(surface, *(form if palette is None else form[:3]))
    if palette is not None:
        surface.set_palette(palette)
    if 0 not in form[0]:
        surface.get_buffer().write(zlib.decompress(pixels))
    surface.set_colorkey(colorkey)
    if alpha != surface.get_alpha():
        surface.set_alpha(alpha)
    return surface
