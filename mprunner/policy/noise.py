"""Turns a module's random draws into functions of noise that is handed in, so that it can be exported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Draw = Callable[[str, tuple[int, ...]], torch.Tensor]
"""Gives float32 noise of a shape: "random" for uniform in [0, 1), or "standard_normal"."""

UNIFORM, NORMAL = "random", "standard_normal"


class HandedNoise(TorchFunctionMode):
    """Replaces the samplers that it knows. Any other still draws from torch's generator."""

    def __init__(self, draw: Draw) -> None:
        super().__init__()
        self._draw = draw

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        replaced = None if kwargs.get("generator") is not None else self._replace(name, args, kwargs)
        return func(*args, **kwargs) if replaced is None else replaced

    def _replace(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
        draw = self._draw
        if name in ("rand", "randn") and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            return draw(UNIFORM if name == "rand" else NORMAL, shape).to(kwargs.get("dtype") or torch.float32)  # type: ignore[arg-type]
        if name in ("rand_like", "randn_like"):
            return draw(UNIFORM if name == "rand_like" else NORMAL, args[0].shape).to(args[0].dtype)
        if name == "normal_" and len(args) == 1 and not kwargs:
            return args[0].copy_(draw(NORMAL, args[0].shape))  # type: ignore[no-any-return]
        if name == "normal" and len(args) == 2 and not kwargs:
            return args[0] + args[1] * draw(NORMAL, (args[0] + args[1]).shape)  # type: ignore[no-any-return]
        if name == "bernoulli" and len(args) == 1 and not kwargs:
            return (draw(UNIFORM, args[0].shape) < args[0]).to(args[0].dtype)  # type: ignore[no-any-return]
        if name == "multinomial" and int(args[1] if len(args) > 1 else kwargs["num_samples"]) == 1:
            # The largest probability over an exponential draw: a zero can never win.
            waits = -draw(UNIFORM, args[0].shape).clamp(1e-30, 1 - 1e-7).log()
            return (args[0] / waits).argmax(-1, keepdim=True)  # type: ignore[no-any-return]
        return None
