"""Talking to an inference server: which requests it grants, and the log-probabilities that those give."""
