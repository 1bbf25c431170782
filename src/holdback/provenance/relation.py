"""From where the vectors lie to same, related or different."""

import statistics
from collections.abc import Sequence

from holdback.results.match import RELATED_DISTANCE, Comparison, Placement, Relation

_SAME_DISTANCE = 5e-4
"""Above what rounding the layer to float16 gives."""
_RADIUS_TOLERANCE = 0.02
"""A norm's epsilon, and activations in half precision or 8 bits, move the radius by less."""
_TINY = 1e-12


def compare(placements: Sequence[Placement], error: float, channel: str, route: str) -> Comparison:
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
