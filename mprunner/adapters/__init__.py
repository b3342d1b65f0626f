"""All that mprunner knows about other libraries, with a file or a folder for each. `libraries` finds them."""
