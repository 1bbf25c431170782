"""What `audit` or `match` sent to a server."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Traffic:
    requests: int
    """Retries and resumed answers included."""
    resumed: int
    """The answers that came from an earlier run's journal."""
    tokens: int
    """As the server counted them."""
