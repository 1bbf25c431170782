"""Whether a server's output vectors come from the owner's last layer: same, related or different.

Each vector is tested for its distance from the subspace of the owner's logits, and for its radius on the final norm's
ellipsoid. The limits widen with the rounding of the server's values.
"""

import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from holdback.auditing.geometry.alignment import visible_layer
from holdback.auditing.geometry.arrays import centred, svd
from holdback.auditing.geometry.costs import linear_size
from holdback.auditing.geometry.soft_cap import row_offsets, uncapped
from holdback.auditing.served import ServedLayer
from holdback.auditing.server.channels import Channel
from holdback.auditing.server.logit_matrix import LogitMatrix
from holdback.auditing.server.session import Server
from holdback.auditing.server.survey import Survey
from holdback.core.progress import Progress
from holdback.core.stats import Floats
from holdback.dialects.replies import Stopped
from holdback.trace.match.result import RELATED_DISTANCE, Comparison, Placement, Relation
from holdback.trace.options import MatchOptions

SPARE_TOKENS = 16
"""Any values fit as many tokens as the layer is wide. Only those beyond test it."""
_SPARE_PROMPTS = 8
_NO_VECTORS = "Match against an address that gives them, such as the server behind your guard."
_SAME_DISTANCE = 5e-4
"""Above what rounding the layer to float16 gives."""
_RADIUS_TOLERANCE = 0.02
"""A norm's epsilon, and activations in half precision or 8 bits, move the radius by less."""
_TINY = 1e-12


def compare_with_server(layer: ServedLayer, server: Server, options: MatchOptions, progress: Progress) -> Comparison:
    """Raises `Stopped` where the server gives no vectors."""
    survey = Survey(server)
    survey.run(options.server, progress, first_only=True)
    if not survey.cheapest():
        survey.run_spare(progress)
    channel = survey.cheapest()
    if not (channel and channel.extractor):
        if unanswered := next((each for each in survey.channels if each.open is None), None):
            raise Stopped(f"A probe of {unanswered.route} was {unanswered.evidence}", "Check the server.")
        if not survey.routes:
            raise Stopped("No route answered an ordinary request", "Check the address, --served-model and the key.")
        raise Stopped("The server gives no chosen token's log-probability", _NO_VECTORS)
    matrix = _read(layer, channel, survey, options, progress)
    placements = list(place(layer, matrix.tokens, matrix.values))
    if not placements:
        needed = layer.width + SPARE_TOKENS
        raise Stopped(f"No prompt gave values for {needed:,} of the model's tokens, which the test needs", _NO_VECTORS)
    return _summarise(placements, matrix.error, channel.name, channel.route)


def _read(
    layer: ServedLayer, channel: Channel, survey: Survey, options: MatchOptions, progress: Progress
) -> LogitMatrix:
    assert channel.extractor
    transport, noise = survey.server.client.transport, survey.noise_of(channel)
    if channel.top_k and not channel.top_k.whole:
        # Each vector is placed on its own, so the lists need share no token.
        channel.extractor.batch = layer.size
        matrix, widths = LogitMatrix(channel.extractor, noise, range(layer.size)), [layer.size]
    else:
        matrix, widths = (
            LogitMatrix(channel.extractor, noise),
            [linear_size(layer.width), layer.width + 2 * SPARE_TOKENS],
        )
    plans = ((prompts, columns) for prompts in range(options.vectors, 0, -1) for columns in widths)
    affordable = next((plan for plan in plans if matrix.cost(*plan) <= 0.9 * transport.remaining), None)
    if affordable is None:
        needed = transport.spent + round(1.2 * matrix.cost(1, widths[-1]))
        raise Stopped(f"One vector through {channel.name} takes about {needed:,} requests in all", "Raise --budget.")
    prompts, columns = affordable
    with progress.bar(f"Reading {prompts} vectors through {channel.name}", prompts) as advance:
        matrix.grow(prompts, columns, advance)
    while len(matrix.values) < prompts and matrix.prompts < prompts + _SPARE_PROMPTS:
        if matrix.cost(matrix.prompts + 1, columns) > 0.9 * transport.remaining:
            break
        matrix.grow(matrix.prompts + 1, columns)
    return matrix


