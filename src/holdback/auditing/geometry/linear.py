"""The subspace in which outputs lie, and from it the width, the kind of norm, and the last layer up to a linear map."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from holdback.auditing.geometry.arrays import AnyFloats, Indices, centred, svd
from holdback.auditing.geometry.soft_cap import fit_soft_cap, row_offsets, uncapped
from holdback.auditing.geometry.spectrum import LEAST_RANK, LEAST_TAIL, Gap, find_gap
from holdback.auditing.result import Norm, SpanStatus
from holdback.core.stats import Floats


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


LEAST_SIZE = LEAST_RANK + LEAST_TAIL + 1


@dataclass(frozen=True, kw_only=True)
class LinearRecovery:
    status: SpanStatus
    rows: Indices
    columns: Indices
    """With `rows`, what was left once repeats, values that are not finite and lone outliers were dropped."""
    spectrum: Floats
    gap: Gap | None = None
    subspace: Subspace | None = None

    @property
    def rank(self) -> int | None:
        """The dimension of the outputs about their mean: h after RMSNorm, and h − 1 after LayerNorm."""
        return self.gap.rank if self.gap else None

    @property
    def hidden_size(self) -> int | None:
        """Takes the width to be even: outputs cannot tell LayerNorm at h from RMSNorm at h − 1 with a bias."""
        return self.gap.rank + self.gap.rank % 2 if self.gap else None

    @property
    def norm(self) -> Norm | None:
        """Takes there to be a final norm, which only the ellipsoid can confirm."""
        if self.gap is None:
            return None
        return "layer" if self.gap.rank % 2 else "rms"


def recover_linear(
    vectors: AnyFloats, *, noise: float = 0.0, logits: bool = False, device: str = "cpu"
) -> LinearRecovery:
    """Find the subspace of `vectors`, which is [prompts, tokens] in nats, with NaN where a value is unknown.

    Each row may be off by a number of its own, unless `logits` says that none is. `noise` is the RMS error
    of an entry; it matters only above about 0.1, where noise could not otherwise be told from signal.
    """
    table = np.asarray(vectors, np.float64)
    rows, columns = finite_part(table)
    if min(len(rows), len(columns)) < LEAST_SIZE <= min(table.shape):
        return LinearRecovery(status="not finite", rows=rows, columns=columns, spectrum=np.empty(0))
    rows = rows[first_occurrences(table[np.ix_(rows, columns)])]
    return _recover(table, rows, columns, noise, logits, device, retries=3)


def _recover(
    table: Floats, rows: Indices, columns: Indices, noise: float, logits: bool, device: str, *, retries: int
) -> LinearRecovery:
    found = LinearRecovery(status="no gap", rows=rows, columns=columns, spectrum=np.empty(0))
    if min(len(rows), len(columns)) < LEAST_SIZE:
        return replace(found, status="too few rows" if len(rows) < LEAST_SIZE else "too few columns")
    used = table[np.ix_(rows, columns)]
    floor = 1e-14 * float(np.linalg.norm(used))
    used = used if logits else centred(used, 1)
    left, values, right = svd(centred(used, 0), device)
    # Centring uses up the last one.
    found = replace(found, spectrum=values[:-1])
    gap = find_gap(left, found.spectrum, right, noise=noise, floor=floor)
    if gap is None:
        return found
    kept_rows, kept_columns = shared(left[:, : gap.rank]), shared(right[:, : gap.rank])
    if retries and (len(kept_rows) < len(rows) or len(kept_columns) < len(columns)):
        # One misread entry isolates both its row and its column, and the row is the cheaper to lose.
        if len(kept_rows) < len(rows):
            return _recover(table, rows[kept_rows], columns, noise, logits, device, retries=retries - 1)
        return _recover(table, rows, columns[kept_columns], noise, logits, device, retries=retries - 1)
    subspace = Subspace(
        basis=right[:, : gap.rank].copy(),
        mean=used.mean(0),
        columns=columns,
        logits=logits,
        noise=gap.residual,
        tilts=gap.residual * (len(columns) - gap.rank) ** 0.5 / values[: gap.rank],
    )
    return replace(found, status="found", gap=gap, subspace=subspace)


def undo_soft_cap(
    vectors: AnyFloats, plain: LinearRecovery, *, logits: bool = False, device: str = "cpu"
) -> LinearRecovery:
    """The recovery through a soft cap if that explains `vectors` far better than `plain` did, or else `plain`.

    It costs tens of decompositions, and with no gap in `plain` it needs twice the width in rows and columns.
    """
    if plain.status not in ("found", "no gap"):
        return plain
    table = np.array(vectors, np.float64)
    used = np.ix_(plain.rows, plain.columns)
    rank = plain.rank or min(len(plain.rows), len(plain.columns)) // 2
    fit = fit_soft_cap(table[used], rank, logits=logits, device=device)
    if not fit.residual < 0.2 * np.linalg.norm(plain.spectrum[rank:]):
        return plain
    table[used] = fit.straight
    found = _recover(table, plain.rows, plain.columns, 0.0, logits, device, retries=3)
    return replace(found, subspace=replace(found.subspace, cap=fit.cap)) if found.subspace else plain


def extend_layer(coordinates: Floats, chunks: Iterable[AnyFloats]) -> Iterator[Floats]:
    """The layer's rows for more tokens, [tokens, rank], from their outputs at states that are already known.

    Each chunk is [states, some tokens], and must be levelled as by `Subspace.levelled`.
    """
    inverse = np.linalg.pinv(centred(coordinates, 0))
    return ((inverse @ centred(chunk.astype(np.float64), 0)).T for chunk in chunks)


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
