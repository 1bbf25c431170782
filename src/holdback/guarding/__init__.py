"""The guard, with the keys, quotas and HTTP that `serve` shares. Imports neither torch nor NumPy."""
