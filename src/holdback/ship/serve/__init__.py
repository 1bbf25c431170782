"""`serve`, and the client that talks to it."""
