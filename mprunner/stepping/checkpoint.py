"""A runner's whole state as bytes: its envs, running episodes, random streams and recurrent state."""

from __future__ import annotations

from mprunner import pickling
from mprunner.envs import state
from mprunner.envs.native import NativeGroup
from mprunner.stepping.stepper import Stepper

_GROUP = ("obs", "done", "starting", "returns", "lengths", "monitored", "samplers", "reported", "resetting")


def save(stepper: Stepper) -> tuple[bytes, list[str]]:
    """The state, and why any of its envs are missing from it."""
    group, envs, reasons = stepper.group, [], []
    for at, env in enumerate(group.envs):
        try:
            envs.append(group.on_env(at, state.save, env))
        except state.Unsaveable as reason:
            envs.append(b"")
            reasons.append(str(reason))
    saved = {
        "makes": [state.make_of(env) for env in group.envs],
        "envs": envs,
        "group": {name: getattr(group, name) for name in _GROUP if hasattr(group, name)},
        "memory": (stepper.memory.axes, stepper.memory.leaves),
        "streams": stepper.streams.state(),
    }
    return pickling.dumps(saved), reasons


def load(stepper: Stepper, data: bytes, seeds: list[int]) -> None:
    """Envs that are missing from the state start a new episode with their entry of `seeds`."""
    group, saved = stepper.group, pickling.loads(data)
    makes = [state.make_of(env) for env in group.envs]
    if makes != saved["makes"]:
        raise ValueError(f"state: expected envs made as {makes[0]}, found {saved['makes'][0]}")
    vars(group).update(saved["group"])
    stepper.memory.axes, stepper.memory.leaves = saved["memory"]
    for at, (env, env_state) in enumerate(zip(group.envs, saved["envs"], strict=True)):
        if env_state:
            group.on_env(at, state.load, env, env_state)
    stepper.streams.restore(saved["streams"])
    missing = [at for at, env_state in enumerate(saved["envs"]) if not env_state]
    if missing:
        which = range(group.width) if isinstance(group, NativeGroup) else missing
        group.reset(which, [seeds[at] for at in which], [None] * len(which))
