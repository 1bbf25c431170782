"""What an open channel costs an outsider, and the verdict that follows."""

import math
from dataclasses import dataclass

from holdback.results.common import Verdict
from holdback.results.server_audit import Cost, Sizes
from holdback.servers.doors import Door
from holdback.servers.noise import Noise

ASSUMED_WIDTH, ASSUMED_VOCABULARY = 4096, 128_000
LEAST_WIDTH = 16
_BETTER_METHODS = 4
"""Published searches need about a third of the requests that ours does, so "holds" takes this much room."""
_TOLERABLE_NATS = 0.1


@dataclass(frozen=True, kw_only=True)
class Judge:
    sizes: Sizes
    least_width: int
    least_vocabulary: int
    """With `least_width`, the smallest that the model can be. An assumed size can show a leak, but never none."""
    adversary_budget: int
    price: float | None

    def cost(self, requests: int, door: Door) -> Cost:
        tokens = None if door.request_tokens is None else requests * door.request_tokens
        return self.priced(requests, tokens)

    def priced(self, requests: int, tokens: int | None) -> Cost:
        money = None if tokens is None or self.price is None else tokens * self.price / 1e6
        return Cost(requests=requests, tokens=tokens, money=money)

    def judge(self, door: Door, noise: Noise, *, measured: bool) -> tuple[Verdict, Cost | None]:
        """The verdict on an open channel, and the cost of the whole layer through it, if that can be projected."""
        sizes = self.sizes
        if door.listing and not door.listing.whole and not measured and door.listing.cap < 2 * sizes.width:
            # A reply with no more values than the model is wide can be explained by its hidden state alone.
            harmless = door.listing.bounded and door.listing.cap <= self.least_width
            return "holds" if harmless else "inconclusive", None
        if door.requests_per_logit is None:
            return "inconclusive", None
        # Errors fall with the root of the number of prompts. They raise the cost, but never earn a "holds".
        repeats = 1 if measured else max(1.0, (noise.error / _TOLERABLE_NATS) ** 2)
        cost = self.cost(math.ceil(repeats * _requests(door, sizes.width, sizes.vocabulary)), door)
        if cost.requests <= self.adversary_budget:
            return "leaks", cost
        beyond = _requests(door, self.least_width, self.least_vocabulary) > _BETTER_METHODS * self.adversary_budget
        return "holds" if beyond else "inconclusive", cost


def _requests(door: Door, width: int, vocabulary: int) -> int:
    """One vector more than the width fixes the layer up to a linear map."""
    if door.listing and door.listing.whole:
        return width + 1
    return (width + 1) * math.ceil(vocabulary * (door.requests_per_logit or 0))
