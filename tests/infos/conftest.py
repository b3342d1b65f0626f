from tests.workers.leaks import no_process_is_left  # noqa: F401
