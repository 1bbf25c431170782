"""The trials of defences, in words."""

from holdback.reporting.report import Finding, Table
from holdback.results.formats import UNKNOWN, percent
from holdback.results.model_audit import Attempt, DefenceTrial, ModelFindings


def name_of(trial: DefenceTrial) -> str:
    setting = f"{trial.setting:g}"
    decimals = f"{setting} decimal{'' if trial.setting == 1 else 's'}"
    return {"noise": f"noise of σ = {setting}", "rounding": decimals, "top-k": f"top {setting} only"}[trial.defence]


def recommendation(findings: ModelFindings, budget: int) -> Finding:
    best = findings.recommended
    if best is None:
        title = f"No defence that was tried is enough against {budget:,} requests"
        return Finding(title=title, tone="bad", evidence=[], fix="Serve no log-probabilities.")
    evidence = [
        f"Of the settings that held against {budget:,} requests, it changes the distribution least: "
        f"{best.divergence:.2g} nats per token, and {percent(best.top1_changes)} of top tokens."
    ]
    if best.defence != "top-k":
        evidence.append("It raises the attacker's cost and no more, so it holds only while the budget does.")
        return Finding(title=f"Recommended: {name_of(best)}", tone="neutral", evidence=evidence)
    evidence += [
        "That it holds is counted, not tried: a reply has fewer values than its hidden state has unknowns.",
        "It needs every other token's value to stay hidden, so prompt scores and grammars must be refused too. "
        f"With logit_bias, the layer still leaks in about {best.leaking_requests:,} requests.",
    ]
    return Finding(
        title=f"Recommended: {name_of(best)}, with logit_bias refused",
        tone="neutral",
        evidence=evidence,
        fix="Put holdback guard before the server, which also closes the other ways in, then audit its address.",
    )


def defence_table(trials: tuple[DefenceTrial, ...]) -> Table:
    return Table(
        title="Defences",
        header=("Defence", "Verdict", "Leaks at", "KL", "Top-1 changes"),
        rows=[
            (name_of(trial), trial.verdict, _leaks_at(trial), f"{trial.divergence:.2g}", percent(trial.top1_changes))
            for trial in trials
        ],
        note="Leaks at: requests. Top-k is counted, not tried. * Only where the server takes logit_bias.",
    )


def attempt_table(trials: tuple[DefenceTrial, ...]) -> Table:
    def cells(attempt: Attempt) -> tuple[str, ...]:
        requests = UNKNOWN if attempt.requests is None else f"{attempt.requests:,}" + "*" * attempt.projected
        error = UNKNOWN if attempt.linear_error is None else f"{attempt.linear_error:.1e}"
        return attempt.copier, requests, str(attempt.effective_rank or UNKNOWN), error, attempt.verdict

    return Table(
        title="Every attack against every defence",
        header=("Defence", "Attack", "Requests", "Rank", "Error", "Verdict"),
        rows=[(name_of(trial), *cells(attempt)) for trial in trials for attempt in trial.attempts],
        note="Where no gap showed, the attacker was told the rank. * Counted, not tried.",
    )


def _leaks_at(trial: DefenceTrial) -> str:
    requests = trial.leaking_requests
    return UNKNOWN if requests is None else f"{requests:,}" + "*" * (trial.defence == "top-k")
