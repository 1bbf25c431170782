"""The results of `verify` and `sweep`."""

from dataclasses import dataclass, field
from typing import Literal

from holdback.core.ancestry import Ancestry, BaseStatus
from holdback.core.results import DataSummary, ModelSummary, Result, Verdict
from holdback.decide.assessment import Assessment
from holdback.decide.attack_results import AttackResult, Conditions, DefenceCost, Trial
from holdback.defences.records import BaseEquality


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
    base: str | None
    """The bases that were used, with commas between."""
    victim_loss: float
    frequency_divergence: float
    """KL from the victim to a model that knows only how often each token occurs outside the scoring rows."""
    data: tuple[DataSummary, ...]
    conditions: Conditions = field(default_factory=Conditions)
    base_status: BaseStatus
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
    verdict: Verdict
    private_layers: tuple[int, ...]
    """After a search: the smallest prefix that holds or, if none does, every layer."""
    attacks: tuple[AttackResult, ...]
    search: tuple[SearchTrial, ...] = ()
    assessment: Assessment | None = None
    """Why `verdict` is what it is."""
    defence_cost: DefenceCost | None = None


@dataclass(frozen=True, kw_only=True)
class SweepTrial(Trial):
    score: float
    """The resilience score RS on the scoring rows, over three seeds."""
    score_stderr: float | None
    scheme: str | None = None
    """With `--baselines`: the published scheme that this set stands for."""


@dataclass(frozen=True, kw_only=True)
class Correlation:
    """Of the resilience score with one measure of an attack, over the sets."""

    attack: str
    measure: str
    """Either recovery, ARR, or the name of a group of benchmarks."""
    sets: int
    spearman: float | None
    """None with fewer than three sets, or where one side does not vary."""
    pearson: float | None


@dataclass(frozen=True, kw_only=True)
class SweepResult(EvaluationResult):
    kind: Literal["sweep"] = "sweep"
    sets: tuple[SweepTrial, ...]
    correlations: tuple[Correlation, ...]
