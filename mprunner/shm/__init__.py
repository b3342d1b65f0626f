"""Shared memory: segments, the ring that leases them out, and layouts of arrays."""

from mprunner.shm.layout import Block, Columns, Key, Layout, attach
from mprunner.shm.ring import Lease, Ring
from mprunner.shm.segment import Catalog, Segment

__all__ = ["Block", "Catalog", "Columns", "Key", "Layout", "Lease", "Ring", "Segment", "attach"]
