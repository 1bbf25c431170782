"""Which prefixes `harden` trains."""

from collections.abc import Callable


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
