"""From what an examination saw to the result."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from holdback.geometry.alignment import align_affine, align_orthogonal, visible_layer
from holdback.geometry.arrays import centred
from holdback.geometry.linear import LinearRecovery
from holdback.last_layer.records import regularity_of, span_of
from holdback.last_layer.server import fixes
from holdback.last_layer.server.examination import Examination
from holdback.last_layer.server.judging import Judge
from holdback.last_layer.server.measuring import size_for
from holdback.last_layer.server.omissions import not_tried
from holdback.results.audit import AuditResult, Channel
from holdback.results.common import Verdict, Versions, worst
from holdback.results.recovery import LEAK_ERROR
from holdback.results.server_audit import (
    Cost,
    Dropped,
    Measurement,
    RouteGrants,
    ServerFinding,
    ServerFindings,
)
from holdback.servers.doors import Door
from holdback.servers.failures import Changed
from holdback.servers.survey import RouteSurvey

_ENTRY_BYTES, _REPLY_BYTES = 95, 600


@dataclass
class Conclusion:
    seen: Examination

    def result(self) -> AuditResult:
        seen, linear = self.seen, self._linear
        span, rotation = span_of(linear) if linear else None, seen.measurer.rotation if seen.measurer else None
        costs = {(each.channel, each.route): each.whole_layer for each in self._findings}
        dropped = seen.server.vocabulary.dropped
        return AuditResult(
            command=seen.settings.command("audit"),
            versions=Versions.installed(),
            not_tried=tuple(not_tried(seen)),
            settings=seen.settings,
            model=seen.weights.summary if seen.weights else None,
            verdict=self.verdict,
            hidden_size=self._width,
            norm=linear.norm if linear else None,
            linear_error=self._errors[0],
            rotation_error=self._errors[1],
            channels=tuple(_channel(door, costs.get((door.channel, door.route))) for door in seen.survey.doors),
            span=span,
            regularity=regularity_of(span, rotation),
            rotation=rotation,
            server_findings=ServerFindings(
                server=seen.metadata.kind,
                served_model=seen.metadata.model,
                stated_width=seen.metadata.width,
                sizes=self._judge.sizes,
                routes=tuple(map(_grants, seen.survey.routes)),
                findings=(*self._findings, *self._stated_width()),
                measurement=self._measurement(),
                forecast=self._forecast(),
                reasons=tuple(self._reasons()),
                dropped=tuple(Dropped(kind=kind, count=count) for kind, count in sorted(dropped.items()) if count),
                traffic=seen.server.traffic,
            ),
        )

    @property
    def verdict(self) -> Verdict:
        seen = self.seen
        if self._width is None and (seen.stop or self._gap_is_missing):
            return "inconclusive"
        verdicts = [finding.verdict for finding in self._findings]
        survey = seen.survey
        answered = survey.routes and not (seen.stop or survey.spare) and all(d.open is not None for d in survey.doors)
        return worst([*verdicts, "holds" if answered else "inconclusive"])

    @property
    def _linear(self) -> LinearRecovery | None:
        """A table that may mix two models shows nothing."""
        seen = self.seen
        return seen.measurer.linear if seen.measurer and not isinstance(seen.stop, Changed) else None

    @property
    def _width(self) -> int | None:
        return self._linear.hidden_size if self._linear else None

    @property
    def _gap_is_missing(self) -> bool:
        """Whether a table that was large enough to show a gap has none."""
        measurer, sizes = self.seen.measurer, self._judge.sizes
        if not (measurer and self._linear) or self._width:
            return False
        asked = min(measurer.table.prompts, len(measurer.table.tokens))
        if sizes.width_basis != "assumed" and max(measurer.reach, asked // 2) >= size_for(sizes.width):
            return True
        return not (measurer.short_of_budget or self.seen.stop) and (
            asked >= 0.7 * self.seen.server.vocabulary.least_size and sizes.vocabulary_basis != "assumed"
        )

    @cached_property
    def _judge(self) -> Judge:
        return self.seen.judge(self._width)

    @cached_property
    def _findings(self) -> list[ServerFinding]:
        """The cheapest first."""
        findings = [self._finding(door) for door in self.seen.survey.doors if door.open]
        return sorted(findings, key=lambda each: each.whole_layer.requests if each.whole_layer else np.inf)

    def _finding(self, door: Door) -> ServerFinding:
        seen = self.seen
        measured = door is seen.door and self._width is not None
        verdict, cost = self._judge.judge(door, seen.survey.noise_of(door), measured=measured)
        return ServerFinding(
            channel=door.channel,
            route=door.route,
            field=door.field,
            verdict=verdict,
            evidence=door.evidence,
            curl=seen.server.client.curl(door.request) if door.request else "",
            requests_per_logit=door.requests_per_logit,
            whole_layer=cost,
            fix=self._fix(door.channel),
            references=fixes.LAYER_REFERENCES,
        )

    def _stated_width(self) -> Iterator[ServerFinding]:
        metadata = self.seen.metadata
        if request := metadata.width_request:
            yield ServerFinding(
                channel=fixes.WIDTH_CHANNEL,
                route=request.path,
                field="",
                verdict="holds",
                evidence=f"it states a width of {metadata.width:,}, though that gives away no weights",
                curl=self.seen.server.client.curl(request),
                requests_per_logit=None,
                whole_layer=None,
                fix=self._fix(fixes.WIDTH_CHANNEL),
                references=fixes.WIDTH_REFERENCES,
            )

    def _fix(self, channel: str) -> str:
        address = self.seen.server.client.address
        return fixes.fix_for(channel, self.seen.metadata.kind, address.origin + address.root)

    @cached_property
    def _errors(self) -> tuple[float | None, float | None]:
        """Up to a linear map and up to a rotation, on the columns whose tokens are rows of the weights."""
        weights, measurer, subspace = self.seen.weights, self.seen.measurer, self._linear and self._linear.subspace
        if not (weights and measurer and subspace):
            return None, None
        tokens = np.array(measurer.table.tokens)[subspace.columns]
        known = (tokens >= 0) & (tokens < weights.size)
        if known.sum() < size_for(subspace.rank) - 4:
            return None, None
        recovered = centred(subspace.basis[known], 0)
        truth = visible_layer(weights.rows(tokens[known].tolist()), gain=weights.gain, norm=weights.norm)
        axes = measurer.axes
        rotated = None if axes is None else align_orthogonal(recovered @ axes, truth).relative
        return align_affine(recovered, truth).relative, rotated

    def _measurement(self) -> Measurement | None:
        measurer, (requests, tokens) = self.seen.measurer, self.seen.spent_measuring
        if not (measurer and self._linear):
            return None
        table = measurer.table
        return self._table_record(table.prompts, len(table.tokens), self._judge.priced(requests, tokens or None))

    def _forecast(self) -> Measurement | None:
        measurer, door = self.seen.measurer, self.seen.door
        if not (measurer and door) or self._width or self._gap_is_missing:
            return None
        # The table grows in steps, and so ends a little larger than it must.
        prompts = round(1.15 * size_for(self._judge.sizes.width))
        columns = measurer.table.columns_for(prompts)
        requests = self.seen.spent_measuring[0] + measurer.table.cost(max(prompts, measurer.table.prompts), columns)
        return self._table_record(prompts, columns, self._judge.cost(requests, door))

    def _table_record(self, prompts: int, columns: int, cost: Cost) -> Measurement:
        door = self.seen.door
        assert door
        assert door.reader
        each = _REPLY_BYTES + _ENTRY_BYTES * door.reader.entries(min(columns, door.reader.batch))
        return Measurement(
            channel=door.channel,
            route=door.route,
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
        unanswered = [door for door in seen.survey.doors if door.open is None]
        for route, evidence in dict.fromkeys((door.route, door.evidence) for door in unanswered):
            yield f"A probe of {route} was {evidence}."
        if self._gap_is_missing:
            yield "The spectrum has no gap, so the width is unknown. That does not show that nothing leaks."
        elif seen.measurer and self._linear and not self._width and not seen.stop:
            limit = "--budget" if seen.measurer.short_of_budget else "this channel"
            yield f"The width was not measured: no gap in {seen.measurer.reach:,} vectors, all that {limit} gives."
        if self.verdict == "inconclusive":
            yield from dict.fromkeys(self._doubt(each) for each in self._findings if each.verdict == "inconclusive")
        if error is not None and error > LEAK_ERROR:
            yield f"The recovered layer is {error:.0%} away from {seen.settings.weights}. Is that what is served?"

    def _doubt(self, finding: ServerFinding) -> str:
        if finding.whole_layer:
            return f"Through {finding.channel}, the layer may or may not be within --adversary-budget."
        if finding.requests_per_logit:
            return "A list gives nothing away if it is no longer than the model is wide. Give --weights, or cap it."
        return f"{finding.channel} is open, but holdback could not read chosen tokens through it."


def _channel(door: Door, cost: Cost | None) -> Channel:
    requests = cost.requests if cost else None
    return Channel(name=door.channel, route=door.route, open=door.open, requests=requests, evidence=door.evidence)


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
    )
