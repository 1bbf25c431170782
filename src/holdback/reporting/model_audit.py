"""The audit of a local model, in words."""

from collections.abc import Iterator

from holdback.reporting.model_audit_charts import defence_charts, spectrum_chart
from holdback.reporting.model_audit_defences import attempt_table, defence_table, recommendation
from holdback.reporting.report import TONES, Report, Table
from holdback.results.audit import AuditResult
from holdback.results.formats import UNKNOWN, percent
from holdback.results.model_audit import ModelFindings
from holdback.results.recovery import LEAK_ERROR, Condition, IntrinsicDimension, Norm
from holdback.run.progress import duration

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
