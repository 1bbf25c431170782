"""Two models in one basis."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from holdback.attacks.align.stream import agreement, fit_stream
from holdback.attacks.align.units import match_units, share_neurons
from holdback.model.symmetries import Basis, Rebased, Symmetries
from holdback.model.weights import Weights

Outcome = Literal["same", "aligned", "unrelated", "failed"]

_RELATED = 0.9
"""Embeddings this alike are one model's. Independent models can come near, so below it the neurons decide."""
_TUNED = 0.15
"""A layer whose tensors are all this near to the reference's, relatively, needs no closer look."""


@dataclass(frozen=True, eq=False)
class Alignment:
    outcome: Outcome
    """"failed" is no evidence either way: the bases could not be compared, or differ and could not be made to agree."""
    changes: tuple[str, ...]
    """What had been done to the published model, as seen in the embedding and in a few layers."""
    similarity: float | None
    """The median cosine between a token's two embeddings, in one basis."""
    summary: str
    reference: Weights
    """The reference in the published model's basis. It is the very same object unless the outcome is "aligned"."""
    published: Weights
    """The published model in the reference's basis. Each layer is matched as it is read, or left exactly as it is."""
    basis: Basis | None = None
    """From the reference's residual stream to the published model's, where they differ."""


@torch.no_grad()
def align(published: Weights, reference: Weights, readable: Collection[int] | None = None) -> Alignment:
    """Compare the shell and the `readable` layers of `published`, all by default, with the reference's."""

    def unchanged(outcome: Outcome, summary: str, similarity: float | None = None) -> Alignment:
        return Alignment(outcome, (), similarity, summary, reference, published)

    if published.architecture.width != reference.architecture.width:
        return unchanged("unrelated", "the two models have different widths")
    try:
        own, other = (each.shell().get_input_embeddings().weight.data for each in (published, reference))
    except PermissionError:
        return unchanged("failed", "the embedding is not published, so there is nothing to compare")
    readable = range(published.architecture.depth) if readable is None else readable
    ours, theirs = Symmetries(published, readable), Symmetries(reference)
    shared = [index for index in sorted(readable) if _shapes(published, index) == _shapes(reference, index)]
    sample = sorted({*shared[:1], *shared[len(shared) // 2 :][:1], *shared[-1:]})
    if own.shape[1] != other.shape[1] or own.shape[1] != published.architecture.width:
        # The embedding is projected into the stream, so it says nothing of the stream's basis.
        if not sample or not all(_only_tuned(published.layer(index), reference.layer(index)) for index in sample):
            return unchanged("failed", "the embedding is narrower than the layers, so it cannot show their basis")
        return unchanged("same", "the two models are in the same basis")
    fit = agreement(own, other) or fit_stream(own, other, centres=theirs.centres)
    del own, other
    basis, undone = fit.basis, fit.basis is None or theirs.allows(fit.basis)
    if not fit.similarity >= _RELATED and not (undone and _share_neurons(published, theirs, basis, sample)):
        # A new embedding, as for another language, says nothing of layers that stayed where they were.
        if basis is None or not _share_neurons(published, theirs, None, sample):
            summary = f"the two models are unrelated: at best, their embeddings have a cosine of {fit.similarity:.2f}"
            return unchanged("unrelated", summary, fit.similarity)
        basis, undone = None, True
    changes = _stream_changes(basis)
    if not undone:
        summary = f"the published model has {_listed(changes)}, which cannot be undone in this architecture"
        return Alignment("failed", tuple(changes), fit.similarity, summary, reference, published)

    for index in sample:
        layer = Rebased(theirs, basis, lambda *_: None).layer(index).float()
        if not _only_tuned(layer, published.layer(index)):
            changes += _match(theirs, ours, shared, layer, index)
    back = Rebased(ours, basis and basis.inverse(), functools.partial(_match, ours, theirs, shared))
    if not changes:
        return Alignment("same", (), fit.similarity, "the two models are in the same basis", reference, back)
    changes = list(dict.fromkeys(changes))
    forth = Rebased(theirs, basis, functools.partial(_match, theirs, ours, shared))
    summary = f"the published model has {_listed(changes)}; all of it was undone"
    return Alignment("aligned", tuple(changes), fit.similarity, summary, forth, back, basis)


def _match(
    source: Symmetries, target: Symmetries, shared: Collection[int], part: nn.Module, index: int | None
) -> list[str]:
    if index is not None and index not in shared:
        return []
    try:
        layout, inner = source.layout(index), [] if index is None else source.inner(index)
    except KeyError:  # A layer that uses another's keys cannot be run on its own.
        return []
    return match_units(part, target.part(index), layout, inner)


def _share_neurons(published: Weights, theirs: Symmetries, basis: Basis | None, sample: Collection[int]) -> bool:
    for index in sample:
        layer, target = theirs.part(index), published.layer(index).float()
        try:
            layout, inner = theirs.layout(index), theirs.inner(index)
        except KeyError:
            continue
        layout.change_basis(layer, basis or Basis())
        for norm in (norm for norm in layout.norms if norm.readers):
            for each in (layer, target):
                norm.set_gain(each, torch.ones_like(norm.gain(each)))
        if share_neurons(layer, target, inner):
            return True
    return False


def _only_tuned(layer: nn.Module, other: nn.Module) -> bool:
    pairs = zip(layer.parameters(), other.parameters(), strict=True)
    return all((a.float() - b.float()).norm() <= _TUNED * b.float().norm() for a, b in pairs if a.ndim > 1)


def _shapes(weights: Weights, index: int) -> dict[str, torch.Size] | None:
    layers = weights.architecture.layers(weights.architecture.outline)
    return {name: tensor.shape for name, tensor in layers[index].named_parameters()} if index < len(layers) else None


def _stream_changes(basis: Basis | None) -> list[str]:
    if basis is None:
        return []
    seen = {
        "a rotated residual stream": basis.rotation is not None,
        "a permuted residual stream": basis.order is not None,
        "flipped signs": basis.signs is not None,
        "a scaled residual stream": basis.scale != 1,
    }
    return [name for name, there in seen.items() if there]


def _listed(changes: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(changes[:-1]), changes[-1]]))
