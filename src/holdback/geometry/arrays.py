"""The array types, and the one decomposition that is worth a GPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from holdback.stats import Floats

Indices = NDArray[np.intp]
AnyFloats = NDArray[np.floating[Any]]


def svd(matrix: Floats, device: str = "cpu") -> tuple[Floats, Floats, Floats]:
    """The thin decomposition, with the singular vectors of both sides as columns."""
    if not device.startswith("cuda"):
        left, values, right = np.linalg.svd(matrix, full_matrices=False)
        return left, values, right.T
    import torch

    # The default driver is iterative, and blurs the small values that the gap is read from.
    parts = torch.linalg.svd(torch.from_numpy(matrix).to(device), full_matrices=False, driver="gesvd")
    left, values, right = (part.cpu().numpy() for part in parts)
    return left, values, right.T


def centred(matrix: Floats, axis: int) -> Floats:
    result: Floats = matrix - matrix.mean(axis, keepdims=True)
    return result


def root_mean_square(matrix: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(matrix))))
