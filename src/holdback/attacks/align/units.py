"""The order and scale of the neurons and heads in one layer, once two models' residual streams agree.

Units are matched by direction, which no scaling changes. A change is made only where it brings the layer markedly
nearer to the other, so that a layer that was merely tuned is left exactly as it is.
"""

from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.nn.functional import normalize

from holdback.model.matmul import matmul
from holdback.model.symmetries import Layout, Norm, Permutation, Rows, Scaling

_MARKEDLY_BETTER = 0.7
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
