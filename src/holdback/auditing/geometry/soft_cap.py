"""Undoing cap · tanh(z / cap), which bends the outputs out of their subspace.

Log-probabilities also hide where each row sits under the tanh. So the cap and an offset for every row are
fitted together, by Gauss-Newton steps on what is left outside a low-rank fit.
"""

from dataclasses import dataclass

import numpy as np

from holdback.auditing.geometry.arrays import centred, svd
from holdback.core.stats import Floats

_INSIDE = 1 - 1e-7
_MOST_STEPS = 40


def uncapped(values: Floats, cap: float) -> Floats:
    straight: Floats = cap * np.arctanh(np.clip(values / cap, -_INSIDE, _INSIDE))
    return straight


@dataclass(frozen=True)
class CapFit:
    cap: float
    offsets: Floats
    """[rows, 1]: added to the outputs, these give the capped logits."""
    straight: Floats
    left: Floats
    right: Floats
    residual: float


def fit_soft_cap(vectors: Floats, rank: int, *, logits: bool, device: str = "cpu") -> CapFit:
    """`rank` may be too high. Whether there is a cap at all is for the caller to judge from the result."""
    offsets = np.zeros((len(vectors), 1)) if logits else _midway(vectors)
    least_cap = float(np.abs(vectors + offsets).max()) / _INSIDE

    def at(cap: float, offsets: Floats) -> CapFit:
        cap = max(cap, least_cap)
        offsets = offsets if logits else _feasible(vectors, offsets, cap)
        straight = uncapped(vectors + offsets, cap)
        left, values, right = svd(centred(centred(straight, 0), 1), device)
        return CapFit(cap, offsets, straight, left[:, :rank], right[:, :rank], float(np.linalg.norm(values[rank:])))

    fit, slow_steps = at(1.5 * least_cap, offsets), 0
    for _ in range(_MOST_STEPS):
        log_step, offset_steps = _gauss_newton(vectors, fit, logits)
        trials = (at(fit.cap * np.exp(share * log_step), fit.offsets + share * offset_steps) for share in (1, 0.4, 0.1))
        better = next((trial for trial in trials if trial.residual < fit.residual), fit)
        slow_steps = slow_steps + 1 if better.residual > 0.97 * fit.residual else 0
        if better is fit or slow_steps == 3:
            return better
        fit = better
    return fit


def row_offsets(vectors: Floats, cap: float, basis: Floats, mean: Floats) -> Floats:
    """The offsets of new rows, once the cap and the subspace are known."""

    def outside(values: Floats) -> Floats:
        return values - values @ basis @ basis.T

    offsets = _midway(vectors)
    for _ in range(_MOST_STEPS):
        straight = uncapped(vectors + offsets, cap)
        misses, slopes = centred(straight, 1) - mean, outside(centred(np.cosh(straight / cap) ** 2, 1))
        steps = -(misses * slopes).sum(1, keepdims=True) / np.square(slopes).sum(1, keepdims=True)
        moved = _feasible(vectors, offsets + np.clip(steps, -cap / 8, cap / 8), cap)
        if np.abs(moved - offsets).max() < 1e-7 * cap:
            return moved
        offsets = moved
    return offsets


def _gauss_newton(vectors: Floats, fit: CapFit, logits: bool) -> tuple[float, Floats]:
    def across(values: Floats) -> Floats:
        return centred(values, 1) - values @ fit.right @ fit.right.T

    beside = np.eye(len(vectors)) - 1 / len(vectors) - fit.left @ fit.left.T
    slopes = np.cosh(fit.straight / fit.cap) ** 2
    misses, by_cap = beside @ across(fit.straight), beside @ across(fit.straight - slopes * (vectors + fit.offsets))
    if logits:
        return float(np.clip(-(by_cap * misses).sum() / np.square(by_cap).sum(), -0.5, 0.5)), fit.offsets * 0
    mixed = (slopes * by_cap).sum(1, keepdims=True)
    normal = np.block([[beside * (across(slopes) @ slopes.T), mixed], [mixed.T, np.square(by_cap).sum()]])
    normal[np.diag_indices_from(normal)] *= 1 + 1e-6
    steps = -np.linalg.solve(normal, np.append((slopes * misses).sum(1), (by_cap * misses).sum()))
    return float(np.clip(steps[-1], -0.5, 0.5)), np.clip(steps[:-1, None], -fit.cap / 4, fit.cap / 4)


def _midway(vectors: Floats) -> Floats:
    offsets: Floats = -(vectors.max(1, keepdims=True) + vectors.min(1, keepdims=True)) / 2
    return offsets


def _feasible(vectors: Floats, offsets: Floats, cap: float) -> Floats:
    reach = cap * _INSIDE
    return np.clip(offsets, -reach - vectors.min(1, keepdims=True), reach - vectors.max(1, keepdims=True))
