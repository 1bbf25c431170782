"""The result of `plan`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from holdback.core.ancestry import Ancestor, BaseStatus
from holdback.core.errors import InputError
from holdback.core.option_groups import BaseOptions
from holdback.core.options import Options
from holdback.core.results import DataSummary, ModelSummary, Result, Verdict, read_result
from holdback.core.words import parse_layers
from holdback.data.options import DataOptions
from holdback.decide.assessment import Deployment
from holdback.decide.attack_results import AttackOutcome
from holdback.decide.distillation.result import Distillation
from holdback.defences.records import BaseEquality

Decision = Literal["clear", "too close", "uninformative"]
Need = Literal["answers", "tuning", "premises"]
Prerequisite = Literal["server", "prompts"]
Ground = Literal[
    "needs-no-weights",
    "needs-all-weights",
    "tune-at-home",
    "hardened",
    "no-base",
    "unlike-base",
    "base-unknown",
    "base-unasked",
    "base-unused",
    "base-unconfirmed",
    "several-bases",
    "no-layers-chosen",
    "layers-leak",
]


@dataclass(frozen=True, kw_only=True)
class Score:
    """The resilience score: the loss with these layers drawn at random."""

    layers: tuple[int, ...]
    mean: float
    stderr: float | None
    """Over rows and seeds together."""
    by_seed: tuple[float, ...]
    rows: int
    victim_loss: float | None = None
    threshold: float | None = None
    """These two are on the same rows as `mean`."""

    @property
    def is_prefix(self) -> bool:
        return self.layers[0] == 0


@dataclass(frozen=True, kw_only=True)
class Choice:
    """What the rule picks at one ε."""

    epsilon: float
    private_layers: tuple[int, ...] | None
    clear: bool


@dataclass(frozen=True, kw_only=True)
class PlanAttack(AttackOutcome):
    """An attack that is cheap enough for `plan`. It has no baseline, so it can show a leak and nothing else."""

    layers: tuple[int, ...]
    """The private ones."""
    stderr: float | None
    """Of the recovery."""
    loss: float
    start_loss: float
    victim_loss: float
    rows: int
    trained_layers: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class PlanBase:
    """A base, and how its basis compares with the model's."""

    name: str
    alignment: Literal["same", "aligned", "unrelated", "failed"]
    summary: str
    obstacle: str | None = None
    """Why a LoRA of this base would not fit the model, if it would not."""
    can_harden: bool = False
    public: bool = False
    """Whether the owner or the hub says that it is public."""
    ancestor: Ancestor | None = None
    """Who named it, and what `public` rests on."""


@dataclass(frozen=True, kw_only=True)
class DeploymentOutlook:
    name: Deployment
    verdict: Verdict
    """Never "holds", which is for `check` to say."""
    reason: str
    who: str
    """Who can copy the model, or who is still to be ruled out."""
    cost: str
    measured: bool
    """Whether the cost rests on a measurement of this model."""


@dataclass(frozen=True, kw_only=True)
class CopyCost:
    """What a copy of the model would cost one customer. A better attack may pay less."""

    source: Literal["answers", "hidden-states", "weights"]
    """What the copy is made from."""
    status: Literal["free", "measured", "not-measured"]
    tokens: int | None = None
    """Of queries to the owner's server."""
    recovery: float | None = None
    """What those tokens bought."""
    dollars: float | None = None
    """What tokens of answers cost at `--price`."""


@dataclass(frozen=True, kw_only=True)
class AnswerPrice:
    """What the answers for a copy cost in money, or how to find out."""

    per_million_tokens: float
    """In dollars, as are the costs."""
    cost_to_50: float | None = None
    """None where no student got that far."""
    cost_to_75: float | None = None
    not_measured: str | None = None
    """Why no student was trained."""
    command: str | None = None
    """Measures the full curve, if this plan has not."""


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    deployment: Deployment
    command: str
    advice: str
    reason: str
    then: tuple[str, ...] = ()
    """The commands that follow it."""
    fallback: tuple[str, ...] = ()
    """Where tuning at home keeps too little: the commands that lead to a hardened split."""
    need: Need | None = None
    ground: Ground | None = None
    """`reason`, as a code."""
    requires: tuple[Prerequisite, ...] = ()
    """What the commands name and the owner must supply."""
    cost: CopyCost | None = None
    traceable: bool = False
    """Whether a copy that is made from `cost.source` carries the customer's mark. A plan tests no mark."""
    traced_by: Literal["text-mark", "weight-mark", "boundary-mark"] | None = None


