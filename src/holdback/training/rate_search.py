"""The search for a learning rate. A copier left with a poor one would make any choice look safe."""

import math
from collections.abc import Callable

FACTOR = 3.0
MOST_PROBES = 6


def search_rate(first: float, loss_at: Callable[[float], float]) -> float:
    """Step by `FACTOR` until the best rate has a worse one on each side."""
    losses: dict[int, float] = {}

    def best() -> int:
        return min(losses, key=lambda power: (losses[power], power))

    wanted = [0]
    while wanted and len(losses) < MOST_PROBES:
        loss = loss_at(first * FACTOR ** wanted[0])
        losses[wanted[0]] = loss if math.isfinite(loss) else math.inf
        wanted = [power for power in (best() - 1, best() + 1) if power not in losses]
    return first * FACTOR ** best()
