"""Whether a suspect's weights descend from the owner's, where no mark says so.

A descendant is the owner's weights plus something else, so it holds the owner's change from the base exactly once:
its slope on that change is 1, in every matrix and every direction. A model that was tuned from the base on the same
data shares much of the change too, and with a higher learning rate its slope can also be 1. But what it shares lies
mostly in the leading directions, and varies from matrix to matrix.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.nn.functional import normalize

from holdback.results.match import Origin, Slope

FAR_FROM_BASE = "Your model's weights are far from the base's, so it does not seem to be tuned from that one."
_REMOVED = (0, 2, 8, 32)
_ROWS, _COLUMNS = 512, 4096
"""The most of a matrix that is looked at."""
_LARGEST_STDERR = 0.08
_LORA_RESIDUAL = 0.6
_LARGEST_FALL = 0.08
"""Of the slope, as the leading directions are left out. Whatever its rate, a sibling's falls by about twice that."""
_ROUNDING = 1e-3
_RELATED, _UNRELATED = 0.7, 0.35
"""Median cosines. Models that share only their random start stay below the second."""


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

    def add(self, own: torch.Tensor, theirs: torch.Tensor, base: torch.Tensor) -> None:
        own, theirs, base = (_part_of(each).double() for each in (own, theirs, base))
        self.similarities.append(cosine(own, base))
        # Whoever saves the base in the owner's precision gets the same rounding errors, which are nobody's work.
        lower = next(
            (kind for kind in (torch.bfloat16, torch.float16) if torch.equal(own.to(kind).double(), own)), None
        )
        base = base.to(lower).double() if lower else base
        if (own - base).norm() <= 1e-6 * base.norm():
            return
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
        for removed, total in sums.items():
            # Of a LoRA nothing is left past its rank.
            if total.dd > 1e-6 * sums[0].dd > 0:
                self.levels[removed].append(total)

    def drop_misaligned(self) -> None:
        """For a suspect that was disguised. An alignment may miss in a few matrices, which then say nothing."""
        if gaps := sorted(each.gap for each in self.levels[0]):
            most = max(0.05, 8 * gaps[len(gaps) * 3 // 4])
            self.levels = {at: [each for each in found if each.gap <= most] for at, found in self.levels.items()}

    @property
    def slopes(self) -> tuple[Slope, ...]:
        """Those that are exact enough to mean something."""
        found = (_slope(removed, matrices) for removed, matrices in self.levels.items() if matrices)
        return tuple(each for each in found if each.stderr <= _LARGEST_STDERR)

    def origin(self) -> tuple[Origin | None, str]:
        """For a suspect that is related to the owner's model."""
        if not self.similarities or statistics.median(self.similarities) < _RELATED:
            return None, FAR_FROM_BASE
        if not self.levels[0]:
            return None, "Your model's layers are the base's, so they hold nothing to recognise."
        if not (slopes := self.slopes) or slopes[0].stderr > _LARGEST_STDERR * 0.6:
            return None, "The suspect has been changed by so much more than your tuning that yours cannot be measured."
        last = slopes[-1]
        share = f"It holds {max(last.slope, 0):.0%} of what is particular to your change from the base"
        if last.slope + 3 * last.stderr < 0.3:
            return "base", f"{share}{', which tuning on like data explains' * (last.slope >= 0.005)}."
        # A LoRA on top of the owner's model moves the leading directions, and leaves the others nearly as they were.
        exact = slopes[-1:] if last.residual <= _LORA_RESIDUAL else slopes
        even = last.unevenness <= max(1.5, 1 + 3 * (2 / len(self.levels[last.removed])) ** 0.5)
        level = exact[0].slope - last.slope <= _LARGEST_FALL + 3 * last.stderr
        bounded = all(map(_may_descend, slopes)) and all(map(_is_not_above_one, exact)) and _reaches_one(last)
        if not (even and level and bounded):
            return None, f"{share}, but not as a descendant does. A merge, or tuning on the same data, could do that."
        return "yours", f"{share}, evenly across its matrices."


def relatedness(similarities: Sequence[float], *, unrelated_embedding: bool) -> bool | None:
    """Whether two models share their past, from their matrices' cosines."""
    similarity = statistics.median(similarities) if similarities else 0
    if similarity >= _RELATED:
        return True
    apart = unrelated_embedding and similarity < _UNRELATED and max(similarities, default=0) < _RELATED
    return False if apart else None


def cosine(first: torch.Tensor, second: torch.Tensor) -> float:
    return float(
        torch.cosine_similarity(_part_of(first).double().flatten(), _part_of(second).double().flatten(), dim=0)
    )


def _slope(removed: int, matrices: Sequence[Sums]) -> Slope:
    size = sum(each.dd for each in matrices)
    excess = sum(each.dr for each in matrices) / size

    def misfit(each: Sums) -> float:
        # Further tuning is not quite independent of the owner's, so it moves a matrix's slope a little.
        allowed = min(0.04 * (each.rr / each.dd) ** 0.5, 0.06) + _ROUNDING
        return float((each.dr / each.dd - excess) ** 2 / (each.variance / each.dd**2 + allowed**2))

    return Slope(
        removed=removed,
        slope=1 + excess,
        stderr=sum(each.variance for each in matrices) ** 0.5 / size,
        residual=(sum(each.rr for each in matrices) / size) ** 0.5,
        unevenness=statistics.fmean(map(misfit, matrices)),
    )


def _may_descend(found: Slope) -> bool:
    """A sibling as far from the base as the owner has 1 − residual²/2. One that went the same way further has more."""
    error = 3 * found.stderr + _ROUNDING
    return -min(0.3, found.residual**2 / 4) - error <= found.slope - 1 <= 0.3 * found.residual + error


def _is_not_above_one(found: Slope) -> bool:
    return found.slope - 1 <= min(0.1 * found.residual, 0.1) + 3 * found.stderr + _ROUNDING


def _reaches_one(found: Slope) -> bool:
    return found.slope + 3 * found.stderr >= 0.95


def _part_of(matrix: torch.Tensor) -> torch.Tensor:
    matrix = matrix.T if len(matrix) > matrix.shape[1] else matrix
    return matrix[:: -(-len(matrix) // _ROWS), :_COLUMNS]


def _leading(matrix: torch.Tensor) -> torch.Tensor:
    vectors: torch.Tensor = torch.linalg.eigh(matrix @ matrix.T)[1]
    return vectors.flip(1)[:, : _REMOVED[-1]]
