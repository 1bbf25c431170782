"""The result of `harden`."""

from dataclasses import dataclass
from typing import Literal

from holdback.core.results import DataSummary, ModelSummary, Result
from holdback.defences.records import BaseEquality

GainMeasure = Literal["loss", "divergence"]
ScoredTokens = Literal["rows", "answers"]


@dataclass(frozen=True, kw_only=True)
class PrefixGain:
    """The base with its first layers replaced, on the held-out rows."""

    layers: int
    loss: float
    """In nats per token."""
    gain_kept: float | None
    """None where there is no fine-tune to compare with."""
    interval: tuple[float, float] | None
    """95%, over rows."""
    divergence_closed: float | None
    """The share of the base's KL divergence from the fine-tune that is gone."""
    answer_gain_kept: float | None
    """Where whole rows are scored, the same share on their answers alone, if the fine-tune clearly gains there."""
    answer_interval: tuple[float, float] | None


@dataclass(frozen=True, kw_only=True)
class BenchmarkGain:
    name: str
    metric: str
    rows: int
    base: float
    tuned: float | None
    hardened: float
    gain_kept: float | None
    """None unless the fine-tune is clearly better than the base on these rows."""
    interval: tuple[float, float] | None


@dataclass(frozen=True, kw_only=True)
class HardenResult(Result):
    kind: Literal["harden"] = "harden"
    model: ModelSummary
    """The model that was given, which is not hardened."""
    base: ModelSummary
    hardened: ModelSummary | None
    """The one in `model/`. This and the next four are None if no prefix met `--keep`."""
    equality: BaseEquality | None
    """Of `hardened`, read back from its files."""
    private_layers: tuple[int, ...] | None
    gain_kept: float | None
    gain_kept_interval: tuple[float, float] | None
    measure: GainMeasure
    """The gain is the fall in loss or, where the rows show none or were sampled, in divergence from the fine-tune."""
    scored_tokens: ScoredTokens
    """Whole rows if the fine-tune gains on their prompts too. Plain text is all answer."""
    base_loss: float
    tuned_loss: float | None
    scoring_rows: int
    curve: tuple[PrefixGain, ...]
    """Each prefix that was trained in full."""
    trials: tuple[PrefixGain, ...] = ()
    """Each prefix after a short run, by which the search chose what to train in full."""
    untrained_curve: tuple[PrefixGain, ...]
    """The fine-tune's own first layers, as they are."""
    learning_rate: float | None
    """None if nothing had to be trained."""
    training_tokens: int
    """In one epoch."""
    sampled_tokens: int
    precision: str
    left_behind: tuple[str, ...]
    """What the fine-tune changed outside its layers, and the hardened model lacks, as sentences."""
    benchmarks: tuple[BenchmarkGain, ...]
    data: tuple[DataSummary, ...]

    @property
    def verdict(self) -> Literal["inconclusive"] | None:
        """`harden` judges no release. This only fails the command where it wrote no model."""
        return "inconclusive" if self.private_layers is None else None
