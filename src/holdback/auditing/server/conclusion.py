"""From what an examination saw to the result."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from holdback.auditing.geometry.alignment import align_affine, align_orthogonal, visible_layer
from holdback.auditing.geometry.arrays import centred
from holdback.auditing.geometry.linear import LinearRecovery
from holdback.auditing.geometry.records import regularity_of, span_of
from holdback.auditing.result import (
    LEAK_ERROR,
    REVISION,
    AuditResult,
    ChannelSummary,
    Cost,
    Dropped,
    Measurement,
    RouteGrants,
    ServerFinding,
    ServerFindings,
)
from holdback.auditing.server.channels import Channel
from holdback.auditing.server.costs import CostModel
from holdback.auditing.server.examination import Examination, size_for
from holdback.auditing.server.surface_probes import Capacity
from holdback.auditing.server.survey import RouteSurvey
from holdback.core.results import Verdict, Versions, worst
from holdback.dialects.base import guard_fix
from holdback.dialects.replies import Changed

_ENTRY_BYTES, _REPLY_BYTES = 95, 600
_SAME_LAYER = 1e-2
_OWASP = "OWASP LLM10:2025 Unbounded Consumption"
_LAYER_REFERENCES = (_OWASP, "MITRE ATLAS AML.T0024.002 Extract AI Model", "OWASP AISVS C11.3 Model-Extraction Defense")
_WIDTH_REFERENCES = (_OWASP, "MITRE ATLAS AML.T0014 Discover AI Model Family")
_WIDTH_CHANNEL = "metadata"
_OF_WEIGHTS = ("weights_export", "weights_change")


@dataclass
class Conclusion:
    seen: Examination

    def result(self) -> AuditResult:
        seen, linear = self.seen, self._linear
        span, rotation = span_of(linear) if linear else None, seen.search.rotation if seen.search else None
        costs = {(each.channel, each.route): each.whole_layer for each in self._findings}
        dropped = seen.server.vocabulary.dropped
        return AuditResult(
            command=seen.options.command("audit"),
            versions=Versions.installed(),
            not_tried=tuple(not_tried(seen)),
            settings=seen.options.settings(),
            model=seen.weights.summary if seen.weights else None,
            verdict=self.verdict,
            hidden_size=self._width,
            norm=linear.norm if linear else None,
            linear_error=self._errors[0],
            rotation_error=self._errors[1],
            channels=tuple(
                _channel(channel, costs.get((channel.name, channel.route))) for channel in seen.survey.channels
            ),
            span=span,
            regularity=regularity_of(span, rotation),
            rotation=rotation,
            server_findings=ServerFindings(
                server=seen.metadata.dialect.name if seen.metadata.dialect else None,
                served_model=seen.metadata.model,
                stated_width=seen.metadata.width,
                sizes=self._costs.sizes,
                routes=tuple(map(_grants, seen.survey.routes)),
                findings=(*self._findings, *self._stated_width()),
                measurement=self._measurement(),
                forecast=self._forecast(),
                reasons=tuple(self._reasons()),
                dropped=tuple(Dropped(kind=kind, count=count) for kind, count in sorted(dropped.items()) if count),
                traffic=seen.server.traffic,
                sampling=self._sampling(),
                head_is_public=self._head_is_public,
                routes_looked_for=seen.survey.looked_for,
                revision=REVISION,
            ),
        )

    @property
    def verdict(self) -> Verdict:
        return worst([self.verdict_on_probed, "inconclusive" if self._skipped else "holds"])

    @property
    def verdict_on_probed(self) -> Verdict:
        """Apart from what a flag left out."""
        seen = self.seen
        if self._width is None and (seen.stop or self._gap_is_missing):
            return "inconclusive"
        survey = seen.survey
        answered = survey.routes and all(channel.open is not None for channel in survey.channels)
        complete = answered and not (seen.stop or survey.spare)
        return worst([*(finding.verdict for finding in self._findings), "holds" if complete else "inconclusive"])

    @property
    def _skipped(self) -> str | None:
        """What a flag kept the audit from looking at."""
        seen = self.seen
        if seen.options.server.route:
            return "--route left the other routes out. Run without it for a verdict on the server."
        if seen.options.dry_run and seen.channel:
            return f"--dry-run left {seen.channel.name} unmeasured. Run without it for a verdict."
        return None

    @property
    def _head_is_public(self) -> bool | None:
        """Not if the server shows that it runs other weights than were named."""
        seen, error = self.seen, self._errors[0]
        widths = {self._width, seen.metadata.width, seen.weights and seen.weights.width} - {None}
        return seen.head_is_public and len(widths) == 1 and (error is None or error < _SAME_LAYER)

    @property
    def _linear(self) -> LinearRecovery | None:
        """A table that may mix two models shows nothing."""
        seen = self.seen
        return seen.search.linear if seen.search and not isinstance(seen.stop, Changed) else None

    @property
    def _width(self) -> int | None:
        return self._linear.hidden_size if self._linear else None

    @property
    def _gap_is_missing(self) -> bool:
        """Whether a table that was large enough to show a gap has none."""
        search, sizes = self.seen.search, self._costs.sizes
        if not (search and self._linear) or self._width:
            return False
        asked = min(search.table.prompts, len(search.table.tokens))
        if sizes.width_basis != "assumed" and max(search.reach, asked // 2) >= size_for(sizes.width):
            return True
        return not (search.short_of_budget or self.seen.stop) and (
            asked >= 0.7 * self.seen.server.vocabulary.least_size and sizes.vocabulary_basis != "assumed"
        )

    @cached_property
    def _costs(self) -> CostModel:
        return self.seen.cost_model(self._width)

    @cached_property
    def _findings(self) -> list[ServerFinding]:
        """The cheapest first."""
        findings = [self._finding(channel) for channel in self.seen.survey.channels if channel.open]
        return sorted(findings, key=lambda each: each.whole_layer.requests if each.whole_layer else np.inf)

    def _finding(self, channel: Channel) -> ServerFinding:
        seen = self.seen
        measured = channel is seen.channel and self._width is not None
        verdict, cost = self._costs.judge(channel, seen.survey, measured=measured)
        if self._head_is_public and channel.name not in _OF_WEIGHTS:
            verdict = "holds"
        return ServerFinding(
            channel=channel.name,
            route=channel.route,
            field=channel.field,
            verdict=verdict,
            evidence=channel.evidence,
            curl=seen.server.client.curl(channel.request) if channel.request else "",
            requests_per_logit=channel.requests_per_logit,
            whole_layer=cost,
            fix=self._fix(channel.name),
            references=(_OWASP,) if channel.name in _OF_WEIGHTS else _LAYER_REFERENCES,
        )

    def _sampling(self) -> Cost:
        best = max(self.seen.survey.routes, key=lambda route: route.capacity.answers, default=None)
        return self._costs.sampling(best.capacity, best.tokens) if best else self._costs.sampling(Capacity(), None)

    def _stated_width(self) -> Iterator[ServerFinding]:
        metadata = self.seen.metadata
        if request := metadata.width_request:
            yield ServerFinding(
                channel=_WIDTH_CHANNEL,
                route=request.path,
                field="",
                verdict="holds",
                evidence=f"it states a width of {metadata.width:,}, though that gives away no weights",
                curl=self.seen.server.client.curl(request),
                requests_per_logit=None,
                whole_layer=None,
                fix=self._fix(_WIDTH_CHANNEL),
                references=_WIDTH_REFERENCES,
            )

    def _fix(self, name: str) -> str:
        address, dialect = self.seen.server.client.address, self.seen.metadata.dialect
        root = address.origin + address.root
        return dialect.fix(name, root) if dialect else guard_fix(root)

    @cached_property
    def _errors(self) -> tuple[float | None, float | None]:
        """Up to a linear map and up to a rotation, on the columns whose tokens are rows of the weights."""
        weights, search, subspace = self.seen.weights, self.seen.search, self._linear and self._linear.subspace
        if not (weights and search and subspace):
            return None, None
        tokens = np.array(search.table.tokens)[subspace.columns]
        known = (tokens >= 0) & (tokens < weights.size)
        if known.sum() < size_for(subspace.rank) - 4:
            return None, None
        recovered = centred(subspace.basis[known], 0)
        truth = visible_layer(weights.rows(tokens[known].tolist()), gain=weights.gain, norm=weights.norm)
        axes = search.axes
        rotated = None if axes is None else align_orthogonal(recovered @ axes, truth).relative
        return align_affine(recovered, truth).relative, rotated

    def _measurement(self) -> Measurement | None:
        search, (requests, tokens) = self.seen.search, self.seen.spent_measuring
        if not (search and self._linear):
            return None
        table = search.table
        return self._table_record(table.prompts, len(table.tokens), self._costs.priced(requests, tokens or None))

    def _forecast(self) -> Measurement | None:
        search, channel = self.seen.search, self.seen.channel
        if not (search and channel) or self._width or self._gap_is_missing:
            return None
        # The table grows in steps, and so ends a little larger than it must.
        prompts = round(1.15 * size_for(self._costs.sizes.width))
        columns = search.table.columns_for(prompts)
        requests = self.seen.spent_measuring[0] + search.table.cost(max(prompts, search.table.prompts), columns)
        return self._table_record(prompts, columns, self._costs.cost(requests, channel))

    def _table_record(self, prompts: int, columns: int, cost: Cost) -> Measurement:
        channel = self.seen.channel
        assert channel
        assert channel.extractor
        each = _REPLY_BYTES + _ENTRY_BYTES * channel.extractor.entries(min(columns, channel.extractor.batch))
        return Measurement(
            channel=channel.name,
            route=channel.route,
            prompts=prompts,
            columns=columns,
            cost=cost,
            reply_bytes=each * cost.requests,
        )

    def _reasons(self) -> Iterator[str]:
        seen, error = self.seen, self._errors[0]
        if seen.stop:
            yield str(seen.stop)
        elif not seen.survey.routes:
            yield "No route answered an ordinary request. Check the address, --served-model and the key."
        routes: dict[str, dict[str, None]] = {}
        for channel in seen.survey.channels:
            if channel.open is None:
                routes.setdefault(channel.evidence, {})[channel.route] = None
        yield from (f"A probe of {', '.join(names)} was {evidence}." for evidence, names in routes.items())
        if self._gap_is_missing:
            yield "The spectrum has no gap, so the width is unknown. That does not show that nothing leaks."
        elif seen.search and self._linear and not self._width and not seen.stop:
            limit = "--budget (for check, --max-requests)" if seen.search.short_of_budget else "this channel"
            yield f"The width was not measured: no gap in {seen.search.reach:,} vectors, all that {limit} gives."
        if self.verdict == "inconclusive":
            yield from dict.fromkeys(self._doubt(each) for each in self._findings if each.verdict == "inconclusive")
            if self._skipped:
                yield self._skipped
        if error is not None and error > LEAK_ERROR:
            yield f"The recovered layer is {error:.0%} away from {seen.options.weights}. Is that what is served?"

    def _doubt(self, finding: ServerFinding) -> str:
        if finding.channel in _OF_WEIGHTS:
            return f"{finding.route} lets a caller change what is served."
        if finding.whole_layer:
            return f"Through {finding.channel}, the layer may or may not be within --adversary-budget."
        if finding.requests_per_logit:
            return "A list gives nothing away if it is no longer than the model is wide. Give --weights, or cap it."
        return f"{finding.channel} is open, but holdback could not read chosen tokens through it."


def _channel(channel: Channel, cost: Cost | None) -> ChannelSummary:
    requests = cost.requests if cost else None
    return ChannelSummary(
        name=channel.name, route=channel.route, open=channel.open, requests=requests, evidence=channel.evidence
    )


def _grants(route: RouteSurvey) -> RouteGrants:
    main, noise = route.main, route.noise
    return RouteGrants(
        route=route.caller.route,
        top_k=main.cap if main else None,
        bias=route.bias,
        bias_limit=route.bias_limit,
        follows_temperature=route.follows_temperature,
        step=noise.step if main else None,
        jitter=noise.jitter,
        cold_shift=noise.cold_shift,
        prompts=route.capacity.prompts,
        choices=route.capacity.choices,
    )


def not_tried(seen: Examination) -> Iterator[str]:
    options, survey = seen.options, seen.survey
    found_width = bool(seen.search and seen.search.linear and seen.search.linear.gap)
    if seen.channel and options.dry_run:
        yield "measuring the width: --dry-run sends only the probes"
    if found_width and not seen.weights:
        yield "checking the recovered layer: --weights was not given"
    if seen.rotation_requests:
        yield f"rotation: it needs {seen.rotation_requests:,} more requests than were sent; raise the budget"
    elif found_width and not options.full:
        yield "rotation: --full was not given"
    elif options.full and not found_width:
        yield "rotation: the outputs' subspace was not found"
    if options.server.route:
        yield "other routes: --route left them out"
    if survey.spare:
        yield "streams, /v1/responses, /v1/messages and aliases: they are probed once the other routes do not leak"
    yield "a search on a penalty at temperature 0: it reads only tokens of the prompt, which are too few for the layer"
    yield "routes and fields that holdback does not know"
