"""The ancestors that an attacker would start from. `model/bases.py` says which of them are public."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from holdback.core.ancestry import Ancestry, BaseStatus
from holdback.core.errors import HoldbackError
from holdback.core.option_groups import BaseOptions
from holdback.core.progress import Progress
from holdback.model.architecture import Architecture
from holdback.model.bases import Base, Unopened, open_bases
from holdback.model.batches import Row
from holdback.model.internals import Network
from holdback.model.opening import Model, check_can_lend, share_vocabulary
from holdback.model.stitching import StitchedModel
from holdback.model.weights import Weights


@dataclass(frozen=True, eq=False)
class BaseModel:
    model: Base
    weights: Weights
    """Over the victim's vocabulary, and with none of the victim's weights."""
    start_name: str

    @property
    def name(self) -> str:
        return self.model.source.name

    @property
    def is_public(self) -> bool:
        return self.model.is_public

    @property
    def start(self) -> StitchedModel:
        """What an attacker has with no layer published."""
        return StitchedModel.whole(self.weights)


@dataclass(frozen=True)
class BaseModels:
    ancestry: Ancestry
    status: BaseStatus
    usable: tuple[BaseModel, ...] = ()
    unusable: tuple[str, ...] = ()
    """Why an outsider may have a better start than any of `usable`."""
    none_because: str = ""
    """Why no base is known, if none is."""


def find_bases(victim: Model, stated: BaseOptions, rows: Sequence[Row], progress: Progress) -> BaseModels:
    """Every ancestor that can be opened, public or not. Only a base that the user named is worth an error."""
    bases = open_bases(victim, stated.names, no_base=stated.none, note=progress.note)
    if stated.none:
        return BaseModels(bases.ancestry, bases.status, none_because="turned off with --no-base")
    if bases.status == "unknown":
        reason = "no public base was named, by --base or by the model's files"
        return BaseModels(bases.ancestry, bases.status, none_because=reason)
    usable, unopened = [], list(bases.unopened)
    for base in bases.opened:
        try:
            usable.append(_for_victim(base, victim, rows))
        except HoldbackError as error:
            if base.ancestor.named_by == "owner":
                raise
            unopened.append(Unopened(base.ancestor, error.cause))
    bases = replace(bases, opened=tuple(each.model for each in usable), unopened=tuple(unopened))
    return BaseModels(bases.ancestry, bases.status, tuple(usable), bases.gaps)


def _for_victim(base: Base, victim: Model, rows: Sequence[Row]) -> BaseModel:
    if share_vocabulary(victim, base, rows):
        return BaseModel(base, base.weights, base.source.name)
    # Distributions over different tokens cannot be compared.
    check_can_lend(base, victim, range(victim.architecture.depth))
    theirs, sizes = base.tokenizer.get_vocab(), (victim.architecture.vocabulary_size, base.architecture.vocabulary_size)
    pairs = ((own, theirs[token]) for token, own in victim.tokenizer.get_vocab().items() if token in theirs)
    shared = {own: other for own, other in pairs if own < sizes[0] and other < sizes[1]}
    weights = WithVocabulary(victim.architecture, base.weights, shared)
    return BaseModel(base, weights, f"{base.source.name} with its embedding rearranged for this model's tokens")


@dataclass(frozen=True, eq=False)
class WithVocabulary:
    """A base resized to another vocabulary. A token that it lacks gets the mean of its rows, as is usual."""

    architecture: Architecture
    base: Weights
    shared: Mapping[int, int]
    """From a token's id to its id in the base."""

    @torch.no_grad()
    def shell(self) -> Network:
        shell, source = self.architecture.fresh_shell(0), self.base.shell()
        theirs = dict(source.named_parameters(remove_duplicate=False))
        by_token = {
            id(p) for end in (shell.get_input_embeddings(), shell.get_output_embeddings()) for p in end.parameters()
        }
        for name, own in shell.named_parameters():
            if own.is_meta or (other := theirs.get(name)) is None or own.shape[1:] != other.shape[1:]:
                continue
            if id(own) in by_token:
                own.copy_(other.mean(0))
                own[list(self.shared)] = other[list(self.shared.values())].to(own.dtype)
            elif own.shape == other.shape:
                own.copy_(other)
        return shell

    def layer(self, index: int) -> nn.Module:
        return self.base.layer(index)
