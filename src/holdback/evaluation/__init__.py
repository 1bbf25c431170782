"""Running the copiers against a choice of private layers, and judging their replicas."""
