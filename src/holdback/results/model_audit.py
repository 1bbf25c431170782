"""The findings that only the audit of a local model has."""

from dataclasses import dataclass
from typing import Literal

from holdback.results.common import Verdict
from holdback.results.recovery import LEAK_ERROR, IntrinsicDimension, Norm

LAYER_FILE = "last-layer.safetensors"

OutputDefence = Literal["noise", "rounding", "top-k"]
LayerAttack = Literal["plain", "averaging", "more prompts", "logit bias"]


@dataclass(frozen=True, kw_only=True)
class TrueLayer:
    """The last layer as the weights have it."""

    width: int
    """Of the head's input. A projection before the head makes this differ from `model_width`."""
    model_width: int
    vocabulary: int
    norm: Norm | None
    head_bias: bool
    logit_scale: float
    soft_cap: float | None
    tied: bool
    """Whether the input embedding is the same matrix, and so leaks with it."""
    share: float
    """Of all the model's parameters."""

    @property
    def rank(self) -> int:
        return self.width - (self.norm == "layer")


@dataclass(frozen=True, kw_only=True)
class RotationCost:
    samples: int
    """Output vectors, each one request to a server that gives one vector a reply."""
    storage_bytes: int
    operations: int
    """A rough count of the floating-point operations of collecting and solving."""


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One attack against one defence."""

    copier: LayerAttack
    verdict: Verdict
    requests: int | None
    effective_rank: int | None
    linear_error: float | None
    """On the sampled tokens. Where no gap shows, the attacker is told the rank."""
    projected: bool = False
    """Whether `requests` was counted and not tried."""

    @property
    def succeeds(self) -> bool:
        return self.projected or (self.linear_error is not None and self.linear_error <= LEAK_ERROR)


@dataclass(frozen=True, kw_only=True)
class DefenceTrial:
    defence: OutputDefence
    setting: float
    """The standard deviation in nats, the number of decimals, or k."""
    verdict: Verdict
    """Against the best attacker, on a server that refuses logit_bias."""
    attempts: tuple[Attempt, ...]
    divergence: float
    """The KL divergence of what is served from the model's own distribution, in nats per token."""
    top1_changes: float

    @property
    def leaking_requests(self) -> int | None:
        """The fewest with which any attacker gets the layer, within the budget or not."""
        return min(
            (attempt.requests for attempt in self.attempts if attempt.succeeds and attempt.requests), default=None
        )


@dataclass(frozen=True, kw_only=True)
class ModelFindings:
    true_layer: TrueLayer
    queries: int
    """The vectors that the width and the linear recovery took."""
    checked_tokens: int
    """How many rows of the layer the errors were measured on: all, or a random sample of a very large layer."""
    reasons: tuple[str, ...]
    """Why the width, the norm or the verdict is unknown."""
    soft_cap: float | None
    """As recovered from the outputs."""
    rotation_cost: RotationCost | None
    intrinsic_dimension: IntrinsicDimension | None
    defences: tuple[DefenceTrial, ...]
    recommended: DefenceTrial | None
    layer_file: str | None
    """Its name in the run folder."""
    public_in: str | None = None
    """The public base that has this very layer, so that recovering it is no loss."""
