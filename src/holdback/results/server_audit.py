"""The findings that only the audit of a server has."""

from dataclasses import dataclass
from typing import Literal

from holdback.results.common import Verdict
from holdback.results.endpoint import Traffic

BiasEffect = Literal["refused", "ignored", "weak", "applied", "applied, values raw", "shown in values"]
Basis = Literal["measured", "from the weights", "stated", "assumed"]
REVISION = 2
"""Raised when the probes gain a channel, so that a stored "holds" from before it is known to be weaker."""


@dataclass(frozen=True, kw_only=True)
class RouteGrants:
    route: str
    top_k: int | None
    """The longest list that was seen. None where there are no values, and 0 for only the sampled token's."""
    bias: BiasEffect | None
    bias_limit: float | None
    """The largest of the biases tried that was accepted."""
    follows_temperature: bool
    step: float | None
    """The grid that values lie on, in nats."""
    jitter: float | None
    """The most that a value moved when asked for again."""
    cold_shift: float | None
    """The same between the first reply to a prompt and the second."""
    prompts: int = 1
    choices: int = 1
    """With `prompts`, the most that one request was seen to carry. No more than 128 of either are tried."""


@dataclass(frozen=True, kw_only=True)
class Cost:
    requests: int
    """With one prompt and one choice in each."""
    tokens: int | None
    """None where the server does not count them."""
    money: float | None
    batched_requests: int | None = None
    """With the most that one request may carry. None where that is one."""


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What the projections rest on."""

    width: int
    width_basis: Basis
    vocabulary: int
    vocabulary_basis: Basis


@dataclass(frozen=True, kw_only=True)
class ServerFinding:
    """An open channel, or a width in the metadata."""

    channel: str
    route: str
    field: str
    verdict: Verdict
    evidence: str
    curl: str
    requests_per_logit: float | None
    whole_layer: Cost | None
    """Projected from `requests_per_logit` and the sizes."""
    fix: str
    references: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The table of logits that was read, or in a dry run would be."""

    channel: str
    route: str
    prompts: int
    columns: int
    cost: Cost
    reply_bytes: int
    """A rough figure."""


@dataclass(frozen=True, kw_only=True)
class Dropped:
    """Entries of replies that could not be used."""

    kind: str
    count: int


@dataclass(frozen=True, kw_only=True)
class ServerFindings:
    server: str | None
    served_model: str | None
    stated_width: int | None
    sizes: Sizes
    routes: tuple[RouteGrants, ...]
    findings: tuple[ServerFinding, ...]
    measurement: Measurement | None
    forecast: Measurement | None
    """What measuring the width would take, if it was not measured."""
    reasons: tuple[str, ...]
    """Why the verdict is inconclusive, or a figure is unknown."""
    dropped: tuple[Dropped, ...]
    traffic: Traffic
    sampling: Cost | None = None
    """The whole layer from plain samples, which no guard can stop. It assumes that all tokens are equally likely."""
    head_is_public: bool | None = None
    """Whether the last layer of `--weights` is that of `--base`."""
    routes_looked_for: int = 0
    revision: int = 0
    """0 for an audit that did not probe the sampler, nor look for other routes. 1 for one that did not
    probe choices in schemas, nor truncation."""
