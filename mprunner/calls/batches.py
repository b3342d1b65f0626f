"""Pickles from commit 867291a name this module as the home of `EpisodeStats`."""

from mprunner.results import EpisodeStats

__all__ = ["EpisodeStats"]
