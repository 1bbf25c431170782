"""Whether a server's outputs come from a given last layer."""
