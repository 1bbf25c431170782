"""Talking to inference servers: each one's routes, spellings, replies and fixes."""
