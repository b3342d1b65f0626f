"""Envs' infos: copying entries out of them, and turning those into columns with masks."""
