"""How exact and how repeatable a route's values are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from holdback.servers.failures import Failed
from holdback.servers.listings import HARMLESS_CAP, Listing, shift
from holdback.servers.replies import Step

_FLOAT32_STEP = 1e-6
"""About the spacing of float32 at the size of a logit."""
_PROMPTS_TRIED = 6


@dataclass(frozen=True)
class Noise:
    """All in nats."""

    step: float = _FLOAT32_STEP
    """The grid that values lie on."""
    jitter: float | None = None
    """The most that a value moved when asked for again."""
    cold_shift: float | None = None
    """The same between the first reply to a prompt and the second."""

    @property
    def error(self) -> float:
        """The RMS error of one value."""
        return math.hypot(self.step / 12**0.5, (self.jitter or 0) / 2)

    @property
    def needs_warming(self) -> bool:
        return (self.cold_shift or 0) > 3 * (self.jitter or 0) + 10 * _FLOAT32_STEP


def measure_noise(listing: Listing, first_prompt: int) -> Noise:
    """Asks three times for a prompt that the server has not seen."""
    caller, count = listing.caller, min(listing.asked, HARMLESS_CAP)
    known = [listing.longest] if listing.longest else []
    for index in range(first_prompt, first_prompt - _PROMPTS_TRIED, -1):
        prompt = caller.server.prompt(index)
        try:
            if not (first := listing.ask(prompt, count)).has_values:
                continue
            replies = [first, *(listing.ask(prompt, count, repeat=repeat) for repeat in (1, 2))]
        except Failed:
            continue
        if all(reply.has_values for reply in replies):
            cold, warm, again = (reply.steps[0] for reply in replies)
            return Noise(_grid([*known, warm]), shift(caller, warm, again), shift(caller, cold, warm))
    return Noise(_grid(known))


def _grid(steps: Sequence[Step]) -> float:
    """Rounding puts values on a decimal grid. Half-precision logits put their differences on a binary one."""
    lists = [
        [entry.logprob for entry in (step.own, *step.listed[:HARMLESS_CAP]) if entry.logprob is not None]
        for step in steps
    ]
    values = {value for listed in lists for value in listed}
    for decimals in range(6):
        if values and all(round(value, decimals) == value for value in values):
            return 10.0**-decimals
    differences = {value - listed[0] for listed in lists for value in listed} - {0}
    for power in range(10):
        step = 2.0**-power
        if len(differences) >= 3 and all(abs(math.remainder(gap, step)) < 1e-5 for gap in differences):
            return step
    return _FLOAT32_STEP