@dataclass(frozen=True, kw_only=True)
class PlanResult(Result):
    kind: Literal["plan"] = "plan"
    model: ModelSummary
    private_layers: tuple[int, ...] | None
    """The smallest prefix whose score reaches the threshold, or None if none does."""
    private_share: float | None
    decision: Decision
    clear_layers: tuple[int, ...] | None
    """The smallest prefix that is above the threshold by more than its error."""
    victim_loss: float
    full_score: float
    full_stderr: float | None
    threshold: float
    scores: tuple[Score, ...]
    choices: tuple[Choice, ...]
    base: str | None
    attacks: tuple[PlanAttack, ...]
    rows_read: int
    tokens_read: int
    data: tuple[DataSummary, ...]
    streamed: bool
    base_status: BaseStatus
    base_equality: BaseEquality | None = None
    base_curve: tuple[PlanAttack, ...] = ()
    """Borrowing from the base, for prefixes of growing length."""
    boundary_fit: PlanAttack | None = None
    bases: tuple[PlanBase, ...] = ()
    deployments: tuple[DeploymentOutlook, ...] = ()
    recommendation: Recommendation | None = None
    """That of `--need`."""
    recommendations: tuple[Recommendation, ...] = ()
    """One for each need."""
    distillation: Distillation | None = None
    """What a student recovers from the answers alone."""
    price: AnswerPrice | None = None
    can_mark_answers: bool = True
    """False where the tokenizer has too few tokens for a text mark."""

    @property
    def hardened_layers(self) -> tuple[int, ...] | None:
        """The prefix beyond which the model is its public base, if there is one."""
        return self.base_equality.private_layers if self.base_equality and self.base_equality.equal else None

    @property
    def deployed_layers(self) -> tuple[int, ...] | None:
        """What to keep private. The score's choice would publish part of a hardened model's own work."""
        return self.hardened_layers or self.private_layers

    @property
    def all_attacks(self) -> tuple[PlanAttack, ...]:
        """All that the policy may take for a leak."""
        return (*self.attacks, *self.base_curve, *filter(None, [self.boundary_fit]))

    def anyone_can_run(self, attack: PlanAttack) -> bool:
        """False if it starts from a base that may be the owner's own work."""
        return not any(base.name == attack.base and not base.public for base in self.bases)


def read_plan(folder: str) -> PlanResult:
    return read_result(Path(folder).expanduser(), PlanResult, fix="Give --plan the folder of a `holdback plan` run.")


def inherited_flags(plan: PlanResult, options: Options) -> dict[str, Any]:
    """The plan's base and data stand where the command names none. Consent to run code or pickles does not pass."""
    given = options.changed()
    names: list[str] = []
    if not any(name in given for name in BaseOptions.offered()):
        names += BaseOptions.offered()
    if "data" not in given:
        names += [name for name in DataOptions.offered() if name not in given]
    return {name: value for name, value in vars(plan.settings).items() if name in names}


def private_layers(private: str | None, plan: str | None, model: ModelSummary) -> tuple[int, ...]:
    """The layers that `--private` names, or that the plan in `--plan` chose for these very weights."""
    if plan is None:
        return parse_layers(private or "", model.depth)
    result = read_plan(plan)
    if result.model.fingerprint != model.fingerprint:
        raise InputError(
            f"The plan in {plan} was made for other weights ({result.model.name})",
            "Plan this model, or name the layers with --private.",
        )
    if result.deployed_layers is None or (result.decision == "uninformative" and not result.hardened_layers):
        raise InputError(f"The plan in {plan} could not choose any layers", "Name them with --private.")
    return result.deployed_layers
