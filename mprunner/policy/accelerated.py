"""`accelerate`: a torch policy that workers run in ONNX Runtime, without torch's cost per operation."""

from __future__ import annotations

import importlib.util
import weakref
from typing import Any

import numpy as np

from mprunner import arguments
from mprunner.policy.calling import Policy, convention

_programs: weakref.WeakKeyDictionary[Accelerated, Any] = weakref.WeakKeyDictionary()


class Accelerated:
    """Holds the user's module, so its weights travel as any policy's do. Only copies of it can be
    called: a copy never changes but for its weights, which the runtime reads where they lie."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.rng, self.is_copy = policy, np.random.default_rng(), False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, is_copy=True)

    def __call__(self, obs: np.ndarray) -> Any:
        program = _programs.get(self)
        if program is None or program.shape != obs.shape:
            if not self.is_copy:
                raise TypeError(
                    'accelerate: this policy runs in workers; with inference="central" pass the module itself'
                )
            from mprunner.policy.export import Program

            program = _programs[self] = Program(self.policy, obs)
        return program.run(obs, self.rng)


def accelerate(policy: Any) -> Accelerated:
    """A policy that acts as `policy` does, up to float rounding, but in ONNX Runtime (extra `onnx`).

    `policy` is a torch module, a bound method of one, or a `Policy` of those. Each worker exports
    it once. New weights arrive without another export, and sampling follows the runner's seed. A
    policy that cannot be exported faithfully raises `TypeError` with the reason on its first call.
    """
    for module in ("onnx", "onnxruntime"):
        if importlib.util.find_spec(module) is None:  # only workers need to load them
            arguments.require(module, "onnx")
    policy = Policy(policy)
    kind, _, owner, _ = convention(policy)
    if kind != "module":
        raise TypeError(f"accelerate: expected a torch module or a method of one, found a {type(policy.obj).__name__}")
    if callable(getattr(owner, "initial_state", None)):
        raise TypeError("accelerate: a recurrent policy cannot be accelerated; pass it as it is")
    if policy.inputs:
        raise TypeError("accelerate: a policy with other inputs cannot be accelerated; pass it as it is")
    return Accelerated(policy)
