"""Judging a fitted form on samples that it never saw. A fit to too few has no residual, and is wrong."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import solve_triangular

from holdback.auditing.geometry.alignment import align_orthogonal
from holdback.auditing.geometry.arrays import AnyFloats, root_mean_square
from holdback.auditing.geometry.equations import Equations, Frame
from holdback.core.stats import Floats


@dataclass(frozen=True)
class HeldOut:
    rows: Floats
    targets: Floats
    backward: Floats
    """From the whitened coordinates to those of the samples."""

    def residual(self, form: Floats) -> float:
        """The RMS miss, as a share of that of random points with the same spread. About 1 is no fit at all."""
        return root_mean_square(self._misses(form)) * len(form) / max(2**0.5 * float(np.linalg.norm(form)), 1e-300)

    def axes(self, form: Floats) -> Floats | None:
        """The map from the unit sphere onto the ellipsoid, or None if the form is not that of an ellipsoid."""
        try:
            factor = np.linalg.cholesky(form[:-1, :-1])
        except np.linalg.LinAlgError:
            return None
        offset = solve_triangular(factor, form[:-1, -1], lower=True)
        axes: Floats = solve_triangular(factor, self.backward, lower=True).T * np.sqrt(1 + offset @ offset)
        return axes

    def estimated_error(self, form: Floats, nearby: Floats) -> float | None:
        """The layer's relative error, if what is still wrong with `form` is like its difference from `nearby`."""
        axes, others = self.axes(form), self.axes(nearby)
        if axes is None or others is None:
            return None
        misses, moved = self._misses(form), align_orthogonal(others, axes).relative
        change = root_mean_square(misses - self._misses(nearby))
        return moved * root_mean_square(misses) / change if change else moved

    def _misses(self, form: Floats) -> Floats:
        misses: Floats = (self.rows @ form * self.rows).sum(1) - self.targets
        return misses


_SKETCH, _SAME_SKETCH = 32, 0.995
"""Rows are near copies if the cosine of that many of their weakest coordinates reaches this."""


class Unseen:
    """The held-out samples, less those that the fit does see because they are near copies of its own."""

    def __init__(self, frame: Frame, coordinates: AnyFloats) -> None:
        self._frame = frame
        self._rows, self._targets = frame.equations(coordinates, torch.float64)
        self._fresh = torch.ones(len(self._rows), dtype=torch.bool, device=self._rows.device)

    def watching(self, equations: Iterable[Equations]) -> Iterator[Equations]:
        own = self._sketch(self._rows)
        for rows, targets in equations:
            for some in rows.split(2048):
                self._fresh &= (own @ self._sketch(some).T).amax(1) < _SAME_SKETCH
            yield rows, targets

    @property
    def mostly_copies(self) -> bool:
        return bool(2 * self._fresh.sum() < len(self._fresh))

    def judge(self) -> HeldOut:
        rows, targets = (tensor[self._fresh].cpu().numpy() for tensor in (self._rows, self._targets))
        return HeldOut(rows, targets, self._frame.backward())

    @staticmethod
    def _sketch(rows: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(rows[:, :_SKETCH].float(), dim=1)
