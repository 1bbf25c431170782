"""How one attack did against one set of private layers."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TraceRecord:
    """One test of a finished surrogate for a customer's mark."""

    test: str
    """What was looked at, such as "states" or "outputs"."""
    customer: str
    z: float
    p_value: float
    found: bool
    seed: int = 0
    """That of the surrogate."""
