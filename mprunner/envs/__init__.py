"""Making envs, stepping groups of them, and mapping their spaces to arrays."""
