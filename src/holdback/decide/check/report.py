"""The page for whoever signs off a release: that of `check`, and of several runs joined by `report`."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from holdback.auditing.result import AuditResult
from holdback.core.options import command_line
from holdback.core.report import TONES, Finding, Report, Table
from holdback.core.results import ModelSummary, Result, Verdict, worst
from holdback.core.words import UNKNOWN, name_layers, percent
from holdback.decide import policy
from holdback.decide.assessment import Assessment, Requirement
from holdback.decide.check.result import CheckResult, EarlierCheck
from holdback.decide.ci_files import standard_for
from holdback.decide.joining import model_of
from holdback.decide.plan.options import PlanOptions
from holdback.decide.verify.result import VerifyResult

Reporter = Callable[[Result], Report]

_OPENINGS: dict[Verdict, str] = {
    "leaks": "do not release it like this: {} leaks.",
    "inconclusive": "it is not shown to be safe: {} is inconclusive.",
    "holds": "nothing that was tried speaks against this release: {} holds.",
}
_NO_BASE = (
    "No public base is known, so the cheapest attack, borrowing the private layers from it, was not tried. For a "
    "fine-tune it usually recovers most of the model. Name the base with `--base`, or state `--no-base`."
)
_CAVEAT = "A verdict covers the attacks and the budget that were tried, and is no proof."
_LIMITS = {
    "whole": "Only a mark helps here: it shows afterwards whose copy was passed on.",
    "split": "A split sends every token of its customers to you, and gives them hidden states to fit a copy to.",
    "hosted": "Whoever can query the server can still distil from its answers. The verdict is about what the "
    "published layers add to that.",
    "api": "Whoever can query the server can still distil from its answers, and only a limit on each key slows that. "
    "The audit does not check which model the server runs; `holdback match` does.",
}


def report_check(result: CheckResult, report_of: Reporter) -> Report:
    assessment = policy.assess_check(result)
    report = _report("Check", [assessment], result.runs, result.model, report_of)
    earlier, (command, *then) = result.previous, _next_commands(result, assessment) or [""]
    return replace(
        report,
        subject=result.model.name if result.model else result.settings.model,
        details=[*report.details, *([_since(earlier, assessment, result.model)] if earlier else [])],
        command=command,
        then=then,
        summary_tables=[*report.summary_tables, *([_changes(earlier.assessment, assessment)] if earlier else [])],
    )


def report_release(results: Sequence[Result], assessments: Sequence[Assessment], report_of: Reporter) -> Report:
    runs = [run for run in policy.unpacked(results) if not isinstance(run, CheckResult)]
    return _report("Release decision", assessments, runs, model_of(results), report_of)


def _report(
    title: str,
    assessments: Sequence[Assessment],
    runs: Sequence[Result],
    model: ModelSummary | None,
    report_of: Reporter,
) -> Report:
    verdict = worst(each.verdict for each in assessments)
    deciding = [each for each in assessments if each.verdict == verdict]
    others = [each for each in assessments if each.verdict != verdict]
    assumes_no_base = any(each.base == "unknown" and each.publishes_layers for each in assessments)
    published = {each.private_layers for each in assessments if each.publishes_layers}

    reports = [report_of(run) for run in runs]
    of_audits: list[Finding] = []
    summaries: list[Finding] = []
    remarks: dict[Assessment, Sequence[str]] = {}
    for run, report in zip(runs, reports, strict=True):
        if isinstance(run, AuditResult):
            of_audits += report.findings
        # A run that only repeats an assessment needs no heading of its own.
        if isinstance(run, VerifyResult) and (own := policy.assess_verification(run)) in assessments:
            remarks[own] = report.details
        else:
            summaries.append(_summary(report))

    limits = list(dict.fromkeys(_LIMITS[each.deployment] for each in assessments))
    if any(isinstance(run, VerifyResult) and run.conditions.outputs == "text" for run in runs):
        limits.append("With `--outputs text` the attacks got no log-probabilities, so your server must give none.")
    details = [each.reason for each in deciding + others]
    if assumes_no_base:
        details.append(_NO_BASE)
    return Report(
        title=title,
        subject=model.name if model else reports[0].subject if reports else "",
        tone=TONES[verdict],
        headline=_headline(deciding, verdict, assumes_no_base),
        details=[*details, *limits],
        caveat=_CAVEAT,
        model=model,
        private_layers=published.pop() if model and len(published) == 1 else None,
        summary_tables=[_requirements(each, remarks.get(each, ())) for each in assessments],
        findings=[*of_audits, *summaries],
        charts=[chart for report in reports for chart in report.charts[:1]],
        further_tables=[table for report in reports for table in report.summary_tables],
        tried=list(dict.fromkeys(line for report in reports for line in report.tried)),
        data=list(dict.fromkeys(line for report in reports for line in report.data)),
    )


def _headline(deciding: Sequence[Assessment], verdict: Verdict, assumes_no_base: bool) -> str:
    names = list(dict.fromkeys(each.deployment for each in deciding))
    subject = f"the {names[0]} deployment" if len(names) == 1 else f"each of {' and '.join(names)}"
    opening = _OPENINGS[verdict].format(subject)
    if assumes_no_base and verdict != "inconclusive" and any(each.publishes_layers for each in deciding):
        return f"{'Assuming that' if verdict == 'holds' else 'Even if'} no public base of this model exists, {opening}"
    return opening[0].upper() + opening[1:]


def _summary(report: Report) -> Finding:
    return Finding(
        title=f"{report.title}: {report.headline}", tone=report.tone, evidence=[*report.details, report.caveat]
    )


def _requirements(assessment: Assessment, remarks: Sequence[str]) -> Table:
    shown = [each for each in assessment.requirements if each.check != "missing-attack"]
    rows: list[tuple[str, ...]] = [(each.name, each.verdict, _why(each)) for each in shown]
    if unrun := [each.name for each in assessment.requirements if each not in shown]:
        reason = "the leak decides without them" if assessment.verdict == "leaks" else "required (missing-attack)"
        rows.append(("the others" if rows else "all", "not run", f"{', '.join(unrun)}: {reason}."))
    layers = f", with {name_layers(assessment.private_layers)} private" if assessment.publishes_layers else ""
    return Table(
        title=f"What {assessment.deployment} requires{layers}",
        header=("Against", "Verdict", "Why"),
        rows=rows,
        note=" ".join(remarks),
        prose=True,
    )


def _why(requirement: Requirement) -> str:
    text = (
        requirement.reason[:1].upper()
        + requirement.reason[1:]
        + (f" ({requirement.check})." if requirement.check else ".")
    )
    standard = standard_for(requirement) if requirement.verdict == "leaks" else None
    return f"{text} See {standard}." if standard else text


def _next_commands(result: CheckResult, assessment: Assessment) -> list[str]:
    settings = result.settings
    if assessment.verdict != "leaks" or assessment.deployment == "api":
        return []
    if assessment.deployment == "whole":
        return [shlex.join(["holdback", "mark", settings.model, "--customer", "NAME"])]
    # Customers of a split tune the model themselves. Those of a hosted one get only answers from it.
    need = "tuning" if assessment.deployment == "split" else "answers"
    for advice in result.plan.recommendations if result.plan else ():
        if advice.need == need:
            return [advice.command, *advice.then]
    shared = {name: value for name, value in vars(settings).items() if name != "seeds"}
    return [command_line("plan", settings.model, **PlanOptions.without_defaults(shared))]


def _since(earlier: EarlierCheck, now: Assessment, model: ModelSummary | None) -> str:
    same = earlier.model and model and earlier.model.fingerprint == model.fingerprint
    which = "".join([" of the same weights" if same else "", f" on {earlier.date}" if earlier.date else ""])
    before = earlier.assessment.verdict
    if before == now.verdict:
        return f"The verdict is the same as in the previous check{which}."
    change = "worse" if worst([before, now.verdict]) == now.verdict else "better"
    return f"This is {change} than the previous check{which}, whose verdict was: {before}."


def _changes(before: Assessment, now: Assessment) -> Table:
    sides = [
        {each.name: each for each in side.requirements if each.check != "missing-attack"} for side in (before, now)
    ]

    def cells(name: str) -> Iterator[str]:
        yield name
        yield from (side[name].verdict if name in side else "not run" for side in sides)
        yield from (percent(side[name].recovery) if name in side else UNKNOWN for side in sides)

    layers = before.private_layers != now.private_layers
    return Table(
        title="Since the previous check",
        header=("Against", "Before", "Now", "Recovery before", "Recovery now"),
        rows=[tuple(cells(name)) for name in sides[1] | sides[0]],
        note=f"The previous check had {name_layers(before.private_layers)} private." if layers else "",
    )
