"""Steps envs that dial in over ZeroMQ: `RemoteEnvClient` and `RemoteEnvServer`."""
