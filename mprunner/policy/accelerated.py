"""The name under which `cli` and the package's top level import `acceleration.accelerated.accelerate`."""

from mprunner.acceleration.accelerated import Accelerated, accelerate

__all__ = ["Accelerated", "accelerate"]