def place(layer: ServedLayer, tokens: Sequence[int], vectors: Floats) -> Iterator[Placement]:
    """`vectors` is [prompts, tokens], with NaN where unknown. One with too few values is left out."""
    ids = np.array(tokens, int)
    groups: dict[tuple[int, ...], list[Floats]] = {}
    for vector in vectors:
        usable = np.flatnonzero(np.isfinite(vector) & (ids >= 0) & (ids < layer.size))[: linear_size(layer.width)]
        if len(usable) >= layer.width + SPARE_TOKENS and np.ptp(vector[usable]) > 0:
            groups.setdefault(tuple(ids[usable].tolist()), []).append(vector[usable])
    for shared, rows in groups.items():
        yield from _place(layer, shared, np.array(rows))


def _place(layer: ServedLayer, tokens: Sequence[int], vectors: Floats) -> Iterator[Placement]:
    rows = layer.rows(tokens)
    constant = np.zeros(len(tokens)) if layer.shift is None else rows @ layer.shift
    constant = centred(constant if layer.bias is None else constant + layer.bias[list(tokens)], 0)
    basis, scales, _ = svd(visible_layer(rows, gain=layer.gain, norm=layer.norm))
    rank = int((scales > 1e-9 * scales[0]).sum())
    basis, scales = basis[:, :rank], scales[:rank]
    if layer.cap:
        vectors = uncapped(vectors + row_offsets(vectors, layer.cap, basis, constant), layer.cap)
    # A LayerNorm takes out the mean, and with it one dimension.
    full_rank = layer.width - 1 if layer.norm == "layer" else layer.width
    has_ellipsoid = layer.norm is not None and rank == full_rank
    for vector in centred(vectors, 1):
        inside = (vector - constant) @ basis
        error = float(np.linalg.norm(vector - constant - basis @ inside)) / (len(tokens) - 1 - rank) ** 0.5
        radius, stderr = _radius(inside / scales, error / scales, layer.width) if has_ellipsoid else (None, None)
        spread = float(vector.std())
        yield Placement(tokens=len(tokens), spread=spread, distance=error / spread, radius=radius, radius_stderr=stderr)


def _radius(state: Floats, errors: Floats, width: int) -> tuple[float, float]:
    """The RMS of a normalised state, less what the errors of its coordinates add, and its standard error."""
    square = (np.square(state).sum() - np.square(errors).sum()) / width
    variance = (4 * np.square(state * errors).sum() + 2 * (errors**4).sum()) / width**2
    radius = float(np.sqrt(max(square, 0)))
    return radius, float(np.sqrt(variance)) / (2 * max(radius, 1))


def _summarise(placements: Sequence[Placement], error: float, channel: str, route: str) -> Comparison:
    """`error` is the RMS error of one value as it was read, in nats."""
    radii = [each.radius for each in placements if each.radius is not None]
    miss = _radius_miss(placements)
    unexplained = 2 * error / statistics.median(each.spread for each in placements)
    return Comparison(
        channel=channel,
        route=route,
        placements=tuple(placements),
        distance=statistics.median(each.distance for each in placements),
        radius=statistics.median(radii) if radii else None,
        on_ellipsoid=None if miss is None else miss <= 1,
        same_distance=_SAME_DISTANCE + unexplained,
        related_distance=RELATED_DISTANCE + unexplained,
    )


def relate(found: Comparison) -> tuple[Relation, float] | None:
    """The relation and its margin. None where the values are too coarse to tell a copy from another model."""
    distance, miss = max(found.distance, _TINY), _radius_miss(found.placements)
    if distance > found.related_distance:
        return "different", distance / found.related_distance
    if found.same_distance > RELATED_DISTANCE:
        return None
    misfit = max(distance / found.same_distance, miss or 0)
    if misfit <= 1:
        return "same", 1 / misfit
    return "related", min(misfit, found.related_distance / distance)


def _radius_miss(placements: Sequence[Placement]) -> float | None:
    """How far the vectors lie off the ellipsoid, where 1 is the most that is allowed."""
    misses = [
        abs(each.radius - 1) / (_RADIUS_TOLERANCE + 3 * (each.radius_stderr or 0))
        for each in placements
        if each.radius is not None
    ]
    return statistics.median(misses) if misses else None
