"""What `customer list` knows of a customer, and what admission measures of their adapter. Neither holds a key."""

import datetime
from dataclasses import dataclass
from typing import Literal

from holdback.guarding.keys import SealedAdapter

Harm = Literal["cheaper-copy", "weaker-mark", "reveals-pattern"]
PROBED_TOKENS = 32_000
"""What a thief is taken to spend on estimating the bias: about as much as on a good copy."""
_LEAST_RECOVERY = 0.1
_WEAKEST_MARK = 1 / 4
"""It halves the mark's z."""
_LEAST_HIDDEN = 3 / 4
"""Of what a thief with no adapter cannot subtract. Less takes their copy's z from about 6 to too low to name."""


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
    adapter: SealedAdapter | None


@dataclass(frozen=True, kw_only=True)
class Effects:
    """What an adapter does to the price of a copy and to the text mark. Those of the mark are None without one."""

    tokens: int
    plain_recovery: float
    """Of the owner's model, from `tokens` of its answers with no adapter."""
    recovery: float
    """The same from half as many, with the adapter in place."""
    leaked_low: float
    """The same without what the adapter itself knows, which is no leak: the lower end of its 95% interval."""
    mark_strength: float | None = None
    """The mark's KL in each written token, as a share of that with no adapter."""
    revealed: float | None = None
    """The share of the key's pattern that the customer can expect to subtract, after as many tokens as a copy takes."""
    plain_revealed: float | None = None

    @property
    def is_measured(self) -> bool:
        """If plain distillation learnt nothing, the comparison says nothing."""
        return self.plain_recovery >= _LEAST_RECOVERY


def harms(effects: Effects) -> list[Harm]:
    found: list[Harm] = []
    if effects.leaked_low > max(effects.plain_recovery, _LEAST_RECOVERY):
        found.append("cheaper-copy")
    if effects.mark_strength is None or effects.revealed is None or effects.plain_revealed is None:
        return found
    # A classifier's answers carry little of the mark, and little of the model too.
    gives_copy = effects.recovery >= max(effects.plain_recovery / 2, _LEAST_RECOVERY)
    if gives_copy and effects.mark_strength < _WEAKEST_MARK:
        found.append("weaker-mark")
    if 1 - effects.revealed < _LEAST_HIDDEN * (1 - effects.plain_revealed):
        found.append("reveals-pattern")
    return found
