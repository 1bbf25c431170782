"""The ellipsoid's equations made ready for the solver: in well-conditioned coordinates, in blocks, and with a first
guess.

Along the outputs' principal axes the form is nearly diagonal, but for the strongest of them. Those entries are
also the ones that iteration is slowest to find.

What is slow to converge lies almost wholly in the form's entries among the strongest principal axes. So the projection
is in a metric in which those are cheap to move, which is a preconditioner that costs nothing in a step.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.linalg import blas

from holdback.auditing.geometry.arrays import AnyFloats
from holdback.core.stats import Floats
from holdback.core.tensor_files import read_arrays, write_tensors
from holdback.model.devices import matmul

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


def first_guess(frame: Frame, sample: AnyFloats) -> torch.Tensor:
    """The least-squares form over those entries, as its lower half."""
    rows, targets = frame.equations(sample, torch.float32)
    width = rows.shape[1]
    first, second = torch.tril_indices(width, width, device=rows.device)[:, :-1]
    chosen = (first == second) | (first == width - 1) | (second >= width - 1 - math.isqrt(2 * width))
    first, second = first[chosen], second[chosen]
    columns = rows.T.contiguous()
    design = columns[first] * columns[second]
    normal = (design @ design.T).double()
    normal.diagonal().mul_(1 + 1e-5)
    half = rows.new_zeros(width, width)
    half[first, second] = torch.linalg.solve(normal, (design @ targets).double()).float() / 2
    return half


_RIDGE = 1e-3
"""Keeps a block with near copies of a row solvable in float32."""

_STRONGEST = 33


def emphases(width: int) -> tuple[tuple[int, float], tuple[int, float]]:
    """Two corners of the form, the larger first: each one's side, and the weight that its entries gain."""
    quarter = max(2, width // 4)
    strongest = min(_STRONGEST, quarter)
    return (quarter, 3.0), (strongest, max(0.0, 0.4 * (width / strongest) ** 2 - 3))


@dataclass(frozen=True)
class Block:
    rows: torch.Tensor
    targets: torch.Tensor
    solver: torch.Tensor
    """The Cholesky factor of the block's Gram matrix. A GPU, where triangular solves are slow, has its inverse."""

    @classmethod
    def of(cls, rows: torch.Tensor, targets: torch.Tensor) -> "Block":
        gram, last = matmul(rows, rows).square_(), rows[:, -1].square()
        for side, weight in (corners := emphases(rows.shape[1])):
            gram.add_((rows[:, -side:] @ rows[:, -side:].T).square_(), alpha=weight)
        # The form's last entry is fixed, so it is no column of the design matrix.
        gram.addr_(last, last, alpha=-1 - sum(weight for _, weight in corners))
        gram.diagonal().add_(_RIDGE)
        factor = torch.linalg.cholesky(gram)
        return cls(rows, targets, (factor if rows.is_cpu else torch.cholesky_inverse(factor)).contiguous())

    def weights(self, residuals: torch.Tensor) -> torch.Tensor:
        """The combination of the block's equations that removes these residuals."""
        if not residuals.is_cpu:
            return self.solver @ residuals
        upper = self.solver.numpy().T
        return torch.from_numpy(blas.strsv(upper, blas.strsv(upper, residuals.numpy(), trans=1)))


class Blocks:
    """As many as fit in `room` bytes stay in memory. The rest are read from `scratch` on every pass."""

    def __init__(self, device: torch.device, room: int, scratch: Path) -> None:
        self.device, self._room, self._scratch = device, room, scratch
        self._blocks: list[Block | Path] = []
        self.equations = 0

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, index: int) -> Block:
        block = self._blocks[index]
        if isinstance(block, Block):
            return block
        return Block(**{name: torch.from_numpy(array).to(self.device) for name, array in read_arrays(block).items()})

    def append(self, block: Block) -> None:
        self.equations += len(block.rows)
        self._room -= sum(tensor.nbytes for tensor in vars(block).values())
        if self._room >= 0:
            self._blocks.append(block)
            return
        path = self._scratch / f"block-{len(self):06}.safetensors"
        write_tensors(path, {name: tensor.cpu().numpy() for name, tensor in vars(block).items()})
        self._blocks.append(path)


def _block_size(width: int, device: torch.device) -> int:
    """Size hardly changes the number of passes, so this is about the least that keeps the products at speed."""
    return min(512 if device.type == "cpu" else 4096, 256 * max(1, width**2 // 2**15))


def in_blocks(equations: Iterable[Equations]) -> Iterator[Block]:
    spare: Equations | None = None
    for rows, targets in equations:
        if spare:
            rows, targets = torch.cat([spare[0], rows]), torch.cat([spare[1], targets])
        size = _block_size(rows.shape[1], rows.device)
        whole = len(rows) - len(rows) % size
        yield from (Block.of(rows[at : at + size], targets[at : at + size]) for at in range(0, whole, size))
        spare = (rows[whole:], targets[whole:]) if whole < len(rows) else None
    if spare:
        yield Block.of(*spare)
