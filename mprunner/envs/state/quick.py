"""Copies an env of known layers in microseconds, for branching. It needs no search, since their make-up is known.

Spaces, specs and functions stay those of the env that is copied into.
"""

from __future__ import annotations

import pickle
import types
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from mprunner.envs.adapter import QuickState, env_adapters

_GENERATOR = "_np_random"
_FIXED = frozenset(
    {"render_mode", "env", "metadata", "_metadata", "spec", "_cached_spec", _GENERATOR}
    | {"_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
)
_FIXED_TYPES = (gymnasium.Space, EnvSpec, types.FunctionType)


def _plans(layers: list[Any]) -> list[QuickState] | None:
    """Return how each layer is copied, or None if any is not known."""
    adapters, plans = env_adapters("quick_state"), []
    for layer in layers:
        if "step" in vars(layer) or "reset" in vars(layer):
            return None
        for adapter in adapters:
            if (plan := adapter.quick_state(layer)) is not None:
                plans.append(plan)
                break
        else:
            return None
    return plans


def _varying(attributes: Iterable[tuple[str, Any]], plan: QuickState) -> dict[str, Any]:
    fixed = _FIXED.union(plan.fixed) if plan.fixed else _FIXED
    return {key: value for key, value in attributes if key not in fixed and not isinstance(value, _FIXED_TYPES)}


def save(layers: list[Any]) -> bytes | None:
    """Return the state of an env, or None if it needs the general way."""
    if (plans := _plans(layers)) is None:
        return None
    saved = []
    for layer, plan in zip(layers, plans, strict=True):
        generator = vars(layer).get(_GENERATOR)
        if generator is not None and type(generator.bit_generator) is not np.random.PCG64:
            return None
        saved.append((_varying(vars(layer).items(), plan), generator and generator.bit_generator.state, plan.save()))
    try:
        return pickle.dumps(saved, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError):  # the user has given a layer something else
        return None


def prepare(layers: list[Any], data: bytes) -> Callable[[], None]:
    """Read what `save` returned. The env stays as it is until the result is called. It may raise `Unsaveable`."""
    plans = _plans(layers) or []
    parts: list[Any] = [
        (layer, plan, *saved) for layer, plan, saved in zip(layers, plans, pickle.loads(data), strict=True)
    ]
    simulators = [plan.prepare(simulator) for _, plan, _, _, simulator in parts]

    def commit() -> None:
        for layer, plan, attributes, stream, _ in parts:
            own = vars(layer)
            for key in _varying([(key, own[key]) for key in own.keys() - attributes.keys() - _FIXED], plan):
                del own[key]
            own.update(attributes)
            if stream is not None:
                own[_GENERATOR] = own.get(_GENERATOR) or np.random.default_rng(0)
                own[_GENERATOR].bit_generator.state = stream
        for load in simulators:
            load()

    return commit


def seed(layers: list[Any], seeds: Callable[[], int]) -> bool:
    """Give the generators of an env's layers the next of `seeds`. Return False, and do nothing, if any is unknown."""
    if _plans(layers) is None:
        return False
    for layer in layers:
        if (generator := vars(layer).get(_GENERATOR)) is not None:
            generator.bit_generator.state = type(generator.bit_generator)(seeds()).state
    return True
