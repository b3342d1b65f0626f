"""Sums over batches that are easy to get wrong. `gae`, `RewardNorm` and `RunningNorm` are imported from `mprunner`."""
