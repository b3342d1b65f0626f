"""Kept so that old pickles open. See `batches`."""
