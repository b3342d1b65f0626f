"""One module for each call. It holds the `Job` that workers run, and the `Order` by which the parent follows it."""
