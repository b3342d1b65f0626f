"""The errors that mprunner raises itself. An exception in user code keeps its own type."""


class MPRunnerError(Exception):
    """The base of every error below."""


class WorkerError(MPRunnerError):
    """A worker raised an exception that cannot be rebuilt here. Carries its text and traceback."""


class WorkerDied(WorkerError):
    """A worker exited or was killed. Names the worker, its envs, and the signal or exit code."""


class WorkerTimeout(WorkerError, TimeoutError):
    """A worker made no progress for `timeout` seconds and was killed. Shows where it was stuck."""


class EpisodeEnded(MPRunnerError, AssertionError):
    """`collect` was called on an env whose episode is over. Nothing has stepped."""


class SpaceMismatch(MPRunnerError, ValueError):
    """A value has the wrong shape or keys for its space, or casting it would change it."""


class RingFull(MPRunnerError, MemoryError):
    """A result does not fit beside those still held, within `max_bytes` or the machine's memory."""


class ClosedError(MPRunnerError, RuntimeError):
    """The object was stopped, has not been started, or belongs to another process."""
