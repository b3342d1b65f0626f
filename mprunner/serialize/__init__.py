"""Pickling for workers, and the one walk over the objects that users hand in."""
