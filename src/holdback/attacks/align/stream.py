"""The basis of the residual stream, from the embedding.

A token's row is the same row in both models, whatever was done to neurons and heads, so the map between two
embeddings is the solution of an orthogonal Procrustes problem.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import cosine_similarity, normalize

from holdback.model.matmul import matmul
from holdback.model.symmetries import Basis

_NEGLIGIBLE = 0.03
"""A relative difference, or a change of scale, that tuning explains and that spoils no borrowed layer."""
_MARKEDLY_BETTER = 0.7
_SAME_CHANNEL = 0.9
_ROWS_PER_CHANNEL = 16


@dataclass(frozen=True)
class StreamFit:
    basis: Basis | None
    """From the reference's to the published model's. None where they agree."""
    similarity: float
    """The median cosine between a token's two embeddings in one basis, on tokens that the fit did not see."""


def agreement(own: torch.Tensor, reference: torch.Tensor) -> StreamFit | None:
    """The answer where it takes no fit to see that the bases agree, from a sample of tokens."""
    own, reference = _common_rows(own, reference, 1024)
    by_channel, by_token = ((own - reference).norm(dim=axis) / reference.norm(dim=axis) for axis in (0, 1))
    scale = float((own.norm(dim=1) / reference.norm(dim=1)).median())
    # Two channels swapped in thousands hardly move a token, so each channel must agree too.
    if not (by_channel.max() < 0.5 and abs(math.log(scale)) < 2 * _NEGLIGIBLE):
        return None
    # A rotation keeps the products of tokens with each other. Tuning moves them by about √2 times this much.
    first, second = own - own.mean(0), reference - reference.mean(0)
    products = matmul(second, second)
    turned = (matmul(first, first) - products).norm() < (matmul(first, second) - products).norm()
    return None if turned and by_token.median() > _NEGLIGIBLE else StreamFit(None, _similarity(own, reference))


def fit_stream(own: torch.Tensor, reference: torch.Tensor, *, centres: bool) -> StreamFit:
    """The simplest change of basis that fits almost as well as the best rotation does."""
    own, reference = _common_rows(own, reference, max(8192, _ROWS_PER_CHANNEL * own.shape[1]))
    if centres:
        own, reference = own - own.mean(1, keepdim=True), reference - reference.mean(1, keepdim=True)
    held = torch.arange(len(own)) % 8 == 0
    scale = float((own.norm(dim=1) / reference.norm(dim=1)).median())
    own, reference = normalize(own, dim=1), normalize(reference, dim=1)
    rotation = _procrustes(own[~held], reference[~held], centres=centres)

    def error(basis: Basis) -> float:
        return float((own[held] - basis.turn(reference[held])).norm(dim=1).median())

    basis, (nearest, order) = Basis(rotation=rotation), rotation.abs().max(0)
    signs = rotation.gather(0, order[None])[0].sign()
    plain = Basis(order if (order.diff() != 1).any() else None, signs if (signs < 0).any() else None)
    if nearest.min() > _SAME_CHANNEL and _MARKEDLY_BETTER * error(plain) <= error(basis) + 1e-3:
        basis = plain
    similarity = _similarity(own[held], basis.turn(reference[held]))
    if abs(math.log(scale)) > max(2 * _NEGLIGIBLE, error(basis)):
        return StreamFit(replace(basis, scale=scale), similarity)
    unchanged = basis is plain and plain.order is None and plain.signs is None
    return StreamFit(None if unchanged else basis, similarity)


def _procrustes(own: torch.Tensor, reference: torch.Tensor, *, centres: bool) -> torch.Tensor:
    """Tokens that tuning moved most count least in the second round."""
    weights = torch.ones(len(own), 1)
    for _ in range(2):
        cross = matmul((reference * weights).T, own.T).double()
        if centres:
            cross += cross.norm() / len(cross) ** 2
        left, _, right = torch.linalg.svd(cross)
        rotation: torch.Tensor = (left @ right).float()
        errors = (own - matmul(reference, rotation.T)).square().sum(1, keepdim=True)
        weights = 1 / (errors + errors.median() + 1e-12)
    return rotation


def _common_rows(own: torch.Tensor, reference: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Added tokens come last, so the tokens in common come first. Rows that are zero, as padding's is, say nothing."""
    count = min(len(own), len(reference))
    chosen = torch.linspace(0, count - 1, min(count, most)).long()
    own, reference = own[chosen].float(), reference[chosen].float()
    used = own.any(1) & reference.any(1)
    return own[used], reference[used]


def _similarity(own: torch.Tensor, reference: torch.Tensor) -> float:
    """Without the direction that all tokens share, which any two models can be turned to agree on."""
    return float(cosine_similarity(own - own.mean(0), reference - reference.mean(0), dim=1).median())
