"""Checks for all the extras that a command line needs, before any of them is used."""

from __future__ import annotations

from collections.abc import Iterable

from mprunner import installing

_OF_DATASETS = ("minari", "h5py", "isal", "PIL", "tqdm")
_OF_ACCELERATE = ("onnx", "onnxruntime", "platformdirs")


def require(
    env: str | None = None,
    policies: Iterable[str] = (),
    *,
    datasets: bool = False,
    accelerate: bool = False,
    video: bool = False,
    plot: bool = False,
) -> None:
    """Raise one error that names every extra which a command needs and lacks."""
    needs: dict[str, str] = {}
    if datasets:
        needs |= dict.fromkeys(_OF_DATASETS, "datasets")
    if plot:
        needs["matplotlib"] = "datasets"
    if accelerate:
        needs |= dict.fromkeys(_OF_ACCELERATE, "onnx")
    if video:
        needs["imageio_ffmpeg"] = "video"
    if env is not None:
        needs |= _of_env(env, video)
    if policies := list(policies):
        from mprunner.cli.policies import is_sb3

        if any(map(is_sb3, policies)):
            needs["stable_baselines3"] = "sb3"
    installing.require_all(needs)


def _of_env(env: str, video: bool) -> dict[str, str]:
    """Return the modules that an env needs, each with its extra."""
    import gymnasium

    if env.startswith(("ALE/", "ale_py:")) or "NoFrameskip" in env:
        return {"ale_py": "atari"}
    entry_point = str(getattr(gymnasium.registry.get(env), "entry_point", ""))
    if entry_point.startswith("gymnasium.envs.mujoco"):
        return {"mujoco": "mujoco"}
    return {"pygame": "video"} if video and entry_point.startswith("gymnasium.envs.") else {}
