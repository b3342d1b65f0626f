"""What is behind `accelerate`: recording a policy's tensor operations, exporting them, and running the graph."""
