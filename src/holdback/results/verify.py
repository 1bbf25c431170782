"""The result of `verify`, and what that of `sweep` shares with it."""

from dataclasses import dataclass, field
from typing import Literal

from holdback.results.assessment import Assessment, BaseStatus
from holdback.results.attacks import AttackResult, DefenceCost, Trial
from holdback.results.bases import Ancestry
from holdback.results.common import ModelSummary, Result, Verdict
from holdback.results.equality import BaseEquality
from holdback.results.reading import DataSummary
from holdback.settings.verify import VerifySettings


@dataclass(frozen=True, kw_only=True)
class Method:
    """How the attacks were trained and scored."""

    query_tokens: int
    sampled_tokens: int
    """Those of the query tokens that are in rows that the victim continued."""
    seeds: int
    epochs: int
    learning_rate: float | None
    """None where each attack searched for its own."""
    weight_decay: float
    schedule: Literal["linear", "cosine"]
    batch_tokens: int | None
    batch_rows: int | None
    precision: str
    processes: int
    scoring_rows: int
    scoring_tokens: int
    error_rate: float = 0.05
    """Of each interval. It is smaller where several prefixes or budgets share the 5%."""
    revision: int = 0
    """Of the code that trains and judges every attack."""


@dataclass(frozen=True, kw_only=True)
class EvaluationResult(Result):
    model: ModelSummary
    method: Method
    relative: str | None
    """The bases that were used, with commas between."""
    victim_loss: float
    frequency_divergence: float
    """KL from the victim to a model that knows only how often each token occurs outside the scoring rows."""
    data: tuple[DataSummary, ...]
    base_status: BaseStatus | None = None
    ancestry: Ancestry = field(default_factory=Ancestry)
    base_equality: BaseEquality | None = None
    defence: str | None = None
    """Its name and strength, if there is one besides the private layers."""


@dataclass(frozen=True, kw_only=True)
class SearchTrial(Trial):
    role: Literal["prefix", "last layers", "evenly spaced"]


@dataclass(frozen=True, kw_only=True)
class VerifyResult(EvaluationResult):
    kind: Literal["verify"] = "verify"
    settings: VerifySettings
    verdict: Verdict
    private_layers: tuple[int, ...]
    """After a search: the smallest prefix that holds or, if none does, every layer."""
    copiers: tuple[AttackResult, ...]
    search: tuple[SearchTrial, ...] = ()
    assessment: Assessment | None = None
    """Why `verdict` is what it is."""
    defence_cost: DefenceCost | None = None
