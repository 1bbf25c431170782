"""How the attacks did against one set of private layers, on the scoring rows and on benchmarks. Shares are
fractions.
"""

import math
from dataclasses import dataclass
from typing import Literal

from holdback.core.results import Verdict
from holdback.defences.records import TraceRecord


@dataclass(frozen=True, kw_only=True)
class BenchmarkScore:
    """One score. Its ratios are None when it is left out."""

    name: str
    group: str
    metric: str
    shots: int
    rows: int
    chance: float
    """What a uniform guess among the options would score; 0 for open answers."""
    victim: float
    replica: float
    """Mean over seeds."""
    baseline: float
    """The surrogate of the fully private model, mean over seeds."""
    ratio: float | None
    """replica / victim."""
    ratio_stderr: float | None
    """Over seeds; None with one seed."""
    baseline_ratio: float | None
    corrected_ratio: float | None
    """(replica - chance) / (victim - chance)."""
    corrected_baseline_ratio: float | None


@dataclass(frozen=True, kw_only=True)
class BenchmarkGroup:
    """Means over one group's scores. All are None when each of its scores is left out."""

    name: str
    arr: float | None
    baseline_arr: float | None
    delta_arr: float | None
    delta_stderr: float | None
    corrected_arr: float | None


@dataclass(frozen=True, kw_only=True)
class LeftOutScore:
    name: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class BenchmarkComparison:
    """Standard errors are over seeds, so None with one. Every number is None when every score is left out."""

    scores: tuple[BenchmarkScore, ...]
    """Every score that was measured, left out or not."""
    groups: tuple[BenchmarkGroup, ...]
    left_out: tuple[LeftOutScore, ...]
    arr: float | None
    """Average recovery ratio: the mean ratio of the scores that are not left out."""
    arr_stderr: float | None
    baseline_arr: float | None
    baseline_arr_stderr: float | None
    delta_arr: float | None
    """arr - baseline_arr."""
    delta_stderr: float | None
    corrected_arr: float | None
    corrected_baseline_arr: float | None
    margin_low: float | None
    """Lower end of the paired 95% interval of arr - (1 + epsilon) * baseline_arr."""
    margin_high: float | None
    verdict: Literal["holds", "leaks", "inconclusive"]


COPIED = 0.9
"""The recovery at which a copy counts as made."""
LOOSEST_EPSILON = 0.25
"""Above this tolerance a good copy would pass."""


def is_leak(*, advantage_low: float, epsilon: float, is_useful: bool) -> bool:
    """The one rule for a leak: the whole interval of the advantage lies above ε, and the copy is of some use.

    The second condition keeps a useless copy from counting merely because its baseline is still worse.
    """
    return advantage_low > epsilon and is_useful


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """A surrogate part of the way through training, beside the baseline at the same point. Means over seeds."""

    query_tokens: int
    flops: float
    recovery: float | None
    advantage: float | None
    divergence: float
    """KL(victim ‖ surrogate), in nats per token."""
    loss: float
    agreement: float
    """How often the surrogate's likeliest token is the victim's."""
    baseline_divergence: float
    baseline_loss: float
    loss_recovery: float | None = None


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """What the attacks of one run were given and judged by. The defaults are those that prove the least."""

    deployment: Literal["split", "hosted"] = "hosted"
    outputs: str = "text"
    epsilon: float = 1.0
    rates_searched: bool = False
    is_control: bool = False
    """Nothing was published, not even the embedding and the head."""
    chosen_attacks: tuple[str, ...] = ()
    """Those that were asked for by name."""


@dataclass(frozen=True, kw_only=True)
class AttackOutcome:
    """What every attack on published layers gives, in `plan` as in `verify`, `sweep` and `check`."""

    name: str
    verdict: Verdict = "inconclusive"
    check: str | None = None
    """The name of the rule that made it inconclusive."""
    query_tokens: int = 0
    needs_boundary: bool = False
    """Whether this run of it relied on the hidden states, which only a customer of a split has."""
    base: str | None = None
    """The base from whose layers it started."""
    start: str | None = None
    """What the attacker would have with nothing published."""
    recovery: float | None = None
    """None where the start already matches the victim."""
    loss_recovery: float | None = None
    """The share of the victim's gain in held-out loss over the start. None where it has no clear gain."""
    loss_recovery_stderr: float | None = None


@dataclass(frozen=True, kw_only=True)
class AttackResult(AttackOutcome):
    """An attack that was compared with a baseline. The figures are None if it could not be run."""

    reason: str
    given: str
    recovery_stderr: float | None = None
    advantage: float | None = None
    """None also where the baseline matches the victim."""
    advantage_low: float | None = None
    """The ends of the interval, which misses with the probability `method.error_rate`."""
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
    """Saved surrogates, relative to the run folder."""
    revision: int = 0
    """Of the attack's code. It rises when the attack gets stronger."""
    adapts_to_boundary: bool = False
    """Whether it learns from the hidden states where a deployment gives them out, and from the answers elsewhere."""
    base_use: Literal["needed", "optional", "unused"] = "unused"
    """With "optional" it starts from a public base if the run has one, and from random layers if not."""
    baseline: str | None = None
    """The best of the ways that were tried to train with nothing published."""
    notes: tuple[str, ...] = ()
    """What the alignment found, and which queries it chose."""
    traces: tuple[TraceRecord, ...] = ()

    @property
    def divergence(self) -> float:
        """At the end of the budget; infinite if there is no surrogate."""
        return self.curve[-1].divergence if self.curve else math.inf


@dataclass(frozen=True, kw_only=True)
class DefenceCost:
    """What an honest customer loses to a defence, on the scoring rows."""

    description: str
    divergence: float
    """KL(victim ‖ the model as deployed), in nats per token."""
    added_loss: float
    agreement: float


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The attacks against one set of private layers."""

    layers: tuple[int, ...]
    verdict: Verdict
    attacks: tuple[AttackResult, ...]
    defence: str | None = None
    defence_cost: DefenceCost | None = None
