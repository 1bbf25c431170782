"""Where a spectrum drops from signal to noise.

The largest ratio of neighbouring singular values is not enough: a repeated row, one very strong direction
or too few samples each give a larger one in the wrong place.
"""

from dataclasses import dataclass

import numpy as np

from holdback.geometry.arrays import AnyFloats
from holdback.stats import Floats

LEAST_RATIO = 2.0
LEAST_RANK = 4
LEAST_TAIL = 8
CLEAR_RATIO = 10.0
_LARGEST_UNEXPLAINED_NATS = 0.25
_SAME_DIRECTION = 0.9


@dataclass(frozen=True)
class Gap:
    rank: int
    ratio: float
    residual: float
    """The RMS of what lies outside the subspace, per entry."""


def largest_ratio(values: AnyFloats) -> tuple[int, float]:
    """The paper's rule, with no safeguard: how many values precede the largest drop, and that drop."""
    ratios = _ratios(values)
    return int(ratios.argmax()) + 1, float(ratios.max())


def find_gap(left: Floats, values: Floats, right: Floats, *, noise: float, floor: float) -> Gap | None:
    """The gap below which there is only noise, or None. Values under `floor` are float64's own rounding."""
    ratios, tail_squares = _ratios(values), np.cumsum(values[::-1] ** 2)[::-1]
    gaps = []
    for rank in map(int, np.flatnonzero(ratios >= LEAST_RATIO) + 1):
        tail = max(LEAST_TAIL, rank // 16)
        if rank < LEAST_RANK or len(values) < rank + tail or values[rank - 1] <= floor:
            continue
        residual = float(np.sqrt(tail_squares[rank] / ((len(left) - 1 - rank) * (len(right) - 1 - rank))))
        if residual > max(_LARGEST_UNEXPLAINED_NATS, 3 * noise):
            continue
        # Near copies of r + 1 rows have rank r, whatever the width.
        if min(_distinct(left[:, :rank]), _distinct(right[:, :rank])) >= rank + tail / 2:
            gaps.append(Gap(rank, float(ratios[rank - 1]), residual))
    return _choose(gaps)


def _choose(gaps: list[Gap]) -> Gap | None:
    """The last of the clear ones: GPT-2's weakest directions fall away in several steps before the noise."""
    if not gaps:
        return None
    least = min(CLEAR_RATIO, max(gap.ratio for gap in gaps) / 2)
    clear = [gap for gap in gaps if gap.ratio >= least]
    last = clear[-1]
    # Rounding lifts LayerNorm's states just off their hyperplane, which adds one faint direction.
    if len(clear) > 1 and (before := clear[-2]).rank == last.rank - 1 and before.rank % 2:
        return before if before.ratio > min(last.ratio, 100) else last
    return last


def _ratios(values: AnyFloats) -> AnyFloats:
    positive = np.maximum(values, max(float(values[0]) * 1e-20, 1e-300))
    return positive[:-1] / positive[1:]


def _distinct(coordinates: Floats) -> float:
    """How many different points there are, in coordinates where every direction counts the same."""
    points = np.column_stack([coordinates, np.full(len(coordinates), len(coordinates) ** -0.5)]).astype(np.float32)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    chunks = np.array_split(points, len(points) // 1024 + 1)
    return float(sum((1 / (chunk @ points.T > _SAME_DIRECTION).sum(1)).sum() for chunk in chunks))
