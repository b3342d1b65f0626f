"""Advantages and normalisers for training. Users import them from `mprunner`."""
