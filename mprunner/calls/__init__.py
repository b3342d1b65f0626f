"""The parent's side of each collecting call."""
