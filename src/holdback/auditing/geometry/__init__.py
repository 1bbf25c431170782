"""The numerics that recover a last layer from output vectors."""
