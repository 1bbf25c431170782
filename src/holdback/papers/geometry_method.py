"""The paper's attack as it gives it: raw logits, the largest ratio, a centred ellipsoid, and its polar space."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from holdback.geometry.direct import DirectFit, solve_direct
from holdback.geometry.spectrum import largest_ratio
from holdback.stats import Floats

SAMPLES, SPECTRUM_SAMPLES = 3000, 192


@dataclass(frozen=True)
class LinearSpan:
    values: Floats
    rank: int
    gap: float
    basis: Floats


def span_of(logits: Floats) -> LinearSpan:
    """From the first few rows, which is all that exact logits need."""
    _, values, right = np.linalg.svd(logits[:SPECTRUM_SAMPLES], full_matrices=False)
    return _span(values, right.T)


def noisy_span_of(logits: Floats) -> LinearSpan:
    """From every row. The Gram matrix is quicker, and the noise is far above the digits that it loses."""
    squares, vectors = np.linalg.eigh(logits.T @ logits)
    return _span(np.sqrt(squares[::-1]), vectors[:, ::-1])


def fit_quadric(logits: Floats, span: LinearSpan) -> DirectFit:
    return solve_direct(logits @ span.basis, np.ones(len(logits)), zero_corner=False)


def layer_from(span: LinearSpan, fit: DirectFit) -> Floats:
    """U M⁻¹, where A = MᵀM."""
    assert fit.form is not None
    layer: Floats = span.basis @ np.linalg.inv(np.linalg.cholesky(fit.form).T)
    return layer


def _span(values: Floats, vectors: Floats) -> LinearSpan:
    rank, gap = largest_ratio(values)
    return LinearSpan(values, rank, gap, vectors[:, :rank])


def polar_cosine(
    form: Floats, surface: Callable[[Floats], Floats], start: Floats, direction: Floats, step: float = 1e-6
) -> float:
    """The cosine between the polar normal A·x and a tangent that is found without A, by a forward difference.

    `surface` takes an input to its point x, in coordinates that are centred on the ellipsoid xᵀAx = 1.
    """
    point = surface(start)
    tangent, normal = surface(start + step * direction) - point, form @ point
    return float(abs(normal @ tangent) / (np.linalg.norm(normal) * np.linalg.norm(tangent)))
