"""The ancestors of the owner's model, as the controls of a match. Leaving one out would accuse its users."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from holdback.core.ancestry import unread_card
from holdback.core.option_groups import BaseOptions
from holdback.core.progress import Progress
from holdback.model.base_models import BaseModel, BaseModels, find_bases
from holdback.model.bases import open_bases
from holdback.model.batches import Row
from holdback.model.opening import Model
from holdback.model.source import ask_if_public
from holdback.trace.match.decision import Ancestry, Control
from holdback.trace.match.lineage import cosine
from holdback.trace.match.pairing import as_matrix, places_in


@dataclass(frozen=True)
class Ancestors:
    ancestry: Ancestry
    usable: tuple[BaseModel, ...]
    why_unusable: str
    untuned_from: Control | None
    """An ancestor that may be public and has the very weights of the owner's model."""


def find_controls(owner: Model, stated: BaseOptions, rows: Sequence[Row], progress: Progress) -> Ancestors:
    """Every ancestor is a control, public or not, and in spite of --no-base."""
    known = find_bases(owner, replace(stated, none=False), rows, progress)
    missing = _missing(owner, stated, known)
    ancestry: Ancestry
    if missing:
        ancestry = "unusable"
    elif known.usable:
        ancestry = "known"
    elif stated.none:
        ancestry = "none"
    else:
        ancestry = "not_named"
    return Ancestors(ancestry, known.usable, "; ".join(missing), _untuned_from(known))


def _missing(owner: Model, stated: BaseOptions, known: BaseModels) -> list[str]:
    """Why a control is missing, as clauses. `known.unusable` has only those from which an attack might start."""
    missing = [unread_card(name) for name in known.ancestry.unread]
    if len(known.usable) == len(known.ancestry.ancestors):
        return missing
    bases = open_bases(owner, stated.names)
    missing += [str(each) for each in bases.unopened if not each.replaced and each.ancestor.ground != "itself"]
    usable = {base.name for base in known.usable}
    for base in bases.opened:
        if base.source.name not in usable:
            missing.append(f"the model's files name {base.source.name}, whose layers and tokens do not fit it")
    return missing


def _untuned_from(known: BaseModels) -> Control | None:
    """A folder with the same weights is taken for the owner's own copy only if there is a base behind both."""
    for ancestor in known.ancestry.ancestors:
        if ancestor.ground != "itself":
            continue
        ground = ask_if_public(ancestor.name)
        if ground == "hub-public" or (ground in ("folder", "hub-not-asked") and not known.usable):
            return Control(name=ancestor.name, public=ground == "hub-public", similarity=1, slopes=())
    return None


def similarity_to_ancestor(owner: Model, base: BaseModel) -> float:
    """The median cosine of their matrices, in the middle layer."""
    index, width = owner.architecture.depth // 2, owner.architecture.width
    own, theirs = owner.weights.layer(index).state_dict(), ancestor_layer(base, index)
    similarities = [
        cosine(as_matrix(own[place.name], width), as_matrix(theirs[place.name], width))
        for place in places_in(owner.architecture)
        if place.layer == index and place.name in theirs and own[place.name].shape == theirs[place.name].shape
    ]
    return statistics.median(similarities) if similarities else 0


def ancestor_layer(base: BaseModel, index: int) -> Mapping[str, torch.Tensor]:
    return base.weights.layer(index).state_dict() if index < base.weights.architecture.depth else {}
