"""The audit of a server, in words."""

import math
from collections.abc import Iterator
from datetime import timedelta

from holdback.reporting.formats import UNKNOWN, counted
from holdback.reporting.model_audit import NORM_NAMES, regularity_table
from holdback.reporting.model_audit_charts import spectrum_chart
from holdback.reporting.report import TONES, Finding, Report, Table
from holdback.results.audit import AuditResult
from holdback.results.common import worst
from holdback.results.server_audit import Cost, RouteGrants, ServerFinding, ServerFindings

CAVEAT = (
    "This covers the listed routes and fields, with the key that was used. "
    "Costs count one position a request; batches and long replies can lower them."
)
_LONGEST_SECONDS = 1e12
_OPEN = {True: "open", False: "shut", None: "unknown"}


def report_server_audit(result: AuditResult, server: ServerFindings) -> Report:
    groups: dict[str, list[ServerFinding]] = {}
    for finding in server.findings:
        groups.setdefault(finding.channel, []).append(finding)
    fixes = [group[0].fix for group in groups.values()]
    findings = [
        _finding(group, "The same." if place and fixes[place] == fixes[place - 1] else fixes[place])
        for place, group in enumerate(groups.values())
    ]
    further = [_channel_table(result)] if result.channels else []
    return Report(
        title="Audit",
        subject=result.settings.target,
        model=result.model,
        tone=TONES[result.verdict],
        headline=_headline(result, server),
        details=[*_details(result, server), *server.reasons],
        caveat=CAVEAT,
        summary_tables=[_route_table(server.routes)] if server.routes else [],
        findings=findings,
        charts=[spectrum_chart(result.span)] if result.span and result.span.spectrum else [],
        further_tables=[*further, *([regularity_table(result.regularity)] if result.span else [])],
        tried=list(_tried(server)),
    )


def _headline(result: AuditResult, server: ServerFindings) -> str:
    if result.verdict == "inconclusive":
        return "The audit is inconclusive."
    if result.verdict == "holds":
        if any(channel.open for channel in result.channels):
            return "No open channel gives the last layer away within the outsider's budget."
        return "No channel that was probed gives the last layer away."
    first = next(finding for finding in server.findings if finding.verdict == "leaks")
    cost = f", for about {_cost(first.whole_layer)}" if first.whole_layer else ""
    return f"The last layer leaks through {first.field} on {first.route}{cost}."


def _details(result: AuditResult, server: ServerFindings) -> Iterator[str]:
    sizes, measured, forecast = server.sizes, server.measurement, server.forecast
    if measured and result.hidden_size and result.span:
        yield (
            f"The outputs show a width of {result.hidden_size:,}, read as even, after {NORM_NAMES[result.norm]}. "
            f"The gap is a factor of {result.span.gap:,.0f}. That took {_cost(measured.cost)}, "
            f"through {measured.channel}."
        )
    if result.span and result.linear_error is not None:
        rotated = "" if result.rotation_error is None else f" and {result.rotation_error:.1e} up to a rotation"
        yield (
            f"Against the weights, {result.span.columns:,} recovered rows have a relative error of "
            f"{result.linear_error:.1e} up to a linear map{rotated}."
        )
    if result.rotation and result.rotation.status != "found":
        yield f"The rotation step gave no layer: {result.rotation.status}."
    if any(finding.whole_layer for finding in server.findings):
        yield (
            f"Costs of the whole layer are projected for a width of {sizes.width:,} ({sizes.width_basis}) "
            f"and {sizes.vocabulary:,} tokens ({sizes.vocabulary_basis})."
        )
    if forecast:
        settings = result.settings
        seconds = math.ceil(min(forecast.cost.requests / settings.rate, _LONGEST_SECONDS))
        yield (
            f"To measure such a width takes about {_cost(forecast.cost)} through {forecast.channel}: "
            f"{_bytes(forecast.reply_bytes)} of replies, and at least "
            f"{timedelta(seconds=seconds)} at this --rate. "
            f"--budget is {settings.budget:,}."
        )


def _bytes(count: int) -> str:
    return f"{count / 2**30:,.0f} GiB" if count > 2**33 else f"{count / 2**20:,.1f} MiB"


def _cost(cost: Cost) -> str:
    more = [counted(cost.tokens, "token")] if cost.tokens is not None else []
    if cost.money is not None:
        more.append(f"${cost.money:,.2f}" if cost.money >= 0.01 else "under $0.01")
    return counted(cost.requests, "request") + (f" ({', '.join(more)})" if more else "")


def _finding(group: list[ServerFinding], fix: str) -> Finding:
    """One channel, on every route that has it open. The first is the cheapest."""
    first = group[0]
    cost = f"; the whole layer takes {counted(first.whole_layer.requests, 'request')}" if first.whole_layer else ""
    evidence = []
    for each in group:
        own = [] if each.evidence == first.evidence else [each.evidence]
        own += [_cost(each.whole_layer)] if each.whole_layer else []
        evidence.append(f"On {each.route}{': ' if own else ''}{'; '.join(own)}.")
    verdict = worst(each.verdict for each in group)
    return Finding(
        title=f"{first.channel}: {first.evidence}{cost}",
        tone="neutral" if verdict == "holds" else TONES[verdict],
        evidence=[*evidence, f"See {' and '.join(first.references)}."],
        code=first.curl,
        fix=fix,
    )


def _route_table(routes: tuple[RouteGrants, ...]) -> Table:
    def nats(value: float | None) -> str:
        return UNKNOWN if value is None else f"{value:.2g}"

    rows = [
        (
            route.route,
            "none" if route.top_k is None else f"{route.top_k:,}",
            route.bias or UNKNOWN,
            nats(route.step),
            nats(None if route.jitter is None else max(route.jitter, route.cold_shift or 0)),
        )
        for route in routes
    ]
    return Table(
        title="What each route grants",
        header=("Route", "Top-k", "logit_bias", "Step", "Drift"),
        rows=rows,
        note="Step is the grid that values lie on, and drift the most that one moved when asked for again, in nats.",
    )


def _channel_table(result: AuditResult) -> Table:
    rows = [(each.route, each.name, _OPEN[each.open], each.evidence) for each in result.channels]
    return Table(title="Every probe", header=("Route", "Channel", "State", "Evidence"), rows=rows)


def _tried(server: ServerFindings) -> Iterator[str]:
    traffic = server.traffic
    resumed = f", {traffic.resumed:,} of them answered from an earlier run" if traffic.resumed else ""
    subject = " on ".join(filter(None, [server.served_model, server.server])) or "the server"
    yield f"{subject}: {counted(traffic.requests, 'request')}{resumed}, {counted(traffic.tokens, 'token')}"
    if table := server.measurement:
        yield f"a table of {table.prompts:,} prompts by {table.columns:,} tokens: {table.channel} on {table.route}"
    if server.dropped:
        yield "entries dropped: " + ", ".join(f"{each.count:,} {each.kind}" for each in server.dropped)
