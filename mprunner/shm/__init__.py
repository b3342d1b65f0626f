"""Shared memory: segments, the ring that leases them out, and layouts of arrays."""

from mprunner.shm.layout import Columns, Key, Layout, ShmHandle, attach
from mprunner.shm.ring import Lease, Ring
from mprunner.shm.segment import Catalog, Segment

__all__ = ["Catalog", "Columns", "Key", "Layout", "Lease", "Ring", "Segment", "ShmHandle", "attach"]
