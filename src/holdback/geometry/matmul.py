"""The two matrix products that the solver's time goes on.

A form S is kept as its half H, with S = H + Hᵀ. On a CPU, H is triangular, which halves the arithmetic of both.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from scipy.linalg import blas


def evaluate(half: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """diag(Y S Yᵀ): the design matrix times the form, without the design matrix."""
    if not rows.is_cpu:
        return 2 * (rows @ half).mul_(rows).sum(1)
    # BLAS reads by columns, so it takes the transposes without a copy.
    mapped = blas.strmm(2.0, half.numpy().T, rows.numpy().T)
    return torch.from_numpy(mapped.T).mul_(rows).sum(1)


def weighted_outer(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The half of Yᵀ diag(w) Y: the design matrix's transpose times the weights."""
    if not rows.is_cpu:
        return rows.T @ (rows * (weights[:, None] / 2))
    # The symmetric product cannot take weights, but it can take their roots, one sign at a time.
    order, negative = weights.argsort(), int((weights < 0).sum())
    scaled = rows.index_select(0, order).mul_(weights[order].abs_().sqrt_()[:, None]).numpy()
    half = torch.zeros(rows.shape[1], rows.shape[1])
    for sign, part in ((-1.0, scaled[:negative]), (1.0, scaled[negative:])):
        if len(part):
            blas.ssyrk(sign, part.T, beta=1.0, c=half.numpy().T, overwrite_c=True)
    half.diagonal().mul_(0.5)
    return half


@contextmanager
def threads_left_to_blas() -> Iterator[None]:
    """torch's idle threads spin, and would take the cores from those of SciPy's BLAS."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
