"""`PolicyFileAdapter`: how a library's saved files become policies, for the command line."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from mprunner import libraries


class PolicyFile(NamedTuple):
    """A file to be loaded as a policy, with what the user has said about it."""

    path: Path
    action_space: Any  # the env's
    vecnormalize: str | None  # the file of the statistics under which the policy was trained


class PolicyFileAdapter(libraries.Adapter):
    """Loads the files that one library saves. The first adapter that matches a file loads it."""

    def matches(self, path: Path) -> bool:
        """Tell whether this library may have written the file."""
        return False

    def load(self, file: PolicyFile) -> Any:
        """Return the policy in a file, on the CPU and ready to act. This may run the file's code.

        An error's message begins with the argument that is at fault: "policy:" or "vecnormalize:".
        """
        raise NotImplementedError


def load(file: PolicyFile) -> Any:
    """Load a file with the first adapter that matches it, among those of the libraries that have been imported."""
    for adapter in libraries.adapters(PolicyFileAdapter):
        if adapter.matches(file.path):
            return adapter.load(file)
    raise ValueError(f"policy: cannot read {file.path}, since no library that has been imported knows its format")


def members_of(path: Path) -> set[str]:
    """Return the names of the files in a zip archive, without their folders. Any other file has none."""
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {name.rpartition("/")[2] for name in archive.namelist()}


def is_sb3_archive(path: Path) -> bool:
    """Tell whether Stable-Baselines3 saved this file. The command line must know that before it imports the library."""
    return "policy.pth" in members_of(path)
