"""Recovery, advantage and the share of the gain in loss. Each is how much of some gap a surrogate closes."""

from dataclasses import replace

import numpy as np

from holdback.core.stats import Estimate, Floats, ratio_of_sums, ratio_over_seeds

MATCHES_VICTIM = 1e-4
"""A divergence below this many nats per token is rounding error, and leaves no gap to close."""


def gap_closed(surrogate: Floats, other: Floats, tokens: Floats) -> Estimate | None:
    """1 − KL(victim ‖ surrogate) / KL(victim ‖ other), from sums per [seed, row]. None if `other` matches."""
    if other.sum() / (len(other) * tokens.sum()) < MATCHES_VICTIM:
        return None
    left = ratio_over_seeds(surrogate, other)
    return replace(left, mean=1 - left.mean)


def loss_gain_closed(surrogate: Floats, start: Floats, victim: Floats) -> Estimate | None:
    """The share of the victim's gain in loss over `start`, from sums per [seed, row] and the victim's per row.

    None unless the victim clearly has a gain, which it need not on text unlike what it was tuned on.
    """
    gains = start - victim
    if ratio_of_sums(gains.mean(0), np.ones(len(victim))).interval()[0] <= 0:
        return None
    return ratio_over_seeds(start - surrogate, gains)
