"""Whether the weights in an adapter's folder have that adapter merged into them already."""

from enum import Enum, auto

import torch

from holdback.model.lora import MergedTensors
from holdback.model.saved import SavedModel
from holdback.model.tensors import Tensors

_SLACK = 0.1


class Held(Enum):
    """How much of an adapter's change some weights hold."""

    NOTHING = auto()
    ALL = auto()
    UNKNOWN = auto()


def held_by(weights: SavedModel, base: Tensors, merged: MergedTensors) -> Held:
    """Where the adapter changes its base, the weights equal the base, or have moved from it by that change.

    The move is measured along the change, so a merge into a rounded or quantised base counts too.
    """
    names = set(weights.tensors.names)
    prefix = f"{weights.architecture.outline.base_model_prefix}."
    same_as_base = []
    moved, expected = 0.0, 0.0
    for name, origin in merged.changed().items():
        own_name = next((each for each in (name, origin, name.removeprefix(prefix)) if each in names), None)
        if own_name is None:
            continue
        own = weights.tensors[own_name]
        before, after = base[origin].to(own.dtype), merged[name].to(own.dtype)
        if not own.shape == before.shape == after.shape:
            continue
        same_as_base.append(torch.equal(own, before))
        change = after.float() - before.float()
        moved += float(((own.float() - before.float()) * change).sum())
        expected += float(change.square().sum())
    if same_as_base and all(same_as_base):
        return Held.NOTHING
    if expected > 0 and abs(moved / expected - 1) < _SLACK:
        return Held.ALL
    return Held.UNKNOWN
