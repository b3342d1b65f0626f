"""Ordinary objects: their real attributes, and when their own way of pickling can be trusted."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

from mprunner.serialize import pickling

_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")
# Packages whose pickles hold the whole state of their objects.
_TRUSTED = frozenset(sys.stdlib_module_names) | {"numpy", "torch", "pandas", "scipy", "jax", "jaxlib", "shapely"}
_TRUSTED |= {"matplotlib", "mpl_toolkits"}
_TRUSTED_MODULES = ("gymnasium.spaces.", "gym.spaces.")


class Unsaveable(Exception):
    """An env's state cannot be captured. The message says which part of it."""


def attributes_of(obj: Any) -> dict[str, Any]:
    """What `obj` stores in its dict and its slots. None of its own code runs."""
    found = dict(dict_of(obj))
    for name, slot in _slots(obj).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(obj)
    return found


def set_attributes(obj: Any, attributes: Mapping[str, Any]) -> None:
    slots, own = _slots(obj), dict_of(obj)
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(obj, value)
        else:
            own[sys.intern(name) if type(name) is str else name] = value


def remove_attributes(obj: Any, names: Collection[str]) -> None:
    slots = _slots(obj)
    for name in names:
        if name in slots:
            slots[name].__delete__(obj)
        else:
            del dict_of(obj)[name]


def dict_of(obj: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(obj, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _slots(obj: Any) -> dict[str, Any]:
    kind: type = type(obj)
    return _slots_of_class(kind)


@functools.lru_cache(maxsize=1024)
def _slots_of_class(kind: type) -> dict[str, Any]:
    classes = [base for base in reversed(kind.__mro__) if "__slots__" in vars(base)]
    members = [member for base in classes for member in vars(base).items()]
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


@functools.lru_cache(maxsize=1024)
def is_pure_python(kind: type) -> bool:
    """Whether its instances hold nothing but their attributes."""
    return not any(pickling.is_native(base) for base in kind.__mro__[:-1])


def is_trusted(kind: type) -> bool:
    module = str(kind.__module__)
    return module.partition(".")[0] in _TRUSTED or module.startswith(_TRUSTED_MODULES)


@functools.lru_cache(maxsize=1024)
def has_doubtful_hooks(kind: type) -> bool:
    """Whether pickle would run code of this class that may drop or change some of the state."""
    doubtful = [base for base in kind.__mro__ if not is_trusted(base) and not pickling.is_native(base)]
    return any(hook in vars(base) for base in doubtful for hook in (*_HOOKS, "__getattr__"))


def require_own_pickle_to_be_whole(obj: Any, handles: Collection[str], dumps: Callable[[Any], bytes]) -> None:
    """For an object whose attributes `handles` cannot be saved, and whose own pickle may know how to carry them.

    That pickle must hold something beyond the other attributes, and its clone must have all of those.
    """
    name, attributes = type(obj).__name__, attributes_of(obj)
    reduced = obj.__reduce_ex__(5)
    known = {id(value) for value in (None, type(obj), *attributes.values())}
    if all(id(part) in known for part in _parts(reduced[1:3], known)):
        raise Unsaveable(f"{name}'s pickle has nothing in place of its attribute {min(handles)!r}")
    clone = attributes_of(pickling.loads(pickling.dumps(obj)))
    for key, value in attributes.items():
        kept = clone.get(key)
        if (kept is None) != (value is None) or (key not in handles and dumps(kept) != dumps(value)):
            raise Unsaveable(f"{name}'s pickle drops its attribute {key!r}")


def _parts(value: Any, known: Collection[int]) -> list[Any]:
    """What lies inside the tuples and dicts that an object has made for its pickle."""
    if id(value) in known or type(value) not in (tuple, dict):
        return [value]
    return [part for inner in (value.values() if type(value) is dict else value) for part in _parts(inner, known)]


def set_state_and_attributes(obj: Any, saved: tuple[Any, dict[str, Any]]) -> None:
    """For a subclass of a compiled type, whose pickle may know nothing of the subclass's attributes."""
    state, attributes = saved
    if state is not None and hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
    set_attributes(obj, attributes)


def share_dict(obj: Any, attributes: dict[str, Any]) -> None:
    """For an object whose `__dict__` is also known by another name, or is the object itself."""
    object.__setattr__(obj, "__dict__", attributes)
