"""The names that the user docs mention, with the parameters of whatever can be called."""

import importlib
import inspect
import re
from pathlib import Path

import mprunner

MODULES = "mprunner mprunner.datasets mprunner.remote mprunner.replay mprunner.vector mprunner.vector.sb3"
PROTOCOLS = {"__init__", "__call__", "__len__", "__iter__", "__getitem__", "__enter__", "__exit__"}
FOR_CONTRIBUTORS = {"architecture.md", "testing.md"}
MADE_BY_CALLS = {"Comparison", "Dataset", "EpisodeStats", "Ragged", "Rollout", "Snapshot", "Transitions", "Windows"}
"""Classes whose constructors the docs do not describe."""


def surface():
    """Return for each documented name its parameters as text, or None if it is no function."""
    words = _documented_words()
    return {
        name: parameters
        for name, parameters in _public_names().items()
        if name.rpartition(".")[2] in words | PROTOCOLS and not _is_private_constructor(name)
    }


def breaks(released):
    """Describe each name of a released `surface()` that is gone, or that refuses a call which it took."""
    today, found = _public_names(), []
    for name, parameters in released.items():
        if name not in today:
            found.append(f"{name} is gone")
        elif parameters is not None and not _takes_the_same_calls(parameters, today[name]):
            found.append(f"{name} took {parameters}, and takes {today[name]}")
    return found


def _takes_the_same_calls(old, new):
    if new is None:
        return False
    positional = [one for one in old if one.startswith("positional")]
    kept, known = ({one.partition(" ")[2] for one in parameters} for parameters in (new, old))
    return (
        new[: len(positional)] == positional and known <= kept and all("=" in one or "*" in one for one in kept - known)
    )


def _is_private_constructor(name):
    *_, owner, member = name.split(".")
    return member == "__init__" and owner in MADE_BY_CALLS


def _documented_words():
    root = Path(mprunner.__file__).parents[1]
    pages = [root / "README.md", *(page for page in (root / "docs").glob("*.md") if page.name not in FOR_CONTRIBUTORS)]
    code = [part for page in pages for part in re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL)]
    return set(re.findall(r"\b[a-zA-Z]\w*", " ".join(code)))


def _public_names():
    found = {}
    for module in map(importlib.import_module, MODULES.split()):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(value)
            if inspect.isclass(value):
                for member in _members(value):
                    found[f"{module.__name__}.{name}.{member}"] = _parameters(getattr(value, member, None))
    return found


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("mprunner")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if name in PROTOCOLS or not name.startswith("_"))


def _parameters(function):
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return None
    listed = inspect.signature(function).parameters.values()
    return [
        f"{one.kind.name.lower()} {one.replace(annotation=one.empty)}"
        for one in listed
        if one.name != "self" and not one.name.startswith("_")
    ]
