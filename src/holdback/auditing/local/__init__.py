"""The audit of a local model."""
