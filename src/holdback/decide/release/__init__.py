"""`check` with customers in `holdback.toml`: the gate for a whole release, and the page to sign."""
