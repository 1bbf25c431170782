"""One match of a model against a server, from settings to result."""

from collections.abc import Iterator

from holdback.geometry.costs import linear_size
from holdback.model.served import open_served
from holdback.model.served_layer import ServedLayer
from holdback.provenance.placing import SPARE_TOKENS, place
from holdback.provenance.relation import compare, relate
from holdback.results.common import Versions
from holdback.results.match import Comparison, MatchResult
from holdback.run.progress import Progress
from holdback.servers.address import Address
from holdback.servers.channels import Channel
from holdback.servers.failures import Stopped
from holdback.servers.logit_matrix import LogitMatrix
from holdback.servers.session import Server, connect
from holdback.servers.survey import Survey
from holdback.servers.vocabulary import Vocabulary
from holdback.settings.trace import MatchSettings

_SPARE_PROMPTS = 8
_NO_VECTORS = "Match against an address that gives them, such as the server behind your guard."


def match_server(settings: MatchSettings, address: Address, progress: Progress) -> MatchResult:
    layer, tokens = open_served(settings.model, settings, progress)
    assert layer
    comparison, reasons = None, []
    with connect(address, settings) as client:
        survey = Survey(Server(client, Vocabulary(tokens), settings.seed))
        try:
            survey.run(settings, progress, first_only=True)
            if not survey.cheapest():
                survey.run_spare(progress)
            comparison = _compare(layer, survey, settings, progress)
        except Stopped as stop:
            reasons.append(str(stop))
    relation, margin = (relate(comparison) if comparison else None) or (None, None)
    if comparison and not relation:
        reasons.append("The server's values are too coarse or too noisy to tell this model from a near relative.")
    if survey.server.vocabulary.misfits:
        reasons.append("The server's tokens are not those of the model's tokenizer.")
    return MatchResult(
        command=settings.command("match"),
        versions=Versions.installed(),
        not_tried=tuple(_not_tried(comparison)),
        settings=settings,
        model=layer.summary,
        served_model=survey.server.metadata.model,
        relation=relation,
        margin=margin,
        comparison=comparison,
        reasons=tuple(reasons),
        traffic=survey.server.traffic,
    )


def _compare(layer: ServedLayer, survey: Survey, settings: MatchSettings, progress: Progress) -> Comparison:
    channel = survey.cheapest()
    if not (channel and channel.extractor):
        if unanswered := next((each for each in survey.channels if each.open is None), None):
            raise Stopped(f"A probe of {unanswered.route} was {unanswered.evidence}", "Check the server.")
        if not survey.routes:
            raise Stopped("No route answered an ordinary request", "Check the address, --served-model and the key.")
        raise Stopped("The server gives no chosen token's log-probability", _NO_VECTORS)
    table = _read(layer, channel, survey, settings, progress)
    placements = list(place(layer, table.tokens, table.values))
    if not placements:
        needed = layer.width + SPARE_TOKENS
        raise Stopped(f"No prompt gave values for {needed:,} of the model's tokens, which the test needs", _NO_VECTORS)
    return compare(placements, table.error, channel.name, channel.route)


def _read(
    layer: ServedLayer, channel: Channel, survey: Survey, settings: MatchSettings, progress: Progress
) -> LogitMatrix:
    assert channel.extractor
    transport, noise = survey.server.client.transport, survey.noise_of(channel)
    if channel.top_k and not channel.top_k.whole:
        # Each vector is placed on its own, so the lists need share no token.
        channel.extractor.batch = layer.size
        table, widths = LogitMatrix(channel.extractor, noise, range(layer.size)), [layer.size]
    else:
        table, widths = (
            LogitMatrix(channel.extractor, noise),
            [linear_size(layer.width), layer.width + 2 * SPARE_TOKENS],
        )
    plans = ((prompts, columns) for prompts in range(settings.vectors, 0, -1) for columns in widths)
    affordable = next((plan for plan in plans if table.cost(*plan) <= 0.9 * transport.remaining), None)
    if affordable is None:
        needed = transport.spent + round(1.2 * table.cost(1, widths[-1]))
        raise Stopped(f"One vector through {channel.name} takes about {needed:,} requests in all", "Raise --budget.")
    prompts, columns = affordable
    with progress.bar(f"Reading {prompts} vectors through {channel.name}", prompts) as advance:
        table.grow(prompts, columns, advance)
    while len(table.values) < prompts and table.prompts < prompts + _SPARE_PROMPTS:
        if table.cost(table.prompts + 1, columns) > 0.9 * transport.remaining:
            break
        table.grow(table.prompts + 1, columns)
    return table


def _not_tried(comparison: Comparison | None) -> Iterator[str]:
    if comparison and comparison.on_ellipsoid is None:
        yield "ellipsoid: the model has no final norm, or its layer lacks full rank"
    yield "other layers: a model that was tuned with its last layer frozen, as LoRA usually is, matches as the same"
