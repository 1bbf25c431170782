"""The search for a learning rate. An attack left with a poor one would make any choice look safe."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from holdback.run.progress import Advance
from holdback.training.trainer import DivergedError, Trainer

FACTOR = 3.0
MOST_PROBES = 6
_INERTIA = 0.25
"""Probes are short and noisy, so each step from the first rate must win by this share of that one's late gain."""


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


@dataclass(frozen=True)
class Probe:
    """The held-out loss of a short run at one rate. It is infinite past where the run diverged or was dropped."""

    halfway: float = math.inf
    final: float = math.inf

    @classmethod
    def of(cls, trainer: Trainer, steps: int, loss: Callable[[], float], rival: "Probe", advance: Advance) -> "Probe":
        """A rate is dropped halfway if it would lose even by gaining twice as much from there as `rival` did."""
        try:
            trainer.run_to(steps // 2, advance)
            if (halfway := loss()) > rival.halfway + abs(rival.halfway - rival.final):
                return cls(halfway)
            trainer.run_to(steps, advance)
        except DivergedError:
            return cls()
        return cls(halfway, final) if math.isfinite(final := loss()) else cls()


def search_with_probes(first: float, probe: Callable[[float, Probe], Probe]) -> float:
    """`probe` gets a rate and the best probe so far."""
    done = [Probe()]

    def loss_at(rate: float) -> float:
        done.append(probe(rate, min(done, key=lambda each: each.final)))
        gain = abs(done[1].halfway - done[1].final) if math.isfinite(done[1].final) else 0
        return done[-1].final + _INERTIA * gain * abs(math.log(rate / first, FACTOR))

    return search_rate(first, loss_at)
