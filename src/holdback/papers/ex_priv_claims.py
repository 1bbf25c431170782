"""One model's finished runs, and EX-Priv's claims, each with the test that decides it. One that the intervals cannot
decide is "not tested".
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from holdback.core.results import ModelSummary
from holdback.core.stats import correlations
from holdback.core.words import name_layers, number, percent
from holdback.decide.attack_results import AttackResult
from holdback.decide.plan.result import PlanResult
from holdback.decide.verify.report import advantage_with_interval
from holdback.decide.verify.result import SweepResult
from holdback.papers.result import Claim, agreement

Layers = tuple[int, ...]
Measure = Callable[[AttackResult], float | None]
PAPERS_ATTACK = "finetune"


@dataclass(frozen=True)
class ModelRuns:
    name: str
    models: tuple[ModelSummary, ...]
    plan: PlanResult | None
    outcomes: dict[str, dict[Layers, AttackResult]]
    """By attack and private layers."""
    scores: dict[Layers, float]
    """The resilience scores."""

    @classmethod
    def of(cls, name: str, results: Sequence[PlanResult | SweepResult]) -> "ModelRuns":
        trials = [trial for result in results if isinstance(result, SweepResult) for trial in result.sets]
        outcomes: dict[str, dict[Layers, AttackResult]] = {}
        for trial in trials:
            for attack in trial.attacks:
                if attack.advantage is not None:
                    outcomes.setdefault(attack.name, {})[trial.layers] = attack
        plan = next((result for result in results if isinstance(result, PlanResult)), None)
        return cls(name, tuple(r.model for r in results), plan, outcomes, {t.layers: t.score for t in trials})

    def finetune(self, layers: Layers | None) -> AttackResult | None:
        return self.outcomes.get(PAPERS_ATTACK, {}).get(layers or ())

    @property
    def chosen(self) -> AttackResult | None:
        """The paper's attack against the layers that the plan picked."""
        return self.finetune(self.plan.private_layers if self.plan else None)

    def single_layers(self, attack: str = PAPERS_ATTACK) -> dict[int, AttackResult]:
        return {layers[0]: each for layers, each in sorted(self.outcomes.get(attack, {}).items()) if len(layers) == 1}

    def prefixes(self, attack: str) -> dict[Layers, AttackResult]:
        return {layers: each for layers, each in sorted(self.outcomes.get(attack, {}).items()) if layers[0] == 0}

    @property
    def short_fits(self) -> dict[Layers, float]:
        """The divergence that the boundary attack leaves after a sixteenth of its budget. Like RS, high is safe."""
        return {layers: each.curve[1].divergence for layers, each in self.outcomes.get("boundary", {}).items()}

    def correlate(
        self, predictor: dict[Layers, float], attack: str, measure: Measure, *, single_layers: bool = False
    ) -> tuple[float, float] | None:
        return correlations(
            [
                (predictor[layers], value)
                for layers, each in self.outcomes.get(attack, {}).items()
                if layers in predictor and (len(layers) == 1 or not single_layers)
                if (value := measure(each)) is not None
            ]
        )


def recovery(attack: AttackResult) -> float | None:
    return attack.recovery


def arr(attack: AttackResult) -> float | None:
    return attack.benchmarks.arr if attack.benchmarks else None


def delta_arr(attack: AttackResult) -> float | None:
    return attack.benchmarks.delta_arr if attack.benchmarks else None


_STRONG_CORRELATION = -0.55
"""The weakest in the paper's table 2."""
_STABLE_POINTS = 0.05

Observation = tuple[str, bool | None] | None
"""What was measured, and whether it agrees."""


def claims_of(runs: ModelRuns) -> Iterator[Claim]:
    for name, (statement, paper, test) in _CLAIMS.items():
        measured, agrees = test(runs) or (None, None)
        yield Claim(
            name=f"{runs.name}/{name}",
            statement=f"{runs.name}: {statement}",
            paper=paper,
            measured=measured,
            agreement="not tested" if agrees is None else agreement(agrees),
        )


def _like_full_privacy(attack: AttackResult) -> bool | None:
    """A small advantage that is still rising shows nothing."""
    return {"holds": True, "leaks": False}.get(attack.verdict)


def _by_advantage(attack: AttackResult | None) -> Observation:
    return (f"advantage {advantage_with_interval(attack)}", _like_full_privacy(attack)) if attack else None


