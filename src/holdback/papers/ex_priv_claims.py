"""EX-Priv's claims, each with the test that decides it. One that the intervals cannot decide is "not tested"."""

from collections.abc import Callable, Iterator
from functools import partial

from holdback.papers.ex_priv_runs import PAPERS_ATTACK, Measure, ModelRuns, arr, delta_arr, recovery
from holdback.reporting.attacks import advantage_with_interval
from holdback.results.attacks import AttackResult
from holdback.results.formats import number, percent
from holdback.results.layers import name_layers
from holdback.results.reproduction import Claim, agreement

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
