"""`plan`, `check`, `verify` and `sweep`, and the policy that gives their verdicts."""
