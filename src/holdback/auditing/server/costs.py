"""What an open channel costs an outsider, and the verdict that follows."""

import math
from dataclasses import dataclass

from holdback.auditing.result import Cost, Sizes
from holdback.auditing.server.channels import Channel
from holdback.auditing.server.surface_probes import MOST_TRIED, Capacity
from holdback.auditing.server.survey import Survey
from holdback.core.results import Verdict

ASSUMED_WIDTH, ASSUMED_VOCABULARY = 4096, 128_000
LEAST_WIDTH = 16
_BETTER_METHODS = 4
"""Published searches need about a third of the requests that ours does, so "holds" takes this much room."""
_TOLERABLE_NATS = 0.1
_SEARCHES = ("bias_only", "top_1_bias", "sampler", "truncation", "choice", "tool_schema")
"""Each prompt needs its own settings, so a batch helps by less than its size."""
_SAMPLED = ("sampled_token", "choice", "tool_schema")
"""Every choice of a request is another sample."""


@dataclass(frozen=True, kw_only=True)
class CostModel:
    sizes: Sizes
    least_width: int
    least_vocabulary: int
    """With `least_width`, the smallest that the model can be. An assumed size can show a leak, but never none."""
    adversary_budget: int
    price: float | None

    def cost(self, requests: int, channel: Channel, batch: int = 1) -> Cost:
        tokens = None if channel.request_tokens is None else requests * channel.request_tokens
        return self.priced(requests, tokens, batch)

    def priced(self, requests: int, tokens: int | None, batch: int = 1) -> Cost:
        money = None if tokens is None or self.price is None else tokens * self.price / 1e6
        batched = -(-requests // batch) if batch > 1 else None
        return Cost(requests=requests, tokens=tokens, money=money, batched_requests=batched)

    def sampling(self, capacity: Capacity, request_tokens: int | None) -> Cost:
        """A token that was seen n times has its logit to 1/√n. The choices of one prompt share its tokens."""
        samples = (self.sizes.width + 1) * self.sizes.vocabulary * round(_TOLERABLE_NATS**-2)
        tokens = None if request_tokens is None else samples + samples * max(0, request_tokens - 1) // capacity.choices
        return self.priced(samples, tokens, capacity.answers)

    def judge(self, channel: Channel, survey: Survey, *, measured: bool = False) -> tuple[Verdict, Cost | None]:
        """The verdict on an open channel, and the cost of the whole layer through it, if that can be projected."""
        sizes, top_k, capacity = self.sizes, channel.top_k, survey.capacity_of(channel)
        if channel.name == "weights_export":
            return "leaks", None
        if top_k and not top_k.whole and not measured and top_k.cap < 2 * sizes.width:
            # A reply with no more values than the model is wide can be explained by its hidden state alone.
            return "holds" if top_k.bounded and top_k.cap <= self.least_width else "inconclusive", None
        if channel.requests_per_logit is None:
            return "inconclusive", None
        # Errors fall with the root of the number of prompts. They raise the cost, but never earn a "holds".
        repeats = 1 if measured else max(1.0, (survey.noise_of(channel).error / _TOLERABLE_NATS) ** 2)
        batch = capacity.answers if channel.name in _SAMPLED else capacity.prompts
        requests = math.ceil(repeats * _requests(channel, sizes.width, sizes.vocabulary))
        cost = self.cost(requests, channel, 1 if channel.name in _SEARCHES else batch)
        if (cost.batched_requests or requests) <= self.adversary_budget:
            return "leaks", cost
        fewest = _requests(channel, self.least_width, self.least_vocabulary) / batch
        beyond = batch < MOST_TRIED and fewest > _BETTER_METHODS * self.adversary_budget
        return "holds" if beyond else "inconclusive", cost


def _requests(channel: Channel, width: int, vocabulary: int) -> int:
    """One vector more than the width fixes the layer up to a linear map."""
    if channel.top_k and channel.top_k.whole:
        return width + 1
    return (width + 1) * math.ceil(vocabulary * (channel.requests_per_logit or 0))
