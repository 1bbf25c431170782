"""The audit of a server, in words."""

import math
from collections.abc import Iterator
from datetime import timedelta

from holdback.auditing.local.report import NORM_NAMES, regularity_table, spectrum_chart
from holdback.auditing.result import REVISION, AuditResult, Cost, RouteGrants, ServerFinding, ServerFindings, Sizes
from holdback.core.report import TONES, Finding, Report, Table
from holdback.core.results import worst
from holdback.core.words import UNKNOWN, counted

CAVEAT = (
    '"holds" means that no shortcut was found on the listed routes and fields, with the key that was used. '
    "Costs count one position an answer; long replies can lower them."
)
_MAGNITUDES = ((10**12, "trillion"), (10**9, "billion"), (10**6, "million"))
_LONGEST_SECONDS = 1e12
_OPEN = {True: "open", None: "unknown", False: "shut"}


def report_server_audit(result: AuditResult, server: ServerFindings) -> Report:
    groups: dict[str, list[ServerFinding]] = {}
    for finding in server.findings:
        groups.setdefault(finding.channel, []).append(finding)
    # A fix that closes several channels is given once, after the last of them.
    fixes: dict[str, list[list[ServerFinding]]] = {}
    for group in groups.values():
        fixes.setdefault(group[0].fix, []).append(group)
    findings = []
    for fix, closed in fixes.items():
        scope = f" That closes these {len(closed)}." if len(closed) > 1 else ""
        findings += [_finding(group, fix + scope if group is closed[-1] else "") for group in closed]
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
        if server.head_is_public:
            return f"The last layer is that of {_base(result)}, so it is public already."
        if any(channel.open for channel in result.channels):
            return "No open channel gives the last layer away within the outsider's budget."
        return "No shortcut to the last layer was found."
    first = next(finding for finding in server.findings if finding.verdict == "leaks")
    if not first.whole_layer:
        return f"The weights can leave through {first.route}."
    way = f"{first.field} on {first.route}" if first.field else first.route
    return f"The last layer leaks through {way}, for about {_cost(first.whole_layer)}, {_basis(server.sizes)}."


def _basis(sizes: Sizes) -> str:
    return (
        f"at a width of {sizes.width:,} ({sizes.width_basis}) "
        f"and a vocabulary of {sizes.vocabulary:,} ({sizes.vocabulary_basis})"
    )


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
    if server.sampling:
        yield (
            f"Plain sampling, which only a quota or a rate limit stops, gives the layer for at least "
            f"{_cost(server.sampling)}, {_basis(sizes)}. "
            "A caller who moves top_k, top_p or min_p can come near that."
        )
    elif any(finding.whole_layer for finding in server.findings):
        yield f"Costs of the whole layer are projected {_basis(sizes)}."
    if server.head_is_public is False:
        yield f"The served last layer is not that of {_base(result)}, value for value."
    if server.revision < REVISION and result.verdict == "holds":
        yield "This audit is from an earlier version, which probed fewer channels. Run it again."
    if forecast:
        settings = result.settings
        seconds = math.ceil(min(forecast.cost.requests / settings.rate, _LONGEST_SECONDS))
        yield (
            f"To measure such a width takes about {_cost(forecast.cost)} through {forecast.channel}: "
            f"{_bytes(forecast.reply_bytes)} of replies, and at least "
            f"{timedelta(seconds=seconds)} at this --rate. "
            f"The budget is {settings.budget:,} requests."
        )


def _bytes(count: int) -> str:
    return f"{count / 2**30:,.0f} GiB" if count > 2**33 else f"{count / 2**20:,.1f} MiB"


def _many(count: int, noun: str) -> str:
    size, word = next(((size, word) for size, word in _MAGNITUDES if count >= size), (1, ""))
    return f"{count / size:,.1f} {word} {noun}s" if word else counted(count, noun)


def _cost(cost: Cost) -> str:
    more = [f"{_many(cost.batched_requests, 'request')} if batched"] if cost.batched_requests else []
    more += [_many(cost.tokens, "token")] if cost.tokens is not None else []
    if cost.money is not None:
        more.append(f"${cost.money:,.2f}" if cost.money >= 0.01 else "under $0.01")
    return _many(cost.requests, "request") + (f" ({'; '.join(more)})" if more else "")


def _finding(group: list[ServerFinding], fix: str) -> Finding:
    """One channel, on every route that has it open. The first is the cheapest."""
    first = group[0]
    cost = f"; the whole layer takes {_many(first.whole_layer.requests, 'request')}" if first.whole_layer else ""
    evidence = []
    for each in group:
        own = [] if each.evidence == first.evidence else [each.evidence]
        own += [_cost(each.whole_layer)] if each.whole_layer else []
        evidence.append(f"On {each.route}{': ' if own else ''}{'; '.join(own)}.")
    where = "" if first.field else f" ({', '.join(each.route for each in group)})"
    verdict = worst(each.verdict for each in group)
    return Finding(
        title=f"{first.channel}{where}: {first.evidence}{cost}",
        tone="neutral" if verdict == "holds" else TONES[verdict],
        evidence=[*evidence, f"See {'; '.join(first.references)}."],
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
    """What is open comes first, and the channels of a route that have the same evidence share a row."""
    names: dict[tuple[str, str, str], list[str]] = {}
    for each in sorted(result.channels, key=lambda each: list(_OPEN).index(each.open)):
        names.setdefault((each.route, _OPEN[each.open], each.evidence), []).append(each.name)
    rows = [(route, ", ".join(alike), state, evidence) for (route, state, evidence), alike in names.items()]
    return Table(title="Every probe", header=("Route", "Channel", "State", "Evidence"), rows=rows, prose=True)


def _tried(server: ServerFindings) -> Iterator[str]:
    traffic = server.traffic
    resumed = f", {traffic.resumed:,} of them answered from an earlier run" if traffic.resumed else ""
    subject = " on ".join(filter(None, [server.served_model, server.server])) or "the server"
    yield f"{subject}: {counted(traffic.requests, 'request')}{resumed}, {counted(traffic.tokens, 'token')}"
    if server.routes_looked_for:
        yield f"{counted(server.routes_looked_for, 'known route')} looked for; those that exist are under Every probe"
    if table := server.measurement:
        yield f"a table of {table.prompts:,} prompts by {table.columns:,} tokens: {table.channel} on {table.route}"
    if server.dropped:
        yield "entries dropped: " + ", ".join(f"{each.count:,} {each.kind}" for each in server.dropped)


def _base(result: AuditResult) -> str:
    return result.public_base or ", ".join(result.settings.base)
