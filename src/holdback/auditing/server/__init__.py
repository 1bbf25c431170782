"""The audit of a server."""
