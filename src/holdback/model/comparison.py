"""Comparing two models' tensors as they are stored, since the precision of a run could round a difference away."""

from collections.abc import Collection, Iterator

import torch

from holdback.model import internals
from holdback.model.opening import Model


def changed_tensors(model: Model, base: Model, names: Collection[str]) -> Iterator[str]:
    """Those of `names`, which are as in memory, whose stored values are not the base's."""
    mine, theirs = stored_names(model), stored_names(base)
    for name in names:
        own, other = mine.get(name, []), theirs.get(name, [])
        pairs = zip(own, other, strict=False)
        if len(own) != len(other) or not all(_same(model.weights.files[a], base.weights.files[b]) for a, b in pairs):
            yield name


def have_same_weights(first: Model, second: Model) -> bool:
    """Also if one is saved in a wider precision, or under other names."""
    names = first.architecture.outline.state_dict().keys()
    if names != second.architecture.outline.state_dict().keys():
        return False
    return next(changed_tensors(first, second, names), None) is None


def stored_names(model: Model) -> dict[str, list[str]]:
    """For each tensor in memory, those on disk that fill it. A tied one that is not stored has its partner's."""
    outline, stored = model.architecture.outline, dict[str, list[str]]()
    for on_disk, name in sorted(internals.names_in_memory(outline, model.weights.files.names).items()):
        stored.setdefault(name, []).append(on_disk)
    for pair in internals.ties(outline).items():
        for name, partner in (pair, pair[::-1]):
            if partner in stored:
                stored.setdefault(name, stored[partner])
    return stored


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Bit for bit, in a precision that holds both exactly."""
    if first.shape != second.shape or first.is_floating_point() != second.is_floating_point():
        return False
    wide = torch.promote_types(first.dtype, second.dtype)
    return torch.equal(*(each.to(wide).contiguous().view(-1).view(torch.uint8) for each in (first, second)))
