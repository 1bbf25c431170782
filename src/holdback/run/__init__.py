"""A run: its folder, lock, progress, process group and cache."""
