"""The name under which `resuming` imports from `differences`."""

from mprunner.datasets.differences import first_difference

__all__ = ["first_difference"]
