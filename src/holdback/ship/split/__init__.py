"""`split` and `join`."""
