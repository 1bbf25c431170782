"""The two matrix products that the solver's time goes on.

A form S is kept as its half H, with S = H + Hᵀ. On a CPU, H is triangular, which halves the arithmetic of both.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from scipy.linalg import blas

from holdback.model.options import has_native_bfloat16

_PANEL = 128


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


def has_fast_bfloat16(rows: torch.Tensor) -> bool:
    return rows.is_cpu and rows.shape[1] >= 2 * _PANEL and has_native_bfloat16(rows.device)


def evaluate_roughly(half: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`evaluate` on bfloat16. Its error is in proportion to the form, so it suits a small change to one."""
    total = torch.zeros(len(rows))
    for panel in _panels(len(half)):
        mapped = rows[:, panel.start :] @ half[panel.start :, panel]
        total += mapped.float().mul_(rows[:, panel]).sum(1)
    return total.mul_(2)


def weighted_outer_roughly(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`weighted_outer` of bfloat16 rows, in float32."""
    half, weighted = torch.zeros(rows.shape[1], rows.shape[1]), rows * weights.bfloat16()[:, None]
    for panel in _panels(len(half)):
        half[panel, : panel.stop] = weighted[:, panel].T @ rows[:, : panel.stop]
    half.tril_().diagonal().mul_(0.5)
    return half


def _panels(width: int) -> list[slice]:
    """There is no triangular product in bfloat16, but one panel at a time leaves most of the zeros out."""
    edges = [*range(0, width - _PANEL // 2, _PANEL), width]
    return [slice(*ends) for ends in itertools.pairwise(edges)]


@contextmanager
def threads_left_to_blas() -> Iterator[None]:
    """torch's idle threads spin, and would take the cores from those of SciPy's BLAS."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
