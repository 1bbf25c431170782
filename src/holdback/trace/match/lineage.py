"""Measuring how much of the owner's change from a base a suspect holds. `decision` says what the figures mean.

The measure is the slope of the suspect's change on the owner's. Someone who tunes the same base on the same data can
also reach a slope of 1, so it is measured again without the leading directions, and in each matrix.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.nn.functional import normalize

from holdback.trace.match.decision import LEAST_SLOPE_OF_A_COPIED_MATRIX, ROUNDING, Control
from holdback.trace.match.result import Slope

_REMOVED = (0, 2, 8, 32)
_ROWS, _COLUMNS = 512, 4096
"""The most of a matrix that is looked at."""


@dataclass
class Sums:
    """Over the entries of the owner's change d from the base, and of the suspect's difference r from the owner."""

    dd: float = 0
    dr: float = 0
    rr: float = 0
    variance: float = 0
    """Of `dr`, if r is noise."""
    gap: float = 0
    """The length of all of r, over that of the owner's matrix."""

    def add(self, change: torch.Tensor, rest: torch.Tensor, gone: torch.Tensor) -> None:
        """Without the directions in the columns of `gone`."""
        change, rest = (each - gone @ (gone.T @ each) for each in (change, rest))
        products, repeats = change * rest, len(gone) / (len(gone) - gone.shape[1])
        self.dd, self.rr = self.dd + float(change.square().sum()), self.rr + float(rest.square().sum())
        self.dr += float(products.sum())
        self.variance += repeats * float(products.square().sum())


@dataclass
class Descent:
    """The suspect against the owner's change from one base, gathered a matrix at a time."""

    levels: dict[int, list[Sums]] = field(default_factory=lambda: {removed: [] for removed in _REMOVED})
    similarities: list[float] = field(default_factory=list)
    """Of the owner's matrices with the base's."""
    copied: int = 0
    """How many matrices hold most of the owner's change. The embedding and the head count too."""

    def add(self, own: torch.Tensor, theirs: torch.Tensor, base: torch.Tensor) -> None:
        self.similarities.append(cosine(own, base))
        levels = _measure(own, theirs, base)
        for removed, sums in levels.items():
            self.levels[removed].append(sums)
        self.copied += _is_copied(levels)

    def add_end(self, own: torch.Tensor, theirs: torch.Tensor, base: torch.Tensor) -> None:
        """An embedding or a head is often replaced, so it can show a copy but takes no part in the slopes."""
        self.copied += _is_copied(_measure(own, theirs.nan_to_num(0, 0, 0), base))

    def drop_misaligned(self) -> None:
        """For a suspect that was disguised. An alignment may miss in a few matrices, which then say nothing."""
        if gaps := sorted(each.gap for each in self.levels[0]):
            most = max(0.05, 8 * gaps[len(gaps) * 3 // 4])
            self.levels = {at: [each for each in found if each.gap <= most] for at, found in self.levels.items()}

    def as_control(self, name: str, *, public: bool) -> Control:
        return Control(
            name=name,
            public=public,
            similarity=statistics.median(self.similarities) if self.similarities else 0,
            slopes=tuple(_slope(removed, matrices) for removed, matrices in self.levels.items() if matrices),
            copied=self.copied,
        )


def _measure(own: torch.Tensor, theirs: torch.Tensor, base: torch.Tensor) -> dict[int, Sums]:
    """One matrix, for each number of directions left out at which some of the owner's change remains."""
    own, theirs, base = (_part_of(each).double() for each in (own, theirs, base))
    # Whoever saves the base in the owner's precision gets the same rounding errors, which are nobody's work.
    for precision in (torch.bfloat16, torch.float16):
        if torch.equal(own.to(precision).double(), own):
            base = base.to(precision).double()
            break
    if (own - base).norm() <= 1e-6 * base.norm():
        return {}
    # Weight decay and a quantiser's scale move any model along the weights themselves.
    along = normalize(base)
    change, rest = (each - along * (each * along).sum(1, keepdim=True) for each in (own - base, theirs - own))
    gap = float((theirs - own).norm() / own.norm())
    sums = {removed: Sums(gap=gap) for removed in _REMOVED}
    # Directions that are chosen on half the columns and tested on the others cannot be fitted to noise.
    for chosen, tested in ((slice(0, None, 2), slice(1, None, 2)), (slice(1, None, 2), slice(0, None, 2))):
        leading = [_leading(each[:, chosen]) for each in (change, change + rest)]
        basis = torch.linalg.qr(torch.stack(leading, 2).flatten(1))[0]
        for removed, total in sums.items():
            total.add(change[:, tested], rest[:, tested], basis[:, : 2 * min(removed, len(change) // 4)])
    # Of a LoRA nothing is left past its rank.
    return {removed: total for removed, total in sums.items() if total.dd > 1e-6 * sums[0].dd > 0}


def _is_copied(levels: dict[int, Sums]) -> bool:
    if not levels:
        return False
    last = levels[max(levels)]
    slope, stderr = 1 + last.dr / last.dd, math.sqrt(last.variance) / last.dd
    return slope - 3 * stderr > LEAST_SLOPE_OF_A_COPIED_MATRIX


def cosine(first: torch.Tensor, second: torch.Tensor) -> float:
    return float(
        torch.cosine_similarity(_part_of(first).double().flatten(), _part_of(second).double().flatten(), dim=0)
    )


def _slope(removed: int, matrices: Sequence[Sums]) -> Slope:
    size = sum(each.dd for each in matrices)
    excess = sum(each.dr for each in matrices) / size

    def misfit(each: Sums) -> float:
        # Further tuning is not quite independent of the owner's, so it moves a matrix's slope a little.
        allowed = min(0.04 * (each.rr / each.dd) ** 0.5, 0.06) + ROUNDING
        return float((each.dr / each.dd - excess) ** 2 / (each.variance / each.dd**2 + allowed**2))

    return Slope(
        removed=removed,
        slope=1 + excess,
        stderr=sum(each.variance for each in matrices) ** 0.5 / size,
        residual=(sum(each.rr for each in matrices) / size) ** 0.5,
        unevenness=statistics.fmean(map(misfit, matrices)),
        matrices=len(matrices),
    )


def _part_of(matrix: torch.Tensor) -> torch.Tensor:
    matrix = matrix.T if len(matrix) > matrix.shape[1] else matrix
    return matrix[:: -(-len(matrix) // _ROWS), :_COLUMNS]


def _leading(matrix: torch.Tensor) -> torch.Tensor:
    vectors: torch.Tensor = torch.linalg.eigh(matrix @ matrix.T)[1]
    return vectors.flip(1)[:, : _REMOVED[-1]]
