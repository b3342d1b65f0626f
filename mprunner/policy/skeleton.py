"""The name under which `replay` imports `pickling.ParentOnly`."""

from mprunner.serialize.pickling import ParentOnly

__all__ = ["ParentOnly"]
