"""Recovery and advantage. Both are the share of some gap to the victim that a replica closes."""

from dataclasses import replace

from holdback.stats import Estimate, Floats, ratio_over_seeds

MATCHES_VICTIM = 1e-4
"""A divergence below this many nats per token is rounding error, and leaves no gap to close."""


def gap_closed(replica: Floats, other: Floats, tokens: Floats) -> Estimate | None:
    """1 − KL(victim ‖ replica) / KL(victim ‖ other), from sums per [seed, row]. None if `other` matches."""
    if other.sum() / (len(other) * tokens.sum()) < MATCHES_VICTIM:
        return None
    left = ratio_over_seeds(replica, other)
    return replace(left, mean=1 - left.mean)
