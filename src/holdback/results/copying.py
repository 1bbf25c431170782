"""What `verify` and `sweep` share: their settings, and how each copier did."""

import math
from dataclasses import dataclass
from typing import Literal

from holdback.results.assessment import BaseStatus
from holdback.results.benchmarks import BenchmarkComparison
from holdback.results.common import ModelSummary, Result, Verdict
from holdback.results.equality import BaseEquality
from holdback.results.reading import DataSummary

COPIED = 0.9
"""The recovery at which a copy counts as made."""


@dataclass(frozen=True, kw_only=True)
class Method:
    """How the copiers were trained and scored."""

    query_tokens: int
    sampled_tokens: int
    """Those of the query tokens that are in rows that the victim continued."""
    seeds: int
    epochs: int
    learning_rate: float | None
    """None where each copier searched for its own."""
    weight_decay: float
    schedule: Literal["linear", "cosine"]
    batch_tokens: int | None
    batch_rows: int | None
    precision: str
    processes: int
    scoring_rows: int
    scoring_tokens: int


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """A replica part of the way through training, beside the baseline at the same point. Means over seeds."""

    query_tokens: int
    flops: float
    recovery: float | None
    advantage: float | None
    divergence: float
    """KL(victim ‖ replica), in nats per token."""
    loss: float
    agreement: float
    """How often the replica's likeliest token is the victim's."""
    baseline_divergence: float
    baseline_loss: float


@dataclass(frozen=True, kw_only=True)
class CopierResult:
    """The figures are None for a copier that could not be run."""

    name: str
    verdict: Verdict
    reason: str
    given: str
    query_tokens: int
    start: str | None = None
    """What the copier would have with nothing published."""
    recovery: float | None = None
    recovery_stderr: float | None = None
    advantage: float | None = None
    """None also where the baseline matches the victim."""
    advantage_low: float | None = None
    """The ends of the 95% interval."""
    advantage_high: float | None = None
    loss: float | None = None
    agreement: float | None = None
    learning_rate: float | None = None
    baseline_learning_rate: float | None = None
    still_improving: bool | None = None
    tokens_to_copy: int | None = None
    """The query tokens at the first point with 90% recovery; None if the budget did not reach it."""
    flops_to_copy: float | None = None
    curve: tuple[CurvePoint, ...] = ()
    benchmarks: BenchmarkComparison | None = None
    replicas: tuple[str, ...] = ()
    """Saved replicas, relative to the run folder."""
    revision: int = 0
    """Of the attack's code. It rises when the attack gets stronger."""
    needs_boundary: bool = False
    check: str | None = None
    """The name of the rule that made it inconclusive."""

    @property
    def divergence(self) -> float:
        """At the end of the budget; infinite if there is no replica."""
        return self.curve[-1].divergence if self.curve else math.inf


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The copiers against one set of private layers."""

    layers: tuple[int, ...]
    verdict: Verdict
    copiers: tuple[CopierResult, ...]


@dataclass(frozen=True, kw_only=True)
class CopyResult(Result):
    model: ModelSummary
    method: Method
    relative: str | None
    victim_loss: float
    frequency_divergence: float
    """KL from the victim to a model that knows only how often each token occurs outside the scoring rows."""
    data: tuple[DataSummary, ...]
    base_status: BaseStatus | None = None
    base_equality: BaseEquality | None = None
    defence: str | None = None
    """Its name and strength, if there is one besides the private layers."""
