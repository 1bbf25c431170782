"""`reproduce`: the papers' experiments."""
