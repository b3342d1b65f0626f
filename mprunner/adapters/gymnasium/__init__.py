"""Adapters for Gymnasium."""
