"""`ParentState`: what a worker needs of its parent's state before any of the user's code runs."""

from __future__ import annotations

import multiprocessing
from typing import NamedTuple

from mprunner.workers import log_settings, registry, reporting
from mprunner.workers.log_settings import LogSettings


class ParentState(NamedTuple):
    name: str  # the worker's
    logs: LogSettings
    authkey: bytes  # by which a `multiprocessing.Manager` knows its own
    env_ids: dict[str, bytes]

    @classmethod
    def of_this_process(cls, name: str, is_forked: bool) -> ParentState:
        authkey = bytes(multiprocessing.current_process().authkey)
        return cls(name, log_settings.present(), authkey, {} if is_forked else registry.entries())

    def apply(self) -> None:
        reporting.default_name = self.name
        reporting.apply_settings(self.logs)
        multiprocessing.current_process().authkey = self.authkey
        if self.env_ids:
            registry.register(self.env_ids)
