"""The dimension of the surface that the hidden states lie on, which can be far below that of their span."""

import numpy as np

from holdback.geometry.arrays import centred
from holdback.geometry.spectrum import largest_ratio
from holdback.results.recovery import IntrinsicDimension
from holdback.stats import Floats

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
