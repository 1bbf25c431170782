"""The one place that knows what a model comes from, and which of that is public.

A base is public only if the hub says so, or the owner does with `--base`. One that files merely name may be the owner's
own earlier stage of tuning. An attack may start from it, but it earns no "holds" and is not published.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace

import torch

from holdback.core.ancestry import Ancestor, Ancestry, BaseStatus, unread_card
from holdback.core.errors import HoldbackError, InputError, first_line, own_base
from holdback.model import internals
from holdback.model.opening import Model, open_base
from holdback.model.source import Source, ask_if_public, identity, locate


@dataclass(frozen=True)
class Base(Model):
    """An ancestor that was opened."""

    ancestor: Ancestor = field(kw_only=True)

    @classmethod
    def of(cls, model: Model, ancestor: Ancestor) -> "Base":
        return cls(**{each.name: getattr(model, each.name) for each in fields(Model)}, ancestor=ancestor)

    @property
    def is_public(self) -> bool:
        return self.ancestor.public == "yes"


@dataclass(frozen=True)
class Unopened:
    ancestor: Ancestor
    cause: str
    replaced: bool = False
    """It is an adapter's base, and the adapter was applied to the owner's `--base` instead."""

    def __str__(self) -> str:
        return f"the model's files name {self.ancestor.name}, which could not be used: {self.cause}"


@dataclass(frozen=True)
class Bases:
    ancestry: Ancestry
    status: BaseStatus
    opened: tuple[Base, ...] = ()
    """In the order of `ancestry`. No two have the same weights, and none has the model's."""
    unopened: tuple[Unopened, ...] = ()

    @property
    def public(self) -> tuple[Base, ...]:
        return tuple(base for base in self.opened if base.is_public)

    @property
    def gaps(self) -> tuple[str, ...]:
        """Why an outsider may have a better start than any base that was opened, as clauses."""
        gaps = [unread_card(name) for name in self.ancestry.unread]
        for each in self.unopened:
            outsiders_may_have_it = each.ancestor.ground in ("hub-public", "hub-not-asked") and not each.replaced
            if outsiders_may_have_it or not self.public:
                gaps.append(str(each))
        return tuple(gaps)


def find_ancestors(source: Source, given: Sequence[str] = ()) -> Ancestry:
    """`given` is the owner's `--base`, which adds to what the files name. No weights are opened.

    The search goes on behind an ancestor until it reaches a public one, behind which nothing is the owner's.
    """
    itself = {identity(source.name), identity(str(source.folder))}
    found: dict[str, Ancestor] = {}
    for name in given:
        if identity(name) in itself:
            raise own_base(source.name, name)
        found.setdefault(identity(name), Ancestor.of(name, "owner", "owner"))
    unread, waiting = [], deque([source])
    while waiting:
        child = waiting.popleft()
        if child.card_is_unknown():
            unread.append(child.name)
        for name, named_by in child.parents().items():
            if identity(name) in itself or identity(name) in found:
                continue
            ancestor = found[identity(name)] = Ancestor.of(name, named_by, ask_if_public(name))
            if ancestor.public != "yes" and (files := _files_of(name)):
                waiting.append(files)
    return Ancestry(ancestors=tuple(found.values()), unread=tuple(unread))


def open_bases(
    model: Model, given: Sequence[str] = (), *, no_base: bool = False, note: Callable[[str], None] | None = None
) -> Bases:
    """Opens every ancestor that it can. Only one that the owner named is worth an error."""
    ancestry = find_ancestors(model.source, given)
    if no_base:
        # The owner's word does not undo files that name a base which may be public.
        ancestry = replace(ancestry, ancestors=tuple(each for each in ancestry.ancestors if each.public != "no"))
        return Bases(ancestry, _status(ancestry, "none"))
    ancestors, opened, unopened = [], list[Base](), []
    for ancestor in ancestry.ancestors:
        if note:
            note(f"Opening the base {ancestor.name}")
        base = _open(model, ancestor)
        ancestors.append(base.ancestor)
        if isinstance(base, Unopened):
            unopened.append(base)
            continue
        twin = next((at for at, other in enumerate(opened) if have_same_weights(base, other)), None)
        if twin is None:
            opened.append(base)
        elif base.is_public and not opened[twin].is_public:
            opened[twin] = base
    ancestry = replace(ancestry, ancestors=tuple(ancestors))
    return Bases(ancestry, _status(ancestry, "unknown"), tuple(opened), tuple(unopened))


def base_to_tune(model: Model, given: str | None) -> Base:
    """The start of a fine-tune that does not exist yet: the owner's `--base`, or else the model itself."""
    if given:
        return Base.of(open_base(model, given, named_by_user=True), Ancestor.of(given, "owner", "owner"))
    name = model.source.name
    return Base.of(model, Ancestor.of(name, "owner", ask_if_public(name)))


def _open(model: Model, ancestor: Ancestor) -> Base | Unopened:
    by_owner = ancestor.named_by == "owner"
    try:
        base = open_base(model, ancestor.name, named_by_user=by_owner)
        is_itself = have_same_weights(model, base)
    except (HoldbackError, OSError) as error:
        if by_owner:
            raise
        cause = error.cause if isinstance(error, HoldbackError) else first_line(error)
        replaced = ancestor.name == model.source.adapter_base() and model.weights_source.name != ancestor.name
        return Unopened(ancestor, cause, replaced)
    if not is_itself:
        return Base.of(base, ancestor)
    if by_owner:
        raise own_base(model.source.name, ancestor.name)
    itself = Ancestor.of(ancestor.name, ancestor.named_by, "itself")
    return Unopened(itself, itself.why)


def _files_of(name: str) -> Source | None:
    try:
        source = locate(name)
        source.parents()
    except (InputError, OSError):
        # Opening it will fail too, and say why.
        return None
    return source


def _status(ancestry: Ancestry, otherwise: BaseStatus) -> BaseStatus:
    if ancestry.ancestors:
        return "named"
    return "unasked" if ancestry.unread else otherwise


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
