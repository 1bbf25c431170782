"""The ellipsoid by dense least squares: O(h⁶) time and O(h⁴) memory, so for small widths only."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_solve, lapack

from holdback.core.stats import Floats

_REFINEMENTS = 3


def design_matrix(rows: Floats) -> Floats:
    """Each row's products yᵢyⱼ for i ≤ j, scaled so that the unknowns' length is the form's Frobenius norm."""
    first, second = np.triu_indices(rows.shape[1])
    design = rows[:, first]
    design *= rows[:, second]
    design *= np.where(first == second, 1, 2**0.5)
    return design


def form_of(unknowns: Floats, width: int) -> Floats:
    """The symmetric matrix of a solution. If the last unknown was left out, the corner is zero."""
    upper = np.zeros((width, width))
    first, second = (indices[: len(unknowns)] for indices in np.triu_indices(width))
    upper[first, second] = unknowns * np.where(first == second, 0.5, 0.5**0.5)
    return upper + upper.T


@dataclass(frozen=True)
class DirectFit:
    design_rank: int
    unknowns: int
    form: Floats | None = None
    """None unless the design matrix has full rank."""
    refit: Floats | None = None
    """The form again with the residuals' signs redrawn, which shows how much the noise moves it."""


def solve_direct(rows: Floats, targets: Floats, *, zero_corner: bool) -> DirectFit:
    """The symmetric S for which yᵀSy is nearest the target over all rows."""
    design = design_matrix(rows)[:, : -1 if zero_corner else None]
    normal = design.T @ design
    factor, order, rank, _ = lapack.dpstrf(normal, tol=1e-13 * normal.diagonal().max())
    if rank < len(normal):
        return DirectFit(int(rank), len(normal))

    def solve(wanted: Floats) -> Floats:
        # Refinement wins back the digits that the normal equations lose.
        solution = np.zeros(len(normal))
        for _ in range(_REFINEMENTS):
            solution[order - 1] += cho_solve((factor, False), (design.T @ (wanted - design @ solution))[order - 1])
        return solution

    solution = solve(targets)
    inflation = (len(rows) / max(1, len(rows) - len(normal))) ** 0.5
    redrawn = (targets - design @ solution) * inflation * np.random.default_rng(0).choice([-1, 1], len(rows))
    width = rows.shape[1]
    return DirectFit(int(rank), len(normal), form_of(solution, width), form_of(solution + solve(redrawn), width))
