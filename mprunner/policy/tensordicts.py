"""The name under which `remote` imports `adapter.chosen_interaction`."""

from mprunner.policy.adapter import chosen_interaction

__all__ = ["chosen_interaction"]
