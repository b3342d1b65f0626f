"""What mprunner knows about torch."""
