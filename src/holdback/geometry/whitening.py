"""Coordinates in which the ellipsoid's equations are as well conditioned as a linear map can make them."""

from dataclasses import dataclass

import numpy as np
import torch

from holdback.geometry.arrays import AnyFloats
from holdback.model.matmul import matmul
from holdback.stats import Floats

SAMPLES_PER_DIMENSION = 20
_TYLER_ROUNDS = 4

Equations = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Frame:
    """u = (x − origin) · forward."""

    origin: torch.Tensor
    forward: torch.Tensor

    def equations(self, coordinates: AnyFloats, dtype: torch.dtype) -> Equations:
        """Unit rows y along (u, 1), and the targets t for which the form S must give yᵀSy = t."""
        points = torch.tensor(coordinates).to(self.origin.device, dtype) - self.origin.to(dtype)
        rows = torch.nn.functional.pad(matmul(points, self.forward.T.to(dtype)), (0, 1), value=1.0)
        targets = 1 / rows.square().sum(1)
        return rows * targets.sqrt()[:, None], targets

    def backward(self) -> Floats:
        return np.linalg.inv(self.forward.cpu().numpy()).astype(np.float64)


def whiten(sample: AnyFloats, device: torch.device) -> Frame | None:
    """Radial isotropic position, by Tyler's estimator, along the sample's principal axes with the strongest last.

    None if the sample does not fill its space.
    """
    points = torch.tensor(sample).to(device, torch.float64)
    origin = points.mean(0)
    points -= origin
    forward = torch.diag(1 / points.std(0))
    points = points @ forward
    for _ in range(_TYLER_ROUNDS + 1):
        directions = torch.nn.functional.normalize(points, dim=1)
        factor, failed = torch.linalg.cholesky_ex(directions.T @ directions * (points.shape[1] / len(points)))
        if failed or not torch.isfinite(factor).all():
            return None
        points = torch.linalg.solve_triangular(factor.T, points, upper=True, left=False)
        forward = torch.linalg.solve_triangular(factor.T, forward, upper=True, left=False)
    # Singular values, as their squares would lose the strongest axes of a very uneven sample.
    forward = forward @ torch.linalg.svd(forward)[2].T
    return Frame(origin, forward / points.square().mean(1).median().sqrt())
