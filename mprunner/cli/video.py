"""Streams an env's frames to ffmpeg."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mprunner import installing

_GIF_FILTER = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"  # a palette for each frame
_FORMATS: dict[str, dict[str, Any]] = {
    ".mp4": {"output_params": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"], "quality": 7},  # H.264 needs even sides
    ".gif": {"output_params": ["-vf", _GIF_FILTER], "codec": "gif", "pix_fmt_out": "pal8", "quality": None},
}


class Video:
    """A file to be written. Making one checks all that can be checked beforehand."""

    def __init__(self, path: str, option: str) -> None:
        self._option = option
        self.path = Path(path).expanduser().absolute()
        if self.path.suffix.lower() not in _FORMATS:
            raise ValueError(f"{self._option}: expected a name that ends in .mp4 or .gif, found {path!r}")
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"{self._option}: there is no folder {self.path.parent}")
        self._ffmpeg = installing.require("imageio_ffmpeg", "video")
        for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # or pygame looks for a screen, and complains
            os.environ.setdefault(driver, "dummy")

    @contextlib.contextmanager
    def of(self, env: Any, fps: float | None) -> Iterator[Callable[[], None]]:
        """Yield a function that adds the env's present frame. The file appears once it is whole."""
        partial = self.path.with_name(f".partial-{self.path.name}")
        fps, settings = fps or env.metadata.get("render_fps") or 30, _FORMATS[self.path.suffix.lower()]
        encoders: list[Any] = []

        def add_frame() -> None:
            frame = np.ascontiguousarray(env.render())
            if frame.ndim != 3 or frame.shape[2] != 3 or frame.dtype != np.uint8:
                raise TypeError(
                    f"{self._option}: expected uint8 RGB frames from the env, found {frame.dtype}{frame.shape}"
                )
            if not encoders:
                size = frame.shape[1::-1]
                encoders.append(self._ffmpeg.write_frames(partial, size, fps=fps, macro_block_size=1, **settings))
                stack.callback(encoders[0].close)
                encoders[0].send(None)
            encoders[0].send(frame)

        try:
            with contextlib.ExitStack() as stack:
                yield add_frame
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)
