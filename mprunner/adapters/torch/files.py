"""Loads the files of `torch.save`, `torch.jit.save` and `torch.export.save` as policies."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch

from mprunner import interrupts
from mprunner.policy.files import PolicyFile, PolicyFileAdapter, members_of


class TorchFiles(PolicyFileAdapter):
    """Takes any file that no other library claims, since `torch.load` also reads plain pickles."""

    priority = -1

    def matches(self, path: Path) -> bool:
        return True

    def load(self, file: PolicyFile) -> Any:
        path = file.path
        with interrupts.held(but_ctrl_c=True):
            try:
                with warnings.catch_warnings(action="ignore"):  # about torch's plans, on which a file's user cannot act
                    saved = _read(path)
            except (AttributeError, ImportError) as error:
                problem = f"policy: {path} needs a class that cannot be imported here ({error})"
                raise ImportError(f"{problem}. {_advice_on_missing_class(error)}") from error
            except Exception as error:  # a damaged pickle may raise anything
                raise ValueError(
                    f"policy: cannot read {path} ({error!r:.200}). Expected a saved torch module or exported program, "
                    "an SB3 .zip, or file.py:attribute"
                ) from error
        if isinstance(saved, dict):
            raise TypeError(
                f"policy: {path} holds weights without their network. Save the whole module with "
                "torch.save(module, path), or load the weights in a file and pass file.py:attribute"
            )
        return saved


def _read(path: Path) -> Any:
    """Return what a file holds, with a module in eval mode. The three formats differ in their archives' members."""
    members = members_of(path)
    if members & {"archive_format", "serialized_exported_program.json"}:
        with path.open("rb") as file:
            return torch.export.load(file).module()  # whose mode was fixed when it was exported
    if "constants.pkl" in members:
        return torch.jit.load(path, map_location="cpu").eval()
    saved = torch.load(path, map_location="cpu", weights_only=False)
    return saved.eval() if isinstance(saved, torch.nn.Module) else saved


def _advice_on_missing_class(error: Exception) -> str:
    if "__main__'" in str(error):
        return (
            "It was defined in the script that saved it. Save its state_dict, and pass --policy agent.py:policy "
            "for a file that builds the network and loads that"
        )
    return "Run from the folder that has its module, or save it with torch.export"
