"""The two halves of a split model, as models that run."""
