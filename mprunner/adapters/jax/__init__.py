"""What mprunner knows about JAX."""
