"""The two halves of a split model, as modules that run."""
