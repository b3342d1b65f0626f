"""Reaches MuJoCo's adapter for the reader of checkpoints of format 1."""

from __future__ import annotations

from typing import Any

from mprunner.envs.state import loading


def overwrite(present: Any, saved: Any) -> None:
    """Copy a saved model or data into the present one."""
    loading.named("mujoco overwrite")(present, saved)
