"""What the audit of a server says nothing about."""

from collections.abc import Iterator

from holdback.last_layer.server.examination import Examination


def not_tried(seen: Examination) -> Iterator[str]:
    settings, survey = seen.settings, seen.survey
    found_width = bool(seen.measurer and seen.measurer.linear and seen.measurer.linear.gap)
    if seen.door and settings.dry_run:
        yield "measuring the width: --dry-run sends only the probes"
    if found_width and not seen.weights:
        yield "checking the recovered layer: --weights was not given"
    if seen.rotation_requests:
        yield f"rotation: it needs {seen.rotation_requests:,} more requests than were sent; raise --budget"
    elif found_width and not settings.full:
        yield "rotation: --full was not given"
    elif settings.full and not found_width:
        yield "rotation: the outputs' subspace was not found"
    if settings.route:
        yield "other routes: --route left them out"
    if survey.spare:
        yield "streaming and alias routes: they are probed once the other routes do not leak"
    if obeyed := sorted({channel for route in survey.routes for channel in route.obeyed}):
        yield f"comparing tokens by {' or '.join(obeyed)}: the server obeys, so many samples can give two tokens' odds"
    yield "sampling: many samples, a seed with varied settings, or a penalty also show something of the logits"
    yield "other ways in: tool calls, embeddings, hidden states, /infill, /v1/responses and /v1/messages"
