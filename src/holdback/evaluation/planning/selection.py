"""The paper's rule, the smallest prefix with RS ≥ (1 − ε) · RS(full), on as few rows as settle it.

The data is looked at a fixed number of times, each twice as large as the last. The error rate is divided
in advance among every look and every prefix, so stopping at the first clear answer does not raise it.
A prefix of n layers gets 1 / (n (n + 1)) of it: the shares add up to less than one, and short prefixes matter most.
On very few rows Student's interval is too narrow for skewed losses, so those looks get a tiny share, and settle only
what is far from the threshold.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from holdback.evaluation.planning.resilience import FULL, VICTIM, Variant
from holdback.results.plan import Choice
from holdback.stats import Estimate, Floats, ratio_of_sums, ratio_over_seeds

ERROR_RATE = 0.05
FIRST_LOOK = 8
FEW_ROWS = 32
_SHARE_OF_FEW = 0.01
_FAR = 1 / 8
"""Of RS(full)."""
MAX_ROWS = 1500
"""The size of the paper's evaluation set."""


class Losses(Protocol):
    tokens: Floats

    def losses(self, variant: Variant) -> Floats: ...

    def measure(self, variants: Sequence[Variant], rows: int) -> None: ...


def prefix(length: int) -> tuple[int, ...]:
    return tuple(range(length))


def doubling_looks(rows: int) -> list[int]:
    looks = [min(FIRST_LOOK, rows)]
    while looks[-1] < rows:
        looks.append(min(2 * looks[-1], rows))
    return looks


@dataclass(frozen=True)
class Selector:
    source: Losses
    depth: int
    looks: Sequence[int]

    def settle(self, epsilon: float) -> None:
        """Read more rows until those of every prefix up to the chosen one are enough, or none are left."""
        for rows in self.looks:
            lengths = range(1, (self._scan(epsilon, rows) or self.depth) + 1)
            if all(self._settled(prefix(length), epsilon) for length in lengths):
                return

    def choose(self, epsilon: float) -> Choice:
        """The choice on the rows read so far. Prefixes that have no score yet get the first look."""
        length = self._scan(epsilon, self.looks[0])
        clear = all(self._is_clear(prefix(shorter), epsilon) for shorter in range(1, (length or self.depth) + 1))
        return Choice(epsilon=epsilon, private_layers=prefix(length) if length else None, clear=clear)

    def first_clear_pass(self, epsilon: float) -> tuple[int, ...] | None:
        for length in range(1, self.depth + 1):
            self._measure_from(length, epsilon, self.looks[0])
            if self.passes(prefix(length), epsilon) and self._is_clear(prefix(length), epsilon):
                return prefix(length)
        return None

    def passes(self, variant: Variant, epsilon: float) -> bool:
        return self._over_rows(variant, epsilon).mean >= 0

    def _scan(self, epsilon: float, rows: int) -> int | None:
        """The length of the first prefix that passes. RS rises and falls with the length, so none is jumped."""
        for length in range(1, self.depth + 1):
            self._measure_from(length, epsilon, rows)
            if self.passes(prefix(length), epsilon):
                return length
        return None

    def _measure_from(self, length: int, epsilon: float, rows: int) -> None:
        if not self.source.losses(prefix(length)).size:
            # New prefixes come in growing groups, which share their random layers and one pass over the files.
            group = [prefix(longer) for longer in range(length, min(length + length // 3, self.depth) + 1)]
            self.source.measure([VICTIM, FULL, *group], self.looks[0])
        if not self._settled(prefix(length), epsilon):
            self.source.measure([VICTIM, FULL, prefix(length)], rows)

    def _margins(self, variant: Variant, epsilon: float) -> tuple[Floats, Floats]:
        """RS − (1 − ε) · RS(full) per seed and row. Pairing on rows cancels how hard each row is."""
        losses = self.source.losses(variant)
        rows = losses.shape[1]
        return losses - (1 - epsilon) * self.source.losses(FULL)[:, :rows], self.source.tokens[:rows]

    def _over_rows(self, variant: Variant, epsilon: float) -> Estimate:
        margins, tokens = self._margins(variant, epsilon)
        return ratio_of_sums(margins.mean(0), tokens)

    def _settled(self, variant: Variant, epsilon: float) -> bool:
        """Whether more rows would leave this side of the threshold unchanged."""
        estimate, few = self._over_rows(variant, epsilon), [look for look in self.looks[:-1] if look < FEW_ROWS]
        early = estimate.rows in few
        of_look = _SHARE_OF_FEW if early else (1 - _SHARE_OF_FEW * len(few)) / (len(self.looks) - len(few))
        low, high = estimate.interval(ERROR_RATE * of_look / (len(variant) * (len(variant) + 1)))
        far = abs(estimate.mean) > _FAR * self._over_rows(FULL, 1).mean
        return (low > 0 or high < 0) and (not early or (far and self._seeds_agree(variant, epsilon)))

    def _is_clear(self, variant: Variant, epsilon: float) -> bool:
        """Whether other seeds would as well. More rows soon stop helping, so only early looks wait for it."""
        return self._settled(variant, epsilon) and self._seeds_agree(variant, epsilon)

    def _seeds_agree(self, variant: Variant, epsilon: float) -> bool:
        margin = ratio_over_seeds(*self._margins(variant, epsilon))
        return abs(margin.mean) > 2 * (margin.stderr or 0)
