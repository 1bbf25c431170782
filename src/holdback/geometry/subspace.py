"""The affine subspace in which a model's outputs lie."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from holdback.geometry.arrays import AnyFloats, Indices
from holdback.geometry.soft_cap import row_offsets, uncapped
from holdback.stats import Floats


@dataclass(frozen=True, kw_only=True)
class Subspace:
    """Wherever a method takes `vectors`, they have all the columns that the subspace was first given."""

    basis: Floats
    """[used columns, rank], orthonormal: the layer on those columns, up to a linear map."""
    mean: Floats
    columns: Indices
    logits: bool
    noise: float
    """The RMS of what lay outside, per entry."""
    tilts: Floats
    """The angle by which that noise is expected to have turned each column of the basis."""
    cap: float | None = None

    @property
    def rank(self) -> int:
        return int(self.basis.shape[1])

    def coordinates(self, vectors: AnyFloats) -> Floats:
        """The hidden states up to an affine map."""
        return self._deviations(vectors) @ self.basis

    def distances(self, vectors: AnyFloats) -> Floats:
        """How far each vector lies outside, as a share of its distance from the mean."""
        deviations = self._deviations(vectors)
        outside = deviations - deviations @ self.basis @ self.basis.T
        shares: Floats = np.linalg.norm(outside, axis=1) / np.linalg.norm(deviations, axis=1)
        return shares

    def levelled(self, vectors: AnyFloats) -> Callable[[AnyFloats], Floats]:
        """A function that makes any other columns of these same replies affine in the hidden state."""
        used, cap = np.asarray(vectors[:, self.columns], np.float64), self.cap
        offsets = row_offsets(used, cap, self.basis, self.mean) if cap and not self.logits else np.zeros((1, 1))

        def straight(values: AnyFloats) -> Floats:
            return uncapped(values + offsets, cap) if cap else np.asarray(values, np.float64)

        level = 0.0 if self.logits else straight(used).mean(1, keepdims=True)
        return lambda values: straight(values) - level

    def _deviations(self, vectors: AnyFloats) -> Floats:
        return self.levelled(vectors)(vectors[:, self.columns]) - self.mean
