"""Two models in one basis. This undoes changes that keep a model's outputs and hide its weights.

A token's row is the same row in both models, whatever was done to neurons and heads, so the map between two
embeddings is the solution of an orthogonal Procrustes problem.

Units are matched by direction, which no scaling changes. A change is made only where it brings the layer markedly
nearer to the other, so that a layer that was merely tuned is left exactly as it is.
"""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.nn.functional import cosine_similarity, normalize

from holdback.model.devices import matmul
from holdback.model.symmetries import Basis, Layout, Norm, Permutation, Rebased, Rows, Scaling, Symmetries
from holdback.model.weights import Weights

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


_SAME_UNIT = 0.4
"""A mean cosine that the best of many unrelated units stays below."""


def match_units(
    part: nn.Module, target: nn.Module, layout: Layout, inner: Sequence[Permutation | Scaling]
) -> list[str]:
    """Arrange `part` as `target` is, without changing what it computes. Returns what had to be undone."""
    saved = {parameter: parameter.data for parameter in part.parameters()}
    gains = [(norm, norm.gain(part)) for norm in layout.norms if _can_regain(part, target, norm)]
    for norm, own in gains:
        wanted = norm.gain(target)
        norm.set_gain(part, torch.where(wanted.abs() < 1e-6, torch.where(own == 0, 1, own), wanted))
    found = []
    for change in inner:
        if isinstance(change, Permutation):
            if (order := _order(part, target, change)) is not None:
                change.apply(part, order)
                found.append(f"permuted {change.units.removeprefix('query ')}")
        elif (scales := _scales(part, target, change)) is not None:
            change.apply(part, scales)
            found.append(f"scaled {change.units}")
    for norm, own in gains:
        if _gain_had_moved(part, target, norm, own):
            found.append("moved norm gains")
        elif own.all():
            norm.set_gain(part, own)
    if not found:
        for parameter, data in saved.items():
            parameter.data = data
    return found


def share_neurons(layer: nn.Module, target: nn.Module, inner: Sequence[Permutation | Scaling]) -> bool:
    """Whether a neuron that reads like another also writes like it. In unrelated models few do."""
    for change in inner:
        if isinstance(change, Permutation) and change.units == "neurons":
            reading, writing = (_cosines(layer, target, [rows]).argmax(1) for rows in (change.rows[0], change.rows[-1]))
            return bool((reading == writing).float().mean() > 0.5)
    return False


def _can_regain(part: nn.Module, target: nn.Module, norm: Norm) -> bool:
    """A tied head cannot take a gain without the embedding's taking it too."""
    every = [parameter for _, parameter in part.named_parameters(remove_duplicate=False)]
    readers = [(part.get_parameter(each.name), target.get_parameter(each.name)) for each in norm.readers]
    return bool(readers) and all(sum(p is own for p in every) == 1 and own.shape == to.shape for own, to in readers)


def _gain_had_moved(part: nn.Module, target: nn.Module, norm: Norm, old: torch.Tensor) -> bool:
    ratio, with_new, with_old = norm.gain(part) / old, 0.0, 0.0
    for reader in norm.readers:
        own, wanted = (each.get_parameter(reader.name).data.movedim(reader.axis, -1) for each in (part, target))
        with_new += float((own - wanted).norm())
        with_old += float((own * ratio - wanted).norm())
    return with_new < _MARKEDLY_BETTER * with_old and bool(((ratio - 1).abs() > 1e-3).any())


def _order(part: nn.Module, target: nn.Module, change: Permutation) -> torch.Tensor | None:
    matrices = [rows for rows in change.rows if part.get_parameter(rows.name).ndim == 2]
    in_place = torch.stack(
        [(_directions(part, rows) * _directions(target, rows)).sum(-1).abs().mean(1) for rows in matrices]
    ).mean(0)
    if in_place.min() > 0.99:
        return None
    cosines, group = _cosines(part, target, matrices), torch.arange(len(in_place)) * change.groups // len(in_place)
    cosines[group[:, None] != group] = -1
    order = torch.from_numpy(linear_sum_assignment(cosines.numpy(), maximize=True)[1])
    moved = order != torch.arange(len(order))
    matched = cosines.gather(1, order[:, None])[moved].mean()
    # Heads that share keys are matched before their queries are in order, so only keys and values agree then.
    least = _SAME_UNIT * (0.75 if change.units == "heads" else 1)
    before = in_place[moved].mean()
    better = _MARKEDLY_BETTER * matched > before or 1 - matched < _MARKEDLY_BETTER * (1 - before)
    return order if moved.any() and matched > least and better else None


def _cosines(part: nn.Module, target: nn.Module, matrices: Sequence[Rows]) -> torch.Tensor:
    """[target's unit, part's unit]: the mean, over a unit's rows, of the cosine without its sign."""
    total = torch.zeros(2 * [len(matrices[0].index)])
    for rows in matrices:
        own, wanted = _directions(part, rows), _directions(target, rows)
        for row in range(own.shape[1]):
            total += matmul(wanted[:, row], own[:, row].contiguous()).abs_() / (own.shape[1] * len(matrices))
    return total


def _directions(part: nn.Module, rows: Rows) -> torch.Tensor:
    return normalize(rows.read(part), dim=-1)


def _scales(part: nn.Module, target: nn.Module, change: Scaling) -> torch.Tensor | None:
    own, own_against, wanted, wanted_against = (
        side[0].read(each).flatten(1) for each in (part, target) for side in (change.rows, change.against)
    )
    growth = wanted.norm(dim=1) / own.norm(dim=1) * own_against.norm(dim=1) / wanted_against.norm(dim=1)
    scales = torch.where(growth.isfinite() & (growth > 0), growth, 1).sqrt()
    if change.signed:
        scales *= torch.where((own * wanted).sum(1) < 0, -1, 1)

    def distance(factors: torch.Tensor) -> float:
        first, second = own * factors[:, None] - wanted, own_against / factors[:, None] - wanted_against
        return float(first.norm() / wanted.norm() + second.norm() / wanted_against.norm())

    better = distance(scales) < _MARKEDLY_BETTER * distance(torch.ones_like(scales))
    return scales if better and ((scales - 1).abs() > 1e-3).any() else None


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
