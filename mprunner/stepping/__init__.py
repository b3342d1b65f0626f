"""What happens where the envs are: the stepping loop, and the service that runs it in a worker."""
