"""What `customer list` knows of a customer. It holds no key."""

import datetime
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CustomerStatus:
    """Counts are in tokens. A quota of None, or None left, is no limit."""

    name: str
    has_key: bool
    revoked: datetime.date | None
    quota: int | None
    monthly_quota: int | None
    spent: int
    spent_this_month: int
    left: int | None
    """What can be spent now."""
    by_day: dict[datetime.date, int]
    """In UTC. A day with no tokens is left out."""
    alerts: dict[str, datetime.date]
    """The day of the latest alert of each code."""
    copies: tuple[str, ...]
    """The folders that `mark` wrote for them."""
