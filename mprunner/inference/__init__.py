"""Central inference: workers step the envs, and one process runs the policy for all of them."""
