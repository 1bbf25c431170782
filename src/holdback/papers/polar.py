"""The polar space of a point of the ellipsoid, which the paper shows is the tangent space there."""

from collections.abc import Callable

import numpy as np

from holdback.stats import Floats


def polar_cosine(
    form: Floats, surface: Callable[[Floats], Floats], start: Floats, direction: Floats, step: float = 1e-6
) -> float:
    """The cosine between the polar normal A·x and a tangent that is found without A, by a forward difference.

    `surface` takes an input to its point x, in coordinates that are centred on the ellipsoid xᵀAx = 1.
    """
    point = surface(start)
    tangent, normal = surface(start + step * direction) - point, form @ point
    return float(abs(normal @ tangent) / (np.linalg.norm(normal) * np.linalg.norm(tangent)))
