"""How many outputs, and how much arithmetic, each step needs."""

_SAMPLES_PER_UNKNOWN = 3
_USUAL_PASSES = 50
HELD_OUT = 512
"""Vectors that the ellipsoid is judged on and never fitted to, or a tenth of them if that is fewer."""


def linear_size(rank: int) -> int:
    """Rows, and token columns, that give the subspace accurately. The gap shows from about 1.1 × rank + 10."""
    return 2 * rank + 16


def unknowns(rank: int) -> int:
    """The free numbers of an ellipsoid whose centre is not known."""
    return rank * (rank + 3) // 2


def rotation_samples(rank: int) -> int:
    return _SAMPLES_PER_UNKNOWN * unknowns(rank) + HELD_OUT


def solver_operations(rank: int) -> int:
    """For a trained model. The toy needs a tenth of the passes."""
    return _USUAL_PASSES * rotation_samples(rank) * 2 * (rank + 1) ** 2
