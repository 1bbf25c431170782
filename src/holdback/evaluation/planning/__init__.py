"""EX-Priv: the resilience score, and the rule that picks the private layers from it."""
