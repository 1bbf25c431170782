"""`verify` and `sweep`: each attack against chosen layers."""
