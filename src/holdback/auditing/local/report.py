"""The audit of a local model and its trials of defences, in words and charts."""

from collections.abc import Iterator, Sequence
from typing import get_args

from holdback.auditing.result import (
    LEAK_ERROR,
    AuditResult,
    Condition,
    DefenceAttempt,
    DefenceTrial,
    IntrinsicDimension,
    ModelFindings,
    Norm,
    OutputDefence,
    Span,
)
from holdback.core.progress import duration
from holdback.core.report import TONES, Chart, Finding, ReferenceLine, Report, Series, Table
from holdback.core.words import UNKNOWN, percent


def spectrum_chart(span: Span) -> Chart:
    rank = span.effective_rank
    return Chart(
        title="The spectrum of the outputs",
        caption=f"Of {span.rows:,} output vectors on {span.columns:,} tokens, centred. A drop marks the layer's rank.",
        x_label="Index",
        y_label="Singular value",
        series=(
            Series(label="Singular values", x=tuple(range(1, len(span.spectrum) + 1)), y=span.spectrum, style="line"),
        ),
        marks=(ReferenceLine(label=f"Rank {rank:,}", at=rank + 0.5),) if rank else (),
        log_y=True,
    )


def defence_charts(trials: tuple[DefenceTrial, ...], budget: int) -> list[Chart]:
    return [
        _against_divergence(
            "What leaks against what users lose",
            "The error of an attack that asks each prompt once. Top-k, from which no layer is fitted, is drawn at 1.",
            "Relative error of the layer",
            [(trial, 1.0 if (error := trial.attempts[0].linear_error) is None else error) for trial in trials],
            ReferenceLine(label="Leaks below this", at=LEAK_ERROR, axis="y"),
        ),
        _against_divergence(
            "What a patient attacker needs",
            "The requests with which the layer leaked: by averaging repeats under noise, by more prompts under "
            "rounding, and through logit_bias under top-k.",
            "Requests",
            [(trial, trial.leaking_requests) for trial in trials if trial.leaking_requests],
            ReferenceLine(label="The outsider's budget", at=budget, axis="y"),
        ),
    ]


def _against_divergence(
    title: str, caption: str, y_label: str, points: Sequence[tuple[DefenceTrial, float]], limit: ReferenceLine
) -> Chart:
    series = []
    for defence in get_args(OutputDefence):
        own = [(trial, value) for trial, value in points if trial.defence == defence and trial.divergence > 0]
        x, labels = tuple(trial.divergence for trial, _ in own), tuple(f"{trial.setting:g}" for trial, _ in own)
        series.append(Series(label=defence, x=x, y=tuple(value for _, value in own), point_labels=labels))
    return Chart(
        title=title,
        caption=caption,
        x_label="KL divergence (nats per token)",
        y_label=y_label,
        series=tuple(series),
        marks=(limit,),
        log_x=True,
        log_y=True,
    )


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
    def cells(attempt: DefenceAttempt) -> tuple[str, ...]:
        requests = UNKNOWN if attempt.requests is None else f"{attempt.requests:,}" + "*" * attempt.projected
        error = UNKNOWN if attempt.linear_error is None else f"{attempt.linear_error:.1e}"
        return attempt.attack, requests, str(attempt.effective_rank or UNKNOWN), error, attempt.verdict

    return Table(
        title="Every attack against every defence",
        header=("Defence", "Attack", "Requests", "Rank", "Error", "Verdict"),
        rows=[(name_of(trial), *cells(attempt)) for trial in trials for attempt in trial.attempts],
        note="Where no gap showed, the attacker was told the rank. * Counted, not tried.",
    )


def _leaks_at(trial: DefenceTrial) -> str:
    requests = trial.leaking_requests
    if requests is None:
        return UNKNOWN
    return f"{requests:,}*" if trial.defence == "top-k" else f"{requests:,}"


CAVEAT = (
    "This is what the model gives away if whole output vectors are served. "
    "To see what your server really returns, audit its address."
)
NORM_NAMES: dict[Norm | None, str] = {"rms": "RMSNorm", "layer": "LayerNorm", None: UNKNOWN}


def report_model_audit(result: AuditResult, findings: ModelFindings) -> Report:
    trials, budget = findings.defences, result.settings.adversary_budget
    charts = [spectrum_chart(result.span)] if result.span and result.span.spectrum else []
    return Report(
        title="Audit",
        subject=result.settings.target,
        model=result.model,
        tone=TONES[result.verdict],
        headline=_headline(result, findings),
        details=[*findings.reasons, *_details(result, findings)],
        caveat=CAVEAT,
        summary_tables=[_recovery_table(result, findings), *([defence_table(trials)] if trials else [])],
        findings=[recommendation(findings, budget)] if trials else [],
        charts=[*charts, *(defence_charts(trials, budget) if trials else [])],
        further_tables=[regularity_table(result.regularity), *([attempt_table(trials)] if trials else [])],
        tried=list(_tried(result, findings)),
    )


