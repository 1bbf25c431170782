"""Shipping a model: bundles, the halves, their server and its client, and tuning."""
