"""`Binding`: a policy of any library as one function, with the converters that lead to it from numpy arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mprunner import libraries, tree
from mprunner.errors import SpaceMismatch
from mprunner.policy.adapter import Convert, Function, adapter_for, frameworks
from mprunner.policy.calling import Policy, stand_in
from mprunner.policy.structure import LoadedPolicy
from mprunner.spaces import casting


class Setting(NamedTuple):
    """The circumstances in which a policy is called."""

    interaction: str | None = None  # as `adapter.chosen_interaction` gave it in the user's process
    keeps_own_streams: bool = False  # whether its generators and keys are used as they are
    loaded: LoadedPolicy | None = None  # what the policy is a part of, unless it is the user's own
    draws_sde_noise: bool = True  # False leaves that to the user, as SB3's `predict` does
    is_traced: bool = False  # whether it is to be recorded as a graph, and so must work on tensors throughout
    has_users_arguments: bool = False  # whether the user calls it, and so may look at its arguments afterwards
    is_saved: bool = False  # whether that graph is to stand alone in a file, with no preparation around it
    pools: tuple[Any, ...] = ()  # of its `LiveMembers`, with their snapshots loaded
    load_pool: Callable[[Any], Any] = lambda pool: pool  # does that for a `Mixture` that was never published
    callers: dict[Any, Any] | None = None  # of its parts, if they are to outlast a change of the pools


class Binding:
    """Call `function(obs, *state, **inputs)`, with arguments that the converters have made.

    Attributes:
        call: what the policy's adapter has said about it.
        function: the policy, which runs without gradients. It is `call.accelerator` if that needs nothing around it.
        initial_state: makes a recurrent policy's state for a number of envs, without gradients. None for any other.
        needs_fetching: whether outputs have parts on a device, or None until the first output has shown that.
    """

    function: Any

    def __init__(self, policy: Policy, setting: Setting) -> None:
        accelerated = stand_in(policy)
        adapter = adapter_for(policy) if accelerated is None else accelerated.adapter
        self.call = call = adapter.bind(policy, setting)
        self.initial_state = None if call.initial_state is None else _without_gradients(call.initial_state)
        self._beginnings: list[Callable[[], None]] = []
        function = call.accelerator or call.completed(setting)
        for prepare in call.preparations:
            function = prepare(function, call.converters)
            if hasattr(function, "begin"):
                self._beginnings.append(function.begin)
        self.function = function if function is call.accelerator else _without_gradients(function)
        has_tensors = any(adapter.is_tensor for adapter in libraries.adapters(casting.ArrayAdapter))
        self.needs_fetching: bool | None = None if has_tensors and call.accelerator is None else False

    def begin(self) -> None:
        """Call this before the first step of each call."""
        for begin in self._beginnings:
            begin()

    def obs_converter(self, dtype: np.dtype[Any]) -> Convert:
        """Return what makes a column of observations into the policy's argument, through which it cannot be written.

        For a leaf of variable size, whose dtype is `object`, pass the converter what that leaf's `batch` returns.
        """
        converters = self.call.converters
        if dtype.kind != "O":
            return converters.for_obs(dtype)
        return functools.partial(tree.apply, converters.obs) if converters.gives_tensors else converters.obs

    def input_converter(self, dtype: np.dtype[Any]) -> Convert:
        """Return what makes a column of another input into the policy's argument. Text becomes a tuple."""
        return tuple if dtype.kind == "O" else self.call.converters.for_input(dtype)

    def pad_to(self, rows: int, state_axes: list[int]) -> None:
        """Say that batches vary in size up to `rows`, so that an accelerated policy needs one graph for them all."""
        if (accelerator := self.call.accelerator) is not None:
            accelerator.most_rows, accelerator.state_axes = rows, state_axes

    def fetch(self, output: Any) -> Any:
        """Bring an output to the host, with one copy from each device, since each copy waits for the device.

        A recurrent state stays where it is, and so do the parts that are dropped.
        """
        if self.needs_fetching is False:
            return output
        names, left = self.call.outputs, (None,) if self.initial_state is None else (None, "state")
        if isinstance(output, Mapping):
            parts = dict(output.items())
            return parts | self._fetched({name: part for name, part in parts.items() if name not in left})
        if names is not None and isinstance(output, tuple | list) and len(output) == len(names):
            wanted = self._fetched({at: output[at] for at, name in enumerate(names) if name not in left})
            return tuple((dict(enumerate(output)) | wanted).values())
        return self._fetched(output)

    def _fetched(self, value: Any) -> Any:
        found: dict[casting.ArrayAdapter, list[Any]] = {}
        _replace_on_devices(value, lambda adapter, tensor: found.setdefault(adapter, []).append(tensor))
        self.needs_fetching = self.needs_fetching or bool(found)
        copies: dict[int, Any] = {}
        for adapter, tensors in found.items():
            copies |= adapter.fetch(tensors)
        return _replace_on_devices(value, lambda _, tensor: copies.get(id(tensor), tensor)) if copies else value


def _without_gradients(function: Function) -> Function:
    """Wrap only the policy, and not the whole loop, since an env may train something."""
    for framework in frameworks():
        function = framework.without_gradients(function)
    return function


def _replace_on_devices(value: Any, function: Callable[[casting.ArrayAdapter, Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _replace_on_devices(part, function) for key, part in value.items()}
    if isinstance(value, tuple | list):
        items = [_replace_on_devices(part, function) for part in value]
        return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
    adapter = casting.adapter_for(type(value))
    return function(adapter, value) if adapter is not None and adapter.is_on_device(value) else value


def named_outputs(output: Any, names: tuple[str | None, ...]) -> dict[str, Any]:
    """Return the parts of a policy's tuple by their names, without those whose name is None."""
    if not isinstance(output, tuple | list) or len(output) != len(names):
        found = casting.describe(output)
        raise SpaceMismatch(f"policy: expected a tuple of {len(names)} for outputs={names}, found {found}")
    return {name: value for name, value in zip(names, output, strict=True) if name is not None}