def _early_beats_late(runs: ModelRuns) -> Observation:
    if len(layers := list(runs.single_layers().values())) < 2:
        return None
    first, late = layers[0], layers[-1]
    gap = (late.recovery or 0) - (first.recovery or 0)
    error = 2 * ((first.recovery_stderr or 0) ** 2 + (late.recovery_stderr or 0) ** 2) ** 0.5
    return f"recovery {percent(first.recovery)}, {percent(late.recovery)}", gap > 0 if abs(gap) > error else None


def _one_layer(runs: ModelRuns) -> Observation:
    if (plan := runs.plan) is None or plan.private_layers is None:
        return ("no prefix passes", False) if plan else None
    one = len(plan.private_layers) == 1 if plan.decision == "clear" else None
    return f"{name_layers(plan.private_layers)}, {percent(plan.private_share)}", one


def _by_arr(runs: ModelRuns) -> Observation:
    if not (compared := runs.chosen and runs.chosen.benchmarks) or compared.arr is None:
        return None
    agrees = {"holds": True, "leaks": False}.get(compared.verdict)
    return f"{percent(compared.arr)} against {percent(compared.baseline_arr)}", agrees


def _transition(runs: ModelRuns) -> Observation:
    if len(layers := runs.single_layers()) < 3:
        return None
    protects = [_like_full_privacy(attack) for attack in layers.values()]
    if True not in protects:
        return "no layer is shown to protect", False if None not in protects else None
    if False not in protects:
        return "no layer is shown to fail", False if None not in protects else None
    turn = protects.index(False)
    return f"layer {list(layers)[turn]} is the first to fail", True not in protects[turn:]


def _score_predicts(measure: Measure, runs: ModelRuns) -> Observation:
    if found := runs.correlate(runs.scores, PAPERS_ATTACK, measure, single_layers=True):
        return f"Spearman {number(found[0])}, Pearson {number(found[1])}", found[0] <= _STRONG_CORRELATION
    return None


def _guessing_inflates(runs: ModelRuns) -> Observation:
    scores = runs.chosen.benchmarks.scores if runs.chosen and runs.chosen.benchmarks else ()
    piqa = next((score for score in scores if score.name == "piqa"), None)
    if piqa is None or piqa.ratio is None:
        return None
    return f"{percent(piqa.ratio)}, or {percent(piqa.corrected_ratio)} above chance", piqa.ratio > 0.7


def _insensitive(runs: ModelRuns) -> Observation:
    attacks = [runs.finetune(choice.private_layers) for choice in runs.plan.choices] if runs.plan else []
    deltas = [delta for attack in attacks if attack and (delta := delta_arr(attack)) is not None]
    if not deltas:
        return None
    stable = max(deltas) - min(deltas) < _STABLE_POINTS
    return f"ΔARR {percent(min(deltas))} to {percent(max(deltas))}", stable if len(deltas) == len(attacks) else None


_CLAIMS: dict[str, tuple[str, str, Callable[[ModelRuns], Observation]]] = {
    "first-layer": (
        "the first layer protects like the whole model (figure 1)",
        "comparable",
        lambda runs: _by_advantage(runs.finetune((0,))),
    ),
    "early-beats-late": ("the first layer protects more than a late one (figure 1)", "far more", _early_beats_late),
    "one-layer": ("the plan picks one layer (table 1)", "one, 3.13%", _one_layer),
    "plan-advantage": (
        "the plan's layers protect like the whole model (table 1)",
        "similar",
        lambda runs: _by_advantage(runs.chosen),
    ),
    "plan-arr": ("their ARR is within 1 + ε of full privacy's (table 1)", "24.1% against 25.6%", _by_arr),
    "transition": ("there is a transition layer (figure 3)", "the 14th, 24th, 2nd", _transition),
    "predicts-recovery": ("RS predicts recovery (table 2)", "-0.67 to -0.95", partial(_score_predicts, recovery)),
    "predicts-arr": ("RS predicts ARR (table 2, figure 4)", "-0.67 to -0.95", partial(_score_predicts, arr)),
    "guessing": ("the ratio on PIQA stays high (figure 5)", "over 70%", _guessing_inflates),
    "epsilon": ("ε from 0.1 to 1 changes little (figure 6)", "low sensitivity", _insensitive),
}
