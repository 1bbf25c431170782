"""Which prefixes `harden` trains."""

from collections.abc import Callable

_USUAL_SHARE_LEFT = 2 / 3
"""Of the gain that a trial misses, the share that a full run misses too.

It was measured on a small Llama, and serves only until a prefix has been trained in full.
"""
_BENEFIT_OF_DOUBT = 0.9
"""Passing over a prefix for good needs a forecast that fails even with this factor on what it misses."""
_MOST_GUIDED_RUNS = 3
"""If trials have misled the search so often, it goes on without them."""


def shortest_prefix(depth: int, meets: Callable[[int], bool]) -> int | None:
    """From a quarter of the layers, double until one meets the target and then bisect. One layer is left to publish."""
    too_short = 0
    count = max(1, depth // 4)
    while not meets(count):
        if count >= depth - 1:
            return None
        too_short = count
        count = min(2 * count, depth - 1)
    while count - too_short > 1:
        middle = (too_short + count) // 2
        if meets(middle):
            count = middle
        else:
            too_short = middle
    return count


class GuidedSearch:
    """Short trials say which prefix is worth training in full, so that usually only one or two are.

    Only a full run can meet the target, and only one of the longest prefix can show that none does. Both functions give
    the gain kept by a prefix of some length, and may be called for it again.
    """

    def __init__(self, depth: int, keep: float, trial: Callable[[int], float], full: Callable[[int], float]) -> None:
        self._depth = depth
        self._keep = keep
        self._trial = trial
        self._full = full
        self._kept: dict[int, float] = {}

    def shortest(self) -> int | None:
        while True:
            count = shortest_prefix(self._depth, self._is_promising)
            if count is None or count in self._kept:
                return count
            self._kept[count] = self._full(count)

    def _is_promising(self, count: int) -> bool:
        enough = [length for length, kept in self._kept.items() if kept >= self._keep]
        if count in self._kept:
            return count in enough
        if count == self._depth - 1 or any(count > length for length in enough):
            return True
        if len(self._kept) >= _MOST_GUIDED_RUNS:
            return self._is_enough_in_full(count)
        missed = (1 - self._trial(count)) * self._share_left(count)
        if enough:
            missed *= _BENEFIT_OF_DOUBT
        return 1 - missed >= self._keep

    def _is_enough_in_full(self, count: int) -> bool:
        """It is not trained if a longer prefix has failed."""
        if any(length > count and kept < self._keep for length, kept in self._kept.items()):
            return False
        self._kept[count] = self._full(count)
        return self._kept[count] >= self._keep

    def _share_left(self, count: int) -> float:
        """As it was for the nearest prefix that has been trained in full."""
        if not self._kept:
            return _USUAL_SHARE_LEFT
        nearest = min(self._kept, key=lambda length: abs(length - count))
        missed_in_full = max(0.0, 1 - self._kept[nearest])
        missed_in_trial = 1 - self._trial(nearest)
        return missed_in_full / missed_in_trial if missed_in_trial > missed_in_full else _USUAL_SHARE_LEFT


def tried_prefixes(depth: int, needed: int) -> list[int]:
    """What the search tries, in order, if it takes `needed` layers to meet the target."""
    tried = []

    def meets(count: int) -> bool:
        tried.append(count)
        return count >= needed

    shortest_prefix(depth, meets)
    return tried


def curve_prefixes(depth: int) -> list[int]:
    """The powers of two that leave a layer to publish."""
    return [2**power for power in range((depth - 1).bit_length())]


def quarter_prefixes(depth: int) -> list[int]:
    return [max(1, depth * quarter // 4) for quarter in (1, 2, 3)]