def regularity_table(conditions: tuple[Condition, ...]) -> Table:
    names = {"R1": "R1, a gap at full rank", "R2": "R2, one ellipsoid", "R3": "R3, it holds elsewhere"}
    words = {True: "yes", False: "no", None: "not measured"}
    rows = [(names[each.name], words[each.met], each.evidence) for each in conditions]
    return Table(title="Regularity", header=("Condition", "Met", "Evidence"), rows=rows)


def _headline(result: AuditResult, findings: ModelFindings) -> str:
    if findings.public_in:
        return f"The last layer is that of the public base {findings.public_in}, so recovering it is no loss."
    if result.verdict != "leaks":
        return "The audit is inconclusive."
    up_to = "a linear map" if result.rotation_error is None or result.rotation_error > LEAK_ERROR else "a rotation"
    return f"The last layer leaks, up to {up_to}: {percent(findings.true_layer.share)} of the model's parameters."


def _details(result: AuditResult, findings: ModelFindings) -> Iterator[str]:
    true, rotation, cost = findings.true_layer, result.rotation, findings.rotation_cost
    if findings.public_in:
        yield "This says nothing of the layers below it, which can be distilled from any server's answers."
    elif result.verdict == "leaks" and not result.settings.base:
        yield "If the model was tuned from a public one, give `--base`: a head that is public already is no loss."
    if result.verdict == "leaks" and true.tied:
        yield "The head is tied, so the input embedding leaks with it."
    if true.width != true.model_width:
        yield f"A projection comes before the head, so outputs show its {true.width:,} and not {true.model_width:,}."
    if result.norm:
        yield "The width is read as even: outputs cannot tell LayerNorm at h from RMSNorm at h − 1 with a bias."
    if rotation and rotation.status != "found":
        yield f"The rotation step gave no layer: {rotation.status}."
    if cost and not rotation:
        yield (
            f"To narrow it to a rotation takes {cost.samples:,} output vectors, {cost.storage_bytes / 2**20:,.0f} MiB "
            f"and about {duration(cost.operations / 1e11)} at 100 GFLOP/s. --full does that."
        )
    if findings.layer_file:
        yield f"The recovered layer is in {findings.layer_file}, in the run folder."


def _recovery_table(result: AuditResult, findings: ModelFindings) -> Table:
    def shown(value: float | None, style: str) -> str:
        return UNKNOWN if value is None else format(value, style)

    true, span = findings.true_layer, result.span
    rows = [
        ("Width", shown(result.hidden_size, ","), f"{true.width:,}"),
        ("Final norm", NORM_NAMES[result.norm], NORM_NAMES[true.norm] if true.norm else "none"),
        ("Effective rank", shown(span.effective_rank if span else None, ","), f"{true.rank:,}"),
        ("Error up to a linear map", shown(result.linear_error, ".1e"), ""),
    ]
    if result.rotation:
        rows.append(("Error up to a rotation", shown(result.rotation_error, ".1e"), ""))
    if true.soft_cap:
        rows.append(("Soft cap", shown(findings.soft_cap, ".4g"), f"{true.soft_cap:.4g}"))
    return Table(
        title="What an outsider recovers",
        header=("", "From outputs", "In the weights"),
        rows=rows,
        note=_dimension_note(findings.intrinsic_dimension),
    )


def _dimension_note(dimension: IntrinsicDimension | None) -> str:
    if dimension is None:
        return ""
    second = "" if dimension.two_nearest is None else f" TwoNN, which reads low, gives {dimension.two_nearest:.0f}."
    if dimension.status != "measured":
        return f"Intrinsic dimension: {dimension.samples:,} samples are too few for local PCA to mean anything.{second}"
    gap = f"{dimension.bottleneck} below what the span allows" if dimension.bottleneck else "with no bottleneck"
    return f"Intrinsic dimension: {dimension.local_pca} by local PCA, {gap}.{second}"


def _tried(result: AuditResult, findings: ModelFindings) -> Iterator[str]:
    outputs = "logits" if result.settings.logits else "log-probabilities"
    yield f"width and linear recovery: {findings.queries:,} vectors of {outputs}, after random tokens"
    if findings.checked_tokens:
        yield f"check against the weights: {findings.checked_tokens:,} of {findings.true_layer.vocabulary:,} rows"
    if rotation := result.rotation:
        solver = f"{rotation.passes:,} passes" if rotation.passes else "solved directly"
        yield f"rotation: {rotation.samples:,} vectors for {rotation.unknowns:,} unknowns, {solver}"
    if findings.defences:
        yield "defences: what users lose was measured on the built-in sample of text"
