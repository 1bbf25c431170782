"""Where a spectrum drops from signal to noise, and the dimension of the surface that the hidden states lie on.

The largest ratio of neighbouring singular values is not enough: a repeated row, one very strong direction
or too few samples each give a larger one in the wrong place.
"""

from dataclasses import dataclass

import numpy as np

from holdback.auditing.geometry.arrays import AnyFloats, centred
from holdback.auditing.result import IntrinsicDimension
from holdback.core.stats import Floats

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


NEIGHBOURS, ANCHORS = 200, 40
_MOST_POINTS = 4096


def intrinsic_dimension(coordinates: Floats, seed: int = 0) -> IntrinsicDimension:
    """Local PCA, believed only where its anchors agree with each other and with TwoNN.

    With too few samples a neighbourhood is not local, and local PCA returns its rank whatever the surface.
    """
    points = np.unique(coordinates[:_MOST_POINTS], axis=0)
    if len(points) <= NEIGHBOURS:
        return IntrinsicDimension(
            status="too few samples", samples=len(points), local_pca=None, two_nearest=None, bottleneck=None
        )
    estimates, second = local_pca(points, seed), two_nearest(points)
    median = int(np.median(estimates))
    # TwoNN reads the lower the more dimensions there are: 6 or 7 for 8, and 36 to 40 for 63.
    least, most = median**0.85, 1.25 * median + 0.5
    agreed = np.mean(np.abs(np.array(estimates) - median) <= 1) >= 0.6 and least <= second <= most
    return IntrinsicDimension(
        status="measured" if agreed else "too few samples",
        samples=len(points),
        local_pca=median if agreed else None,
        two_nearest=second,
        bottleneck=max(0, points.shape[1] - 1 - median) if agreed else None,
    )


def local_pca(points: Floats, seed: int) -> list[int]:
    """For each anchor, where the spectrum of its neighbourhood drops most."""
    anchors = np.random.default_rng(seed).choice(len(points), ANCHORS, replace=False)
    nearest = np.argsort(_squared_distances(points[anchors], points), axis=1)[:, :NEIGHBOURS]
    spectra = (np.linalg.svd(centred(points[indices], 0), compute_uv=False) for indices in nearest)
    return [largest_ratio(values[: NEIGHBOURS - 1])[0] for values in spectra]


def two_nearest(points: Floats) -> float:
    """TwoNN, from the ratio of each point's two nearest distances. The highest tenth of the ratios is dropped."""
    distances = _squared_distances(points, points)
    np.fill_diagonal(distances, np.inf)
    nearest = np.maximum(np.partition(distances, 1, axis=1)[:, :2], 1e-300)
    ratios = np.sort(np.log(nearest[:, 1] / nearest[:, 0]) / 2)[: len(points) * 9 // 10]
    survival = -np.log1p(-np.arange(1, len(ratios) + 1) / len(points))
    return float(ratios @ survival) / max(float(ratios @ ratios), 1e-300)


def _squared_distances(some: Floats, others: Floats) -> Floats:
    distances: Floats = np.square(some).sum(1)[:, None] - 2 * some @ others.T + np.square(others).sum(1)
    return distances
