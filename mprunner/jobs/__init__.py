"""One module for each call. It holds the `Job` that workers run, and the `Request` by which the parent follows it."""
