"""The result of `audit`: what was recovered of the last layer, and the findings on a local model or on a server."""

from dataclasses import dataclass
from typing import Literal

from holdback.core.results import ModelSummary, Result, Verdict

Norm = Literal["rms", "layer"]
SpanStatus = Literal["found", "no gap", "too few rows", "too few columns", "not finite"]
EllipsoidStatus = Literal["found", "too few samples", "no ellipsoid", "too noisy", "not converged"]
DimensionStatus = Literal["measured", "too few samples"]

LEAK_ERROR = 0.1
"""A layer recovered with at most this relative error has leaked."""


@dataclass(frozen=True, kw_only=True)
class Span:
    status: SpanStatus
    effective_rank: int | None
    """The dimension of the outputs about their mean."""
    gap: float | None
    residual: float | None
    """The RMS of what lies outside the subspace, in nats."""
    rows: int
    columns: int
    """With `rows`, the size of the table once what could not be used was dropped."""
    spectrum: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Condition:
    """One of the paper's regularity conditions.

    R1: the spectrum has a gap at full rank. R2: one positive definite form fits. R3: it also fits unseen vectors.
    """

    name: Literal["R1", "R2", "R3"]
    met: bool | None
    """None where it was not measured."""
    evidence: str


@dataclass(frozen=True, kw_only=True)
class Rotation:
    """The fit of the ellipsoid, which gives the layer up to a rotation."""

    status: EllipsoidStatus
    samples: int
    unknowns: int
    passes: int = 0
    held_out_residual: float | None = None
    """How far vectors that the fit never saw lie from the surface, as a share of their spread."""
    estimated_error: float | None = None
    """The layer's relative error as an outsider can judge it, without the weights."""
    axis_ratio: float | None = None
    """The ellipsoid's longest axis over its shortest."""


@dataclass(frozen=True, kw_only=True)
class IntrinsicDimension:
    """Local PCA, believed only where it agrees with TwoNN. On the trained models that were measured, it did not."""

    status: DimensionStatus
    samples: int
    local_pca: int | None
    two_nearest: float | None
    """The TwoNN estimate, which reads low in many dimensions."""
    bottleneck: int | None
    """The span less the dimension, less the one that the norm takes away."""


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
        return self.width - 1 if self.norm == "layer" else self.width


@dataclass(frozen=True, kw_only=True)
class RotationCost:
    samples: int
    """Output vectors, each one request to a server that gives one vector a reply."""
    storage_bytes: int
    operations: int
    """A rough count of the floating-point operations of collecting and solving."""


@dataclass(frozen=True, kw_only=True)
class DefenceAttempt:
    """One attack against one defence."""

    attack: LayerAttack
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
    attempts: tuple[DefenceAttempt, ...]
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


@dataclass(frozen=True, kw_only=True)
class Traffic:
    requests: int
    """Retries and resumed answers included."""
    resumed: int
    """The answers that came from an earlier run's journal."""
    tokens: int
    """As the server counted them."""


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


@dataclass(frozen=True, kw_only=True)
class ChannelSummary:
    """One way to get log-probabilities."""

    name: str
    route: str
    open: bool | None
    """None where the probe was not answered."""
    requests: int | None = None
    """The fewest that yield the whole layer up to a linear map."""
    evidence: str = ""


@dataclass(frozen=True, kw_only=True)
class AuditResult(Result):
    kind: str = "audit"
    model: ModelSummary | None
    verdict: Verdict
    hidden_size: int | None
    norm: Norm | None
    linear_error: float | None
    """The relative error of the recovered layer after the best linear map. None without the true weights."""
    rotation_error: float | None
    """The same after the best rotation and scale."""
    channels: tuple[ChannelSummary, ...]
    span: Span | None
    regularity: tuple[Condition, ...]
    rotation: Rotation | None = None
    model_findings: ModelFindings | None = None
    server_findings: ServerFindings | None = None
    public_base: str | None = None
    """The public base with which a server's last layer was compared."""

    def __post_init__(self) -> None:
        if (self.model_findings is None) == (self.server_findings is None):
            raise ValueError("it must have either model_findings or server_findings")
