"""The ways to copy a model."""
