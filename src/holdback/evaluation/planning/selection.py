"""The paper's rule, the smallest prefix with RS ≥ (1 − ε) · RS(full), on as few rows as settle it.

The data is looked at a fixed number of times, each twice as large as the last. The error rate is divided
in advance among every look and every prefix, so stopping at the first clear answer does not raise it.
A prefix of n layers gets 1 / (n (n + 1)) of it: the shares add up to less than one, and short prefixes matter most.
On very few rows Student's interval is too narrow for skewed losses, so those looks get a tiny share, and settle only
what is far from the threshold.

Reading also stops once the rows that are left are unlikely to make the choice clear, as when the seeds disagree. It is
then too close to call, which is never an error, so giving up cannot raise the error rate.
"""

import math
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
DEFAULT_WORK = 2 * 10**11
"""Parameters times tokens, for one scored model. It is about 2,400 tokens of distilgpt2."""
_SURPRISE = 0.05
"""More rows are expected to keep an estimate within its interval at this error rate."""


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


def default_rows(tokens: Floats, parameters: int) -> int:
    """The last look within the default work, but at least the first that can settle a narrow margin."""
    looks = doubling_looks(len(tokens))
    return max(look for look in looks if look <= FEW_ROWS or tokens[:look].sum() * parameters <= DEFAULT_WORK)


def _reach(estimate: Estimate) -> float:
    """How far more rows are likely to move it."""
    return estimate.interval(_SURPRISE)[1] - estimate.mean


@dataclass(frozen=True)
class Selector:
    source: Losses
    depth: int
    looks: Sequence[int]

    def settle(self, epsilon: float) -> None:
        """Read more rows until those of every prefix up to the chosen one are enough, or more would not help."""
        for rows in self.looks:
            prefixes = [prefix(length) for length in range(1, (self._scan(epsilon, rows) or self.depth) + 1)]
            if all(self._settled(each, epsilon) for each in prefixes) or self._stays_too_close(prefixes, epsilon):
                return

    def choose(self, epsilon: float) -> Choice:
        """The choice on the rows read so far. Prefixes that have no score yet get the first look."""
        length = self._scan(epsilon, self.looks[0])
        clear = all(self._is_clear(prefix(shorter), epsilon) for shorter in range(1, (length or self.depth) + 1))
        return Choice(epsilon=epsilon, private_layers=prefix(length) if length else None, clear=clear)

    def first_clear_pass(self, epsilon: float) -> tuple[int, ...] | None:
        for length in range(1, self.depth + 1):
            self.source.measure([VICTIM, FULL, prefix(length)], self.looks[0])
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
        estimate = self._over_rows(variant, epsilon)
        low, high = estimate.interval(self._error_rate(variant, estimate.rows))
        if low <= 0 <= high:
            return False
        if estimate.rows not in self._early_looks:
            return True
        far = abs(estimate.mean) > _FAR * self._over_rows(FULL, 1).mean
        return far and self._seeds_agree(variant, epsilon)

    @property
    def _early_looks(self) -> list[int]:
        return [look for look in self.looks[:-1] if look < FEW_ROWS]

    def _error_rate(self, variant: Variant, rows: int) -> float:
        """The share of one prefix at one look."""
        early = self._early_looks
        of_later_look = (1 - _SHARE_OF_FEW * len(early)) / (len(self.looks) - len(early))
        of_look = _SHARE_OF_FEW if rows in early else of_later_look
        return ERROR_RATE * of_look / (len(variant) * (len(variant) + 1))

    def _stays_too_close(self, prefixes: Sequence[Variant], epsilon: float) -> bool:
        """Whether one of them cannot become clear, and no shorter one may yet pass and be chosen before it."""
        for each in prefixes:
            if self._hopeless(each, epsilon):
                return True
            _, highest = self._over_rows(each, epsilon).interval(_SURPRISE)
            if highest >= 0:
                return False
        return False

    def _hopeless(self, variant: Variant, epsilon: float) -> bool:
        """Whether even a lucky run of the remaining rows would leave this prefix too close to call.

        It is judged by the widest margin that those rows are likely to give, and the least that the last look needs.
        """
        now, last = self._over_rows(variant, epsilon), self.looks[-1]
        if now.stderr is None:
            return False
        share_read = now.rows / last
        widest = abs(now.mean) + _reach(now) * math.sqrt(1 - share_read)
        at_last = Estimate(0, now.stderr * math.sqrt(share_read), last)
        _, needed_by_rows = at_last.interval(self._error_rate(variant, last))
        needed_by_seeds = 2 * self._lasting_seed_error(variant, epsilon)
        return widest < max(needed_by_rows, needed_by_seeds)

    def _lasting_seed_error(self, variant: Variant, epsilon: float) -> float:
        """The least standard error over seeds that more rows are likely to leave."""
        margins, tokens = self._margins(variant, epsilon)
        seeds = len(margins)
        if seeds < 2:
            return 0
        offsets = [ratio_of_sums(own - margins.mean(0), tokens) for own in margins]
        lasting = [max(0, abs(each.mean) - _reach(each)) for each in offsets]
        return math.sqrt(sum(each**2 for each in lasting) / (seeds - 1) / seeds)

    def _is_clear(self, variant: Variant, epsilon: float) -> bool:
        """Whether other seeds would as well. More rows soon stop helping, so only early looks wait for it."""
        return self._settled(variant, epsilon) and self._seeds_agree(variant, epsilon)

    def _seeds_agree(self, variant: Variant, epsilon: float) -> bool:
        margin = ratio_over_seeds(*self._margins(variant, epsilon))
        return abs(margin.mean) > 2 * (margin.stderr or 0)
