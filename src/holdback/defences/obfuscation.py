"""Releases that hide the weights and keep the outputs. They are test subjects: `align` undoes both."""

from dataclasses import replace

import torch
from torch import nn

from holdback.core.errors import InputError
from holdback.defences.defence import DEFENCES, Defence
from holdback.model.symmetries import Basis, Rebased, Symmetries
from holdback.model.weights import Weights


@DEFENCES.register
class Permuted(Defence):
    name = "permuted"
    description = "permutes the residual stream, the neurons and the heads, and scales and flips what it can"
    keeps_outputs = True

    def deployed(self, victim: Weights) -> Weights:
        return permute(victim, self.seed)


@DEFENCES.register
class Rotated(Defence):
    name = "rotated"
    description = "permutes the model, folds its norms' gains into the matrices, and rotates the residual stream"
    keeps_outputs = True

    def deployed(self, victim: Weights) -> Weights:
        return rotate(permute(victim, self.seed), self.seed)


def permute(weights: Weights, seed: int) -> Weights:
    symmetries = Symmetries(weights)
    width = weights.architecture.width
    generator = _generator(seed, -1)
    signs = 2.0 * torch.randint(2, (width,), generator=generator) - 1
    flipped = Basis(torch.randperm(width, generator=generator), signs)
    basis = next((each for each in (flipped, replace(flipped, signs=None)) if symmetries.allows(each)), None)
    if basis is None:
        raise InputError(
            f"The residual stream of {weights.architecture.name} cannot be permuted without changing its outputs",
            "Choose another --defence.",
        )

    def shuffle(part: nn.Module, index: int | None) -> None:
        if index is not None:
            own = _generator(seed, index)
            for change in symmetries.inner(index):
                change.apply(part, change.draw(own))

    return Rebased(symmetries, basis, shuffle)


def rotate(weights: Weights, seed: int) -> Weights:
    symmetries = Symmetries(weights)
    width = weights.architecture.width
    generator = _generator(seed, -2)

    def orthogonal(first: torch.Tensor | None) -> torch.Tensor:
        draw = torch.randn(width, width, generator=generator, dtype=torch.float64)
        if first is not None:
            draw[:, 0] = first
        frame, triangle = torch.linalg.qr(draw)
        upright: torch.Tensor = frame * triangle.diagonal().sign()
        return upright

    # Two frames that begin with the same direction give a rotation that keeps it.
    ones = torch.ones(width) if symmetries.centres else None
    rotation = orthogonal(None) if ones is None else orthogonal(ones) @ orthogonal(ones).T
    basis = Basis(rotation=rotation.float())
    if not symmetries.allows(basis):
        raise InputError(
            f"The residual stream of {weights.architecture.name} cannot be rotated: its norms cannot all be folded",
            "Use --defence permuted.",
        )
    return Rebased(symmetries, basis, lambda *_: None)


def _generator(seed: int, part: int) -> torch.Generator:
    return torch.Generator().manual_seed(hash((seed, part)) % 2**32)
