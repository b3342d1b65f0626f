"""Sends steps to a replay buffer over gRPC: `StepSender` and `StepServer`."""
