"""Notices a policy that changes itself while it acts. The change is lost when the call ends, which few expect."""

from __future__ import annotations

import collections
import ctypes
import functools
import inspect
import itertools
import pickle
import zlib
from typing import Any

import numpy as np

from mprunner import handlers
from mprunner.libraries import loaded_types
from mprunner.policy import generators, jax_arrays, jax_parts
from mprunner.policy.adapter import forward_of
from mprunner.policy.calling import Policy
from mprunner.policy.notices import Notices
from mprunner.serialize import walk
from mprunner.spaces.casting import is_tensor

_MOST_NAMED = 3
_CALLABLE = "callable"  # a new attribute of this kind is taken for a cache
_NUMBERS_AND_TEXT = (bool, int, float, complex, str, bytes, np.generic, itertools.count)
_CONTAINERS = (dict, list, tuple, set, collections.deque)
_SELF_CONTAINED = ("jax", "jaxlib", "flax.linen", "tensordict", "torch._dynamo", "torch.fx", "torch.jit", "logging")
_LIBRARIES = ("torch.", "tensordict.", "torchrl.")  # whose modules keep their own books in private attributes
_SCRATCH = (
    ("torch.distributions", "Distribution"),
    ("stable_baselines3.common.distributions", "Distribution"),
    ("torch.nn.utils.parametrizations", "_SpectralNorm"),
)
"""Each forward pass writes these anew."""


class Audit:
    """What a policy is like before a call."""

    def __init__(self, policy: Policy, with_streams: bool = False) -> None:
        """`with_streams` counts a draw from one of its generators, or a new key, as a change."""
        self._policy, self._with_streams = policy, with_streams
        self._before: dict[walk.Route, Any] | None = None
        with handlers.suppress(Exception):  # a warning is not worth a call
            self._before = fingerprints(policy, with_streams)

    def report(self, notices: Notices) -> None:
        """Warn if it is different now."""
        if names := self.changed():
            name = name_of(self._policy)
            notices.tell(
                f"the policy {name} changes {', '.join(map(repr, names))} while it acts. Each call starts again "
                "from the policy that you pass, so that change is lost. Keep what must last as recurrent state:\n"
                "    def initial_state(self, batch_size): return np.zeros((batch_size, ...))\n"
                '    def __call__(self, obs, state): return {"action": ..., "state": new_state}\n'
                "Update counters and statistics in your own loop, and call eval() on a module with BatchNorm.",
                topic=f"{name} changes itself",
            )

    def changed(self) -> list[str]:
        """The names of the first few places that are different now."""
        paths = []
        with handlers.suppress(Exception):
            if self._before is not None:
                paths = differing(self._before, fingerprints(self._policy, self._with_streams))
        return list(dict.fromkeys(walk.name_of(path) or "itself" for path in paths))


def changed_in(audits: list[Audit]) -> list[str]:
    return [name for audit in audits for name in audit.changed()]


class Auditor:
    """Audits the first, second, fourth and so on of a worker's uses of each kind of policy."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def is_due(self, name: str) -> bool:
        """Counts a use."""
        uses = self._uses[name] = self._uses.get(name, 0) + 1
        return not uses & (uses - 1)


def name_of(policy: Policy) -> str:
    obj = policy.obj
    while type(obj) is functools.partial:
        obj = obj.func
    if type(obj) is dict:
        return "/".join(sorted({name_of(one) for one in obj.values() if isinstance(one, Policy)}))
    return obj.__qualname__ if inspect.isfunction(obj) or inspect.ismethod(obj) else type(obj).__qualname__


def differing(before: dict[walk.Route, Any], after: dict[walk.Route, Any]) -> list[walk.Route]:
    """The first few outermost places whose fingerprints differ."""
    paths: list[walk.Route] = []
    for path, now in after.items():
        is_changed = now != before[path] if path in before else path[:-1] in before and now != _CALLABLE
        if is_changed and not any(path[: len(outer)] == outer for outer in paths):
            paths.append(path)
        if len(paths) == _MOST_NAMED:
            break
    return paths


def fingerprint_at(policy: Policy, path: walk.Route) -> Any:
    """It also differs once the place holds another object with the same values."""
    try:
        value = walk.get(_root(policy), path)
    except LookupError:
        return None
    return id(value), _fingerprint(value)


def _root(policy: Policy) -> Any:
    return policy.obj, functools.partial(print, **policy.kwargs)


def fingerprints(policy: Policy, with_streams: bool = False) -> dict[walk.Route, Any]:
    """Something to compare for each place. An empty one, such as an attribute that is None, has one too."""
    scratch, found = loaded_types(*_SCRATCH), {}

    def enters(obj: Any) -> bool:
        is_library = str(type(obj).__module__).startswith(_SELF_CONTAINED) and not forward_of(obj)
        return not (is_library or issubclass(type(obj), scratch) or generators.kind_of(obj) or _is_array(obj))

    skipped: set[walk.Route] = set()
    for value, path, holder in walk.walk(_root(policy), enters):
        if path[:-1] in skipped or (path and _is_derived(holder, path[-1][1])):
            skipped.add(path)
        elif generators.kind_of(value) or jax_arrays.is_key(value):
            if with_streams:
                found[path] = _of_stream(value)
        elif not issubclass(type(value), scratch):
            found[path] = _fingerprint(value)
    return found


def _is_derived(holder: Any, name: Any) -> bool:
    """Whether an attribute is a cache, or something that torch sets before it is read."""
    if not isinstance(name, str):
        return False
    if any(type(vars(base).get(name)) is functools.cached_property for base in type(holder).__mro__):
        return True
    if not forward_of(holder):
        return name == "__wrapped__"
    hooks = vars(holder).get("_forward_pre_hooks", {}).values()
    by_torch = [hook for hook in hooks if type(hook).__module__.startswith("torch.nn.utils")]
    weights = [getattr(hook, "name", None) or getattr(hook, "_tensor_name", "") for hook in by_torch]
    if name == "training" or (name.startswith("_") and str(type(holder).__module__).startswith(_LIBRARIES)):
        return name not in ("_modules", "_parameters") and (name != "_buffers" or bool(weights))
    return name in weights


def _is_array(obj: Any) -> bool:
    return issubclass(type(obj), np.ndarray) or is_tensor(obj) or jax_arrays.is_array(obj)


def _fingerprint(value: Any) -> Any:
    if issubclass(type(value), _NUMBERS_AND_TEXT):
        return value if type(value) in (str, bytes, int) else repr(value)
    if is_tensor(value):
        return _of_tensor(value)
    if _is_array(value):
        array = np.ascontiguousarray(value)
        return array.shape, zlib.crc32(array.tobytes() if array.dtype.hasobject else array.ravel().view(np.uint8).data)
    if issubclass(type(value), _CONTAINERS):
        is_long = len(value) > walk.MOST_ITEMS and isinstance(value, list | collections.deque)
        return len(value), id(value[-1]) if is_long else None
    return _CALLABLE if callable(value) else value is None


def _of_stream(stream: Any) -> bytes:
    if jax_arrays.is_array(stream):
        return jax_parts.host_array(stream)[0].tobytes()
    state = generators.state_if_any(stream)
    return pickle.dumps(state.numpy() if is_tensor(state) else state)


def _of_tensor(tensor: Any) -> Any:
    try:
        plain = tensor.detach().cpu().contiguous()
        return tuple(plain.shape), plain.nbytes and zlib.crc32(
            (ctypes.c_char * plain.nbytes).from_address(plain.data_ptr())
        )
    except (RuntimeError, ValueError) as error:  # sparse, or not yet initialised
        handlers.pass_on(error)
        return None
