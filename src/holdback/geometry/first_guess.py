"""A start for the iterative solver, from the few unknowns that hold most of a trained model's form.

Along the outputs' principal axes the form is nearly diagonal, but for the strongest of them. Those entries are
also the ones that iteration is slowest to find.
"""

import math

import torch

from holdback.geometry.arrays import AnyFloats
from holdback.geometry.whitening import Frame


def first_guess(frame: Frame, sample: AnyFloats) -> torch.Tensor:
    """The least-squares form over those entries, as its lower half."""
    rows, targets = frame.equations(sample, torch.float32)
    width = rows.shape[1]
    first, second = torch.tril_indices(width, width, device=rows.device)[:, :-1]
    chosen = (first == second) | (first == width - 1) | (second >= width - 1 - math.isqrt(2 * width))
    first, second = first[chosen], second[chosen]
    columns = rows.T.contiguous()
    design = columns[first] * columns[second]
    normal = (design @ design.T).double()
    normal.diagonal().mul_(1 + 1e-5)
    half = rows.new_zeros(width, width)
    half[first, second] = torch.linalg.solve(normal, (design @ targets).double()).float() / 2
    return half
