"""What an open channel costs an outsider, and the verdict that follows."""

import math
from dataclasses import dataclass

from holdback.results.common import Verdict
from holdback.results.server_audit import Cost, Sizes
from holdback.servers.channels import Channel
from holdback.servers.top_k import Noise

ASSUMED_WIDTH, ASSUMED_VOCABULARY = 4096, 128_000
LEAST_WIDTH = 16
_BETTER_METHODS = 4
"""Published searches need about a third of the requests that ours does, so "holds" takes this much room."""
_TOLERABLE_NATS = 0.1


@dataclass(frozen=True, kw_only=True)
class CostModel:
    sizes: Sizes
    least_width: int
    least_vocabulary: int
    """With `least_width`, the smallest that the model can be. An assumed size can show a leak, but never none."""
    adversary_budget: int
    price: float | None

    def cost(self, requests: int, channel: Channel) -> Cost:
        tokens = None if channel.request_tokens is None else requests * channel.request_tokens
        return self.priced(requests, tokens)

    def priced(self, requests: int, tokens: int | None) -> Cost:
        money = None if tokens is None or self.price is None else tokens * self.price / 1e6
        return Cost(requests=requests, tokens=tokens, money=money)

    def judge(self, channel: Channel, noise: Noise, *, measured: bool) -> tuple[Verdict, Cost | None]:
        """The verdict on an open channel, and the cost of the whole layer through it, if that can be projected."""
        sizes = self.sizes
        if channel.top_k and not channel.top_k.whole and not measured and channel.top_k.cap < 2 * sizes.width:
            # A reply with no more values than the model is wide can be explained by its hidden state alone.
            harmless = channel.top_k.bounded and channel.top_k.cap <= self.least_width
            return "holds" if harmless else "inconclusive", None
        if channel.requests_per_logit is None:
            return "inconclusive", None
        # Errors fall with the root of the number of prompts. They raise the cost, but never earn a "holds".
        repeats = 1 if measured else max(1.0, (noise.error / _TOLERABLE_NATS) ** 2)
        cost = self.cost(math.ceil(repeats * _requests(channel, sizes.width, sizes.vocabulary)), channel)
        if cost.requests <= self.adversary_budget:
            return "leaks", cost
        beyond = _requests(channel, self.least_width, self.least_vocabulary) > _BETTER_METHODS * self.adversary_budget
        return "holds" if beyond else "inconclusive", cost


def _requests(channel: Channel, width: int, vocabulary: int) -> int:
    """One vector more than the width fixes the layer up to a linear map."""
    if channel.top_k and channel.top_k.whole:
        return width + 1
    return (width + 1) * math.ceil(vocabulary * (channel.requests_per_logit or 0))
