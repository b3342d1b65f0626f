"""Narrows a benchmark to some of its parts, through `BENCH_WORKLOADS` and its siblings."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")
KINDS = {
    "workloads": "throughput, accelerating or limits",
    "contenders": "throughput or scaling",
    "measures": "accelerating, limits, overheads, pipelining, ray_backend, steps or training",
}


def variable(kind: str) -> str:
    return f"BENCH_{kind.upper()}"


def chosen(kind: str, parts: Mapping[str, T]) -> dict[str, T]:
    """The `parts` whose keys the variable for `kind` lists, in their own order. All if it is not set."""
    names = [name.strip() for name in os.environ.get(variable(kind), "").split(",") if name.strip()]
    if unknown := [name for name in names if name not in parts]:
        raise SystemExit(f"--{kind}: expected any of {', '.join(parts)}, found {', '.join(unknown)}")
    return {name: part for name, part in parts.items() if not names or name in names}
