"""The evidence behind a sign-off: each customer, what to change, and each deployment with its one verdict."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from holdback.core.report import Finding, Report, Table
from holdback.core.results import Result
from holdback.core.words import name_layers
from holdback.decide.check.result import CheckResult
from holdback.decide.release import next_steps, rule, words
from holdback.decide.release.controls import controls_of
from holdback.decide.release.result import CustomerResult, Obstacle, ReleaseResult
from holdback.decide.release.words import plain
from holdback.dialects.credentials import CALLER_KEY

_WAYS = {"weights": "Keeping the weights", "server-audit": "A shortcut in the server", "distil": "Training on answers"}


def report_customers(result: ReleaseResult, report_of: Callable[[Result], Report]) -> Report:
    audits = [report_of(check.audit) for check in result.checks if check.audit]
    of_checks = [report_of(check) for check in result.checks]
    charts = {chart.title: chart for report in reversed(of_checks) for chart in report.charts[:1]}
    first, *then = next_steps.commands(result) or [""]
    return Report(
        title="Release",
        subject=result.model.name,
        tone=words.tone(result),
        headline=words.headline(result),
        details=[plain(line) for line in (words.unlisted(result), words.since(result)) if line],
        command=first,
        then=then,
        lead_table=_customers(result),
        caveat=words.CAVEAT,
        model=result.model,
        findings=[
            *(finding for customer in result.customers for finding in _findings(result, customer)),
            # The customer's own finding has the fix for all of a server's open channels.
            *(replace(finding, fix="") for audit in audits for finding in audit.findings if finding.tone == "bad"),
        ],
        charts=list(charts.values()),
        further_tables=[
            *(_deployment(result, index) for index in range(len(result.checks))),
            _tests(result.customers),
            _controls(result),
        ],
        data=list(dict.fromkeys(line for report in of_checks for line in report.data)),
    )


def _customers(result: ReleaseResult) -> Table:
    return Table(
        title="Customers",
        header=("Customer", "They get", "Verdict", "A copy costs them", "Their mark", "Accepted by", "Gate"),
        rows=[
            (
                plain(each.name),
                words.what_they_get(each),
                each.verdict,
                words.cost_of_a_copy(each),
                words.their_mark(each),
                plain(words.acceptance(each)),
                "passes" if each.passes else "fails",
            )
            for each in result.customers
        ],
        note=words.TERMS,
        prose=True,
    )


def _findings(result: ReleaseResult, customer: CustomerResult) -> list[Finding]:
    """What follows from a server that could not be called, or a copy that could not be read, is left out."""
    server = customer.server_evidence
    shown: Sequence[Obstacle] = customer.obstacles
    if server and server.access != "keyed":
        shown = [each for each in shown if each not in ("inconclusive", "untraced")]
    if "unreadable-copy" in shown or ("other-mark" in shown and customer.deployment != "whole"):
        shown = [each for each in shown if each != "untraced"]
    return [
        Finding(
            title=f"{plain(customer.name)}: {words.problem(obstacle)}",
            tone="unsure" if obstacle == "inconclusive" else "bad",
            evidence=[plain(line) for line in _evidence(customer, obstacle) if line],
            fix=_fix(result, customer, obstacle),
        )
        for obstacle in shown
    ]


def _evidence(customer: CustomerResult, obstacle: Obstacle) -> list[str]:
    server, copy = customer.server_evidence, customer.copy_evidence
    if obstacle == "unreadable-copy" and copy:
        return [f"{copy.problem}."]
    if obstacle == "other-weights" and copy:
        return [f"They are {', '.join(copy.other_weights[:8])}."]
    if obstacle == "unjudged-adapter" and customer.adapter:
        return [f"{customer.adapter.problem}."]
    if obstacle == "other-served-model" and server and server.resemblance:
        seen = server.resemblance
        return [f"For {seen.unlike} of {seen.prompts} prompts, it gave a token that this model would not."]
    if obstacle == "other-mark":
        return [f"It is that of {', '.join(customer.other_marks)}."]
    if obstacle in ("unreachable", "untraced"):
        return [f"{server.problem}."] if server and server.problem else []
    if obstacle in ("shortcut", "published-layers", "inconclusive"):
        return _unmet(customer, "inconclusive" if obstacle == "inconclusive" else "leaks")
    return []


def _unmet(customer: CustomerResult, verdict: str) -> list[str]:
    requirements = rule.must_hold(customer)
    if customer.verdict == "inconclusive" and customer.assessment:
        requirements = [*requirements, *customer.assessment.requirements]
    lines = [f"{each.name}: {each.reason}." for each in requirements if each.verdict == verdict]
    server = customer.server_evidence
    if verdict == "inconclusive" and server and server.limit == "untested" and server.problem:
        lines.append(f"{server.problem}.")
    return list(dict.fromkeys(lines))


def _fix(result: ReleaseResult, customer: CustomerResult, obstacle: Obstacle) -> str:
    if obstacle != "inconclusive":
        return next_steps.fix(result, customer, obstacle)
    if customer.check is not None and customer.check in result.short_audits:
        return f"The audit stopped, to spare their quota. Put a key of your own in {CALLER_KEY}."
    # The terminal shows no evidence, and here that is the advice.
    if missing := " ".join(_unmet(customer, "inconclusive")[:2]):
        return f"Settle this, which no acceptance covers: {plain(missing)}"
    return "The evidence says what is missing. No acceptance covers it."


def _deployment(result: ReleaseResult, index: int) -> Table:
    check = result.checks[index]
    names = [plain(each.name) for each in result.customers if each.check == index]
    title = f"{_subject(check)}: {check.verdict}" if names else f"What a split publishes, {_layers(check)}"
    # For a split, the check of its published layers is no deployment of its own, and its answers are nobody's.
    requirements = [each for each in check.assessment.requirements if names or each.kind != "answers"]
    return Table(
        title=title,
        header=("Way to a copy", "Outcome", "Why"),
        rows=[
            (
                _WAYS.get(each.name, each.name),
                "not run" if each.check == "missing-attack" else each.verdict,
                _sentence(each.reason),
            )
            for each in requirements
        ],
        note=f"For {', '.join(names)}." if names else "",
        prose=True,
    )


def _subject(check: CheckResult) -> str:
    if check.deployment == "whole":
        return "Shipping the weights"
    if check.deployment == "api":
        model = f" as {check.settings.served_model}" if check.settings.served_model else ""
        return f"Serving answers at {check.settings.url}{model}"
    served = "hidden states" if check.deployment == "split" else "answers"
    return f"Serving {served} at {check.settings.url}, {_layers(check)}"


def _layers(check: CheckResult) -> str:
    return f"with {name_layers(check.private_layers)} private"


def _sentence(reason: str) -> str:
    return f"{reason[:1].upper()}{reason[1:]}."


def _tests(customers: Sequence[CustomerResult]) -> Table:
    return Table(
        title="What each customer really gets",
        header=("Customer", "Tested", "Their mark", "Taken from their quota"),
        rows=[(plain(each.name), plain(_tested(each)), _mark(each), _taken(each)) for each in customers],
        note="p is the chance of so strong a sign where there is no mark, corrected for all names and tests.",
        prose=True,
    )


def _tested(customer: CustomerResult) -> str:
    copy, server = customer.copy_evidence, customer.server_evidence
    sentences = []
    if copy:
        likeness = {
            "same": "is this model" if customer.deployment == "whole" else "is of this model",
            "quantised": "is quantised, and holds this model's tuning",
            "other": "is not this model",
            "unreadable": "cannot be read",
        }
        sentences.append(f"{customer.copy} {likeness[copy.likeness]}.")
    if server and server.access == "keyed":
        counted = ", and counted their tokens" if server.limit == "counted" else ""
        sentences.append(f"{customer.url} refused a stranger{counted}.")
        if server.resemblance and server.resemblance.is_tested:
            seen = server.resemblance
            sentences.append(f"It answered {seen.prompts - seen.unlike} of {seen.prompts} prompts as this model could.")
        elif server.resemblance:
            sentences.append("Which model it runs was not tested.")
    elif server:
        sentences.append(f"{customer.url} could not be tested as this customer.")
    if customer.adapter and customer.adapter.standing != "unjudged":
        sentences.append(f"They were judged with the adapter {customer.adapter.name} in place.")
    return " ".join(sentences) or "No copy is named."


def _mark(customer: CustomerResult) -> str:
    mark, server = customer.own_mark, customer.server_evidence
    if mark is None:
        return "Not tested"
    tokens = f" in {server.mark_tokens:,} tokens" if server else ""
    return f"Found{tokens}, p = {mark.p_value:.0e}" if mark.found else f"Not found{tokens}"


def _taken(customer: CustomerResult) -> str:
    server = customer.server_evidence
    return f"{server.spent:,} tokens" if server and server.spent is not None else "Nothing"


def _controls(result: ReleaseResult) -> Table:
    return Table(
        title="OWASP AISVS 1.0, chapter C11",
        header=("Control", "Standing", "Why"),
        rows=[(f"{each.number} {each.demand}", each.standing, each.basis) for each in controls_of(result.customers)],
        prose=True,
    )
