"""The ellipsoid's equations in blocks, each with the matrix that projects onto it.

What is slow to converge lies almost wholly in the form's entries among the strongest principal axes. So the projection
is in a metric in which those are cheap to move, which is a preconditioner that costs nothing in a step.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from scipy.linalg import blas

from holdback.geometry.whitening import Equations
from holdback.model.matmul import matmul
from holdback.run.tensor_files import read_arrays, write_tensors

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
