"""The guard: a filter for inference servers. `middleware` needs the standard library alone."""
