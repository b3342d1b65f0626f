"""The one engine behind every call: the stepping loop in the workers, and the `Collector` in the parent."""
