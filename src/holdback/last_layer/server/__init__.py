"""The audit of a live server: what it grants, what that costs an outsider, and how to close it."""
