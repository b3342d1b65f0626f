"""An env's frames, streamed to ffmpeg."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mprunner import arguments

_GIF_FILTER = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"  # a palette for each frame
_FORMATS: dict[str, dict[str, Any]] = {
    ".mp4": {"output_params": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"], "quality": 7},  # H.264 needs even sides
    ".gif": {"output_params": ["-vf", _GIF_FILTER], "codec": "gif", "pix_fmt_out": "pal8", "quality": None},
}


class Video:
    """A file to be written. Making one checks all that can be checked beforehand."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser().absolute()
        if self._path.suffix.lower() not in _FORMATS:
            raise ValueError(f"--output: expected a name that ends in .mp4 or .gif, found {path!r}")
        if not self._path.parent.is_dir():
            raise FileNotFoundError(f"--output: there is no folder {self._path.parent}")
        self._ffmpeg = arguments.require("imageio_ffmpeg", "video")

    @contextlib.contextmanager
    def of(self, env: Any, fps: float | None) -> Iterator[Callable[[], None]]:
        """Gives a function that adds the env's present frame. The file appears once it is whole."""
        partial = self._path.with_name(f".partial-{self._path.name}")
        fps, settings = fps or env.metadata.get("render_fps") or 30, _FORMATS[self._path.suffix.lower()]
        encoders: list[Any] = []

        def film() -> None:
            frame = np.ascontiguousarray(env.render())
            if frame.ndim != 3 or frame.shape[2] != 3 or frame.dtype != np.uint8:
                raise TypeError(f"--output: expected uint8 RGB frames from the env, found {frame.dtype}{frame.shape}")
            if not encoders:
                size = frame.shape[1::-1]
                encoders.append(self._ffmpeg.write_frames(partial, size, fps=fps, macro_block_size=1, **settings))
                stack.callback(encoders[0].close)
                encoders[0].send(None)
            encoders[0].send(frame)

        try:
            with contextlib.ExitStack() as stack:
                yield film
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)
