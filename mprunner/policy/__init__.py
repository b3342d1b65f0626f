"""Policies: how they are called, and how they reach the workers."""
