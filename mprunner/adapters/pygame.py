"""Saves pygame's surfaces, masks and clocks. An env may well keep its state in a surface's pixels."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Mapping
from typing import Any, ClassVar

import pygame

from mprunner.envs.adapter import EnvAdapter, Reduced, Saving, StateTypes
from mprunner.envs.state.objects import set_attributes
from mprunner.libraries import loaded_types
from mprunner.serialize.walk import attributes_of

_CANVASES = (pygame.Surface, pygame.mask.Mask, pygame.time.Clock)
_DEVICES = (  # not every build has each of these
    ("pygame.font", "Font"),
    ("pygame.freetype", "Font"),
    ("pygame.joystick", "JoystickType"),
    ("pygame.mixer", "Channel"),
    ("pygame.mixer", "Sound"),
    ("pygame.window", "Window"),
)


def _reduce_surface(surface: Any) -> Reduced:
    """Save a surface with its pixels, or a subsurface as a part of its parent."""
    parent = surface.get_parent()
    if parent is not None and surface.get_abs_parent() is not pygame.display.get_surface():
        return operator.methodcaller("subsurface", (*surface.get_offset(), *surface.get_size())), (parent,)
    form = surface.get_size(), surface.get_flags() & pygame.SRCALPHA, surface.get_bitsize(), surface.get_masks()
    palette = [tuple(colour) for colour in surface.get_palette()] if surface.get_bitsize() == 8 else None
    pixels = zlib.compress(pygame.Surface.copy(surface).get_buffer().raw, 1)
    has_started = pygame.display.get_init() or pygame.font.get_init()
    looks = palette, surface.get_colorkey(), surface.get_alpha()
    return _new_surface, (type(surface), form, pixels, looks, has_started)


def _new_surface(kind: Any, form: tuple[Any, ...], pixels: bytes, looks: tuple[Any, ...], has_started: bool) -> Any:
    """Rebuild a surface from what `_reduce_surface` has saved."""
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


def _new_clock() -> Any:
    return pygame.time.Clock()


class Pygame(EnvAdapter):
    stored_names: ClassVar[Mapping[str, Any]] = {"clock": _new_clock, "surface": _new_surface}

    def state_types(self) -> StateTypes:
        return StateTypes(render_resources=loaded_types(*_DEVICES), canvases=_CANVASES)

    def reduce(self, obj: Any, saving: Saving) -> Reduced | None:
        if not isinstance(obj, _CANVASES):
            return None
        if obj is pygame.display.get_surface() and (kept := saving.keep(obj)):
            return kept
        if isinstance(obj, pygame.Surface):
            reduced = _reduce_surface(obj)
        elif isinstance(obj, pygame.mask.Mask):
            reduced = pygame.mask.from_surface, (obj.to_surface(unsetcolor=(0, 0, 0, 0)),)
        else:
            reduced = _new_clock, ()
        return *reduced, attributes_of(obj), None, None, set_attributes
