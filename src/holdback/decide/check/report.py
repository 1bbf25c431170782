"""The page for whoever signs off a release: that of `check`, and of several runs joined by `report`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from holdback.auditing.result import AuditResult
from holdback.core.option_groups import LoadOptions
from holdback.core.options import command_line
from holdback.core.report import TONES, Finding, Report, Table
from holdback.core.results import ModelSummary, Result, worst
from holdback.core.words import UNKNOWN, name_layers, percent
from holdback.data.options import DataOptions
from holdback.decide import policy
from holdback.decide.assessment import Assessment, Requirement
from holdback.decide.check.options import CheckOptions
from holdback.decide.check.result import CheckResult, EarlierCheck
from holdback.decide.ci_files import standard_for
from holdback.decide.joining import model_of
from holdback.decide.plan.options import EXAMPLE_CUSTOMERS, PlanOptions
from holdback.decide.plan.result import PlanResult
from holdback.decide.price_report import price_chart, price_table
from holdback.decide.verify.result import VerifyResult

Reporter = Callable[[Result], Report]

_NO_BASE = (
    "No public base is known, so the cheapest attack, borrowing the private layers from it, was not tried. For a "
    "fine-tune it usually recovers most of the model. Name the base with `--base`, or state `--no-base`."
)
_CAVEAT = "A verdict covers the attacks and the budget that were tried, and is no proof."
_LIMITS = {
    "whole": "Only a mark helps here: it shows afterwards whose copy was passed on.",
    "split": "A split sends every token of its customers to you, and gives them hidden states to fit a copy to.",
    "hosted": "The quotas count only if your server keeps to them, which was not tested.",
    "api": "The audit does not check which model the server runs; `holdback match` does.",
}
_ANSWERS_LEAK = (
    "Most useful APIs leak in this way, since a copy takes fewer tokens than an honest customer needs. If your answers "
    "carry no mark yet, make one and give it to the guard as `--mark`. A copy may then name the key that made it, "
    "though one from few tokens may not. With customers in `holdback.toml`, `check` passes a leak that someone has "
    "accepted, if it finds the mark in the answers."
)
_TITLES = {
    "whole": "Shipping the weights",
    "split": "Publishing layers and serving hidden states",
    "hosted": "Publishing layers and serving answers",
    "api": "Serving answers",
}
_WAYS = {
    "distil": "Training on the answers",
    "server-audit": "Shortcuts in the server",
    "model-audit": "Log-probabilities",
    "base-equality": "The published layers",
    "public-base": "The public base",
    "weights": "The files",
}
_TEXT_MARK_FOLDER = "holdback-runs/text-mark"


def report_check(result: CheckResult, report_of: Reporter) -> Report:
    assessment = policy.assess_check(result)
    report = _report("Check", [assessment], [result], result.model, report_of)
    earlier = result.previous
    command, *then = _next_commands(result, assessment) or [""]
    details = list(report.details)
    if result.is_marked:
        details.append(f"This copy was marked for {result.marked_for or 'a customer'}. Give it to nobody else.")
    elif command and assessment.deployment == "whole":
        details.append(f"Put your customer's name in place of {EXAMPLE_CUSTOMERS['premises']}.")
    if result.not_priced and any(each.check == "missing-student" for each in assessment.requirements):
        details.insert(0, f"No student was trained: {result.not_priced}.")
    if earlier:
        details.append(_since(earlier, assessment, result.model))
    return replace(
        report,
        subject=result.model.name if result.model else result.settings.model,
        details=details,
        command=command,
        then=then,
        summary_tables=[*report.summary_tables, *([_changes(earlier.assessment, assessment)] if earlier else [])],
    )


def report_release(results: Sequence[Result], assessments: Sequence[Assessment], report_of: Reporter) -> Report:
    return _report("Release decision", assessments, results, model_of(results), report_of)


def _report(
    title: str,
    assessments: Sequence[Assessment],
    results: Sequence[Result],
    model: ModelSummary | None,
    report_of: Reporter,
) -> Report:
    runs = [run for run in policy.unpacked(results) if not isinstance(run, CheckResult)]
    distillations = [each for each in dict.fromkeys(policy.distillations_in(results)) if each.curve]
    verdict = worst(each.verdict for each in assessments)
    deciding = sorted((each for each in assessments if each.verdict == verdict), key=_cost_of_copy)
    others = [each for each in assessments if each.verdict != verdict]
    assumes_no_base = any(each.base == "unknown" and each.publishes_layers for each in assessments)
    published = {each.private_layers for each in assessments if each.publishes_layers}

    reports = [report_of(run) for run in runs]
    of_audits: list[Finding] = []
    summaries: list[Finding] = []
    remarks: dict[Assessment, Sequence[str]] = {}
    further_tables: list[Table] = []
    charts = [price_chart(each) for each in distillations]
    for run, report in zip(runs, reports, strict=True):
        if isinstance(run, AuditResult):
            of_audits += report.findings
        if isinstance(run, PlanResult):
            # Its outlooks would stand beside the verdicts, for the same deployments.
            continue
        further_tables += report.summary_tables
        charts += report.charts[:1]
        # The verdict of `verify` or `audit` answers a narrower question, and is in the table of requirements.
        if isinstance(run, VerifyResult):
            release = (run.conditions.deployment, run.private_layers)
            for each in assessments:
                if (each.deployment, each.private_layers) == release:
                    remarks.setdefault(each, report.details)
        elif not isinstance(run, AuditResult):
            summaries.append(_summary(report))

    details = [each.reason for each in deciding[1:] + others]
    if assumes_no_base:
        details.append(_NO_BASE)
    if any(_leaks_by_answers_alone(each) for each in assessments):
        details.append(_ANSWERS_LEAK)
    details += dict.fromkeys(_LIMITS[each.deployment] for each in assessments)
    if any(isinstance(run, VerifyResult | CheckResult) and _gave_text_alone(run) for run in policy.unpacked(results)):
        details.append("With `--outputs text` the attacks got no log-probabilities, so your server must give none.")
    subjects = [model.name] if model else [report.subject for report in reports]
    return Report(
        title=title,
        subject=subjects[0] if subjects else "",
        tone=TONES[verdict],
        headline=deciding[0].reason,
        details=details,
        caveat=_CAVEAT,
        model=model,
        private_layers=published.pop() if model and len(published) == 1 else None,
        summary_tables=[
            *(_requirements(each, remarks.get(each, ())) for each in assessments),
            *map(price_table, distillations),
        ],
        findings=[*of_audits, *summaries],
        charts=charts,
        further_tables=further_tables,
        tried=list(dict.fromkeys(line for report in reports for line in report.tried)),
        data=list(dict.fromkeys(line for report in reports for line in report.data)),
    )


def _cost_of_copy(assessment: Assessment) -> float:
    leak = assessment.cheapest_leak
    if leak and leak.kind == "weights":
        return 0
    return math.inf if leak is None or leak.query_tokens is None else leak.query_tokens


def _leaks_by_answers_alone(assessment: Assessment) -> bool:
    return {each.kind for each in assessment.requirements if each.verdict == "leaks"} == {"answers"}


def _gave_text_alone(run: VerifyResult | CheckResult) -> bool:
    threat = policy.ThreatModel.of(run)
    return threat.deployment == "hosted" and threat.outputs == "text"


def _summary(report: Report) -> Finding:
    return Finding(
        title=f"{report.title}: {report.headline}", tone=report.tone, evidence=[*report.details, report.caveat]
    )


def _requirements(assessment: Assessment, remarks: Sequence[str]) -> Table:
    shown = [each for each in assessment.requirements if each.check != "missing-attack"]
    shown.sort(key=lambda each: (each != assessment.cheapest_leak, each.verdict != "leaks"))
    rows: list[tuple[str, ...]] = [(_way(each), each.verdict, _why(each)) for each in shown]
    if unrun := [each.name for each in assessment.requirements if each not in shown]:
        reason = "the leak decides without them" if assessment.verdict == "leaks" else "required (missing-attack)"
        rows.append(("the others" if rows else "all", "not run", f"{', '.join(unrun)}: {reason}."))
    layers = f", with {name_layers(assessment.private_layers)} private" if assessment.publishes_layers else ""
    return Table(
        title=f"{_TITLES[assessment.deployment]} ({assessment.deployment}){layers}",
        header=("Way to copy it", "Verdict", "Why"),
        rows=rows,
        note=" ".join(remarks),
        prose=True,
    )


def _way(requirement: Requirement) -> str:
    return _WAYS.get(requirement.name, f"The attack {requirement.name}")


def _why(requirement: Requirement) -> str:
    text = (
        requirement.reason[:1].upper()
        + requirement.reason[1:]
        + (f" ({requirement.check})." if requirement.check else ".")
    )
    standard = standard_for(requirement) if requirement.verdict == "leaks" else None
    return f"{text} See {standard}." if standard else text


def _next_commands(result: CheckResult, assessment: Assessment) -> list[str]:
    model = result.settings.model
    flags = vars(result.settings)
    if assessment.verdict == "inconclusive":
        return _with_larger_budget(result, assessment)
    if assessment.verdict == "holds" or result.is_marked:
        return []
    opening = LoadOptions.without_defaults(flags) | {"base": result.settings.base[:1]}
    data = DataOptions.without_defaults(flags)
    if not data and result.plan:
        data = DataOptions.without_defaults(vars(result.plan.settings))
    if assessment.deployment == "whole":
        customer = EXAMPLE_CUSTOMERS["premises"]
        keys = flags.get("keys")
        mark = command_line("mark", model, **opening, **data, customer=customer, keys=keys)
        # The first customer brings the secret that marks are drawn from.
        return [mark] if result.has_secret else [command_line("customer", "add", customer, quota=0, keys=keys), mark]
    if _leaks_by_answers_alone(assessment) and assessment.deployment != "split" and "data" in data:
        return [command_line("mark", model, text=True, **opening, **data, out=_TEXT_MARK_FOLDER)]
    if any(each.kind == "audit" and each.verdict == "leaks" for each in assessment.requirements):
        # Each of the audit's findings has its own fix.
        return []
    # Customers of a split tune the model themselves. Those of the others get only answers from it.
    need = "tuning" if assessment.deployment == "split" else "answers"
    shared = {name: value for name, value in flags.items() if name != "seeds"}
    return [command_line("plan", model, **PlanOptions.without_defaults(shared | data | {"need": need}))]


def _with_larger_budget(result: CheckResult, assessment: Assessment) -> list[str]:
    is_short = any(each.check in ("short-of-budget", "paid-prompts") for each in assessment.requirements)
    if not is_short or result.allowance is None or result.allowance.tokens is None:
        return []
    # An attack can leave one token of its budget unspent.
    flags = CheckOptions.without_defaults(vars(result.settings)) | {"budget": result.allowance.tokens + 1}
    return [command_line("check", result.settings.model, **flags)]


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
