"""Which rows and columns of a table of outputs can be used."""

import numpy as np

from holdback.geometry.arrays import Indices
from holdback.stats import Floats


def finite_part(vectors: Floats) -> tuple[Indices, Indices]:
    """Rows and columns with no NaN or infinity between them. A bad entry costs its row or its column."""
    bad = ~np.isfinite(vectors)
    rows, columns = np.ones(len(bad), bool), np.ones(bad.shape[1], bool)
    in_row, in_column = bad.sum(1), bad.sum(0)
    while in_row.any():
        row, column = in_row.argmax(), in_column.argmax()
        if in_row[row] / columns.sum() >= in_column[column] / rows.sum():
            in_column -= bad[row] & columns
            rows[row], in_row[row] = False, 0
        else:
            in_row -= bad[:, column] & rows
            columns[column], in_column[column] = False, 0
    return np.flatnonzero(rows), np.flatnonzero(columns)


def first_occurrences(vectors: Floats) -> Indices:
    first: dict[bytes, int] = {}
    for index, row in enumerate(vectors):
        first.setdefault(row.tobytes(), index)
    return np.fromiter(first.values(), np.intp)


def shared(coordinates: Floats) -> Indices:
    """The points that do not hold up a direction on their own, as a misread entry does."""
    spare = 1 - np.square(coordinates).sum(1) - 1 / len(coordinates)
    return np.flatnonzero(spare > 0.02 * np.median(spare))
