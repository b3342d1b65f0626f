"""Writes an env's frames as they come: an .mp4 with ffmpeg, and a .gif with Pillow."""

from __future__ import annotations

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mprunner import files, installing

FORMATS = {".mp4": "imageio_ffmpeg", ".gif": "PIL"}  # with the module that each needs
_H264 = ("-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-crf", "15")  # which needs even sides
_FASTEST_GIF = 50  # frames per second. Browsers show a faster one at 10


def checked_path(name: str, option: str) -> Path:
    """Return the path of a video that is to be written, after checking all that can be checked beforehand."""
    path = Path(name).expanduser().absolute()
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{option}: expected a name that ends in .mp4 or .gif, found {name!r}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{option}: there is no folder {path.parent}")
    installing.require(FORMATS[path.suffix.lower()], "video")
    return path


def partial_of(path: Path) -> Path:
    """Return where the video at `path` lies until it is whole."""
    return path.with_name(f".partial-{path.name}")


def rendered(env: Any) -> Any:
    """Return what `env.render()` does. If MuJoCo fails for want of OpenGL, the error says how to choose one."""
    try:
        return env.render()
    except Exception as error:
        if "mujoco" in sys.modules:
            chosen = os.environ.get("MUJOCO_GL", "not set")
            error.add_note(f"without a screen, MuJoCo renders only with MUJOCO_GL=egl or osmesa, and that is {chosen}")
        raise


@contextlib.contextmanager
def writing(path: Path, fps: float, option: str) -> Iterator[Callable[[Any], None]]:
    """Yield a function that adds a frame to the video at `path`. The file appears once it is whole."""
    encoders: dict[tuple[int, ...], Callable[[Any], object]] = {}  # at most one, by the frames' shape
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # or pygame looks for a screen, and complains
        os.environ.setdefault(driver, "dummy")

    def add_frame(rendered: Any) -> None:
        frame = np.ascontiguousarray(rendered)
        if frame.ndim != 3 or frame.shape[2] != 3 or frame.dtype != np.uint8 or not frame.size:
            raise TypeError(f"{option}: expected uint8 RGB frames from the env, found {frame.dtype}{frame.shape}")
        if not encoders:
            partial = partial_of(path)
            stack.enter_context(files.renamed_when_whole(partial, path))
            encoding = _gif(partial, fps) if path.suffix.lower() == ".gif" else _mp4(partial, frame.shape, fps, option)
            encoders[frame.shape] = stack.enter_context(encoding)
        if frame.shape not in encoders:
            raise ValueError(f"{option}: expected frames of one size, found {sorted([*encoders, frame.shape])}")
        encoders[frame.shape](frame)

    with contextlib.ExitStack() as stack:
        yield add_frame


@contextlib.contextmanager
def _gif(path: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield what adds a frame, with a palette of its own. Pillow's `save` would hold all frames in memory."""
    from PIL import GifImagePlugin, Image

    numbers, hundredths = itertools.count(), 100 / min(fps, _FASTEST_GIF)

    def write(frame: np.ndarray) -> None:
        image, number = Image.fromarray(frame).quantize(method=Image.Quantize.MAXCOVERAGE), next(numbers)
        image.putpalette(bytes(image.getpalette() or ()).ljust(3 * 256, b"\0"))  # Pillow would leave out a tiny one
        if number == 0:
            file.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0})[0])
        duration = 10 * (round((number + 1) * hundredths) - round(number * hundredths))  # GIF knows no finer times
        file.writelines(GifImagePlugin.getdata(image, duration=duration, include_color_table=True))

    with path.open("wb") as file:
        yield write
        file.write(b";")


@contextlib.contextmanager
def _mp4(path: Path, shape: tuple[int, ...], fps: float, option: str) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield what adds a frame. imageio's own writer hides that ffmpeg has failed, and leaks a pipe."""
    command = [installing.require("imageio_ffmpeg", "video").get_ffmpeg_exe(), "-y", "-v", "error", "-f", "rawvideo"]
    command += ["-s", f"{shape[1]}x{shape[0]}", "-pix_fmt", "rgb24", "-r", f"{fps:.2f}", "-i", "-", *_H264, path]
    with tempfile.TemporaryFile() as errors:
        ffmpeg: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=errors, stderr=errors)

        def write(frame: np.ndarray) -> None:
            with contextlib.suppress(BrokenPipeError):  # the exit status says more
                ffmpeg.stdin.write(frame.data)

        try:
            yield write
        except BaseException:
            ffmpeg.kill()
            raise
        finally:
            with contextlib.suppress(BrokenPipeError):
                ffmpeg.stdin.close()
            ffmpeg.wait()
        if ffmpeg.returncode:
            errors.seek(0)
            raise OSError(f"{option}: ffmpeg could not write {path}: {errors.read()[-300:].decode(errors='replace')}")
