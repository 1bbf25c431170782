"""`check`: the gate."""
