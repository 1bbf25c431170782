"""What `split` finds out about the model's bases. Only a comparison that is made now lets it publish."""

from collections.abc import Sequence
from dataclasses import dataclass

from holdback.core.ancestry import Ancestor, BaseStatus, unread_card
from holdback.core.errors import InputError
from holdback.core.option_groups import BaseOptions
from holdback.core.progress import Progress
from holdback.core.results import Result
from holdback.decide import policy
from holdback.defences.hardened import compare_with_base, nearest
from holdback.defences.records import BaseEquality
from holdback.model.bases import Base, Bases, open_bases
from holdback.model.opening import Model


@dataclass(frozen=True)
class BaseComparison:
    status: BaseStatus
    not_compared: tuple[str, ...]
    base: Base | None = None
    """The nearest of the bases that could be opened."""
    equality: BaseEquality | None = None
    """With that base."""
    repeated: tuple[BaseEquality, ...] = ()
    """With each base that one of the given runs found equal. The config and code may have changed since that run."""

    @property
    def public_base(self) -> Base | None:
        return self.base if self.base is not None and self.base.is_public else None

    @property
    def equalities(self) -> list[BaseEquality]:
        return [self.equality, *self.repeated] if self.equality else []


def compare_with_bases(
    model: Model, stated: BaseOptions, layers: tuple[int, ...], runs: Sequence[Result], progress: Progress
) -> BaseComparison:
    """`runs` are the results that were given as evidence."""
    stored = policy.equalities_in(runs)
    claims = [each for each in stored if each.equal and each.public == "yes" and {*each.private_layers} <= {*layers}]
    bases = _open(model, stated, claims, progress)
    failures = [*map(unread_card, bases.ancestry.unread), *map(str, bases.unopened)]
    if stated.none and bases.ancestry.ancestors:
        failures.append(f"the files name {bases.ancestry.ancestors[0].name}, but --no-base was given")
    not_compared = tuple(f"base equality: {failure}" for failure in failures)

    opened = [_as_the_runs_knew_it(base, stored) for base in bases.opened]
    compared = {compare_with_base(model, base, layers): base for base in opened}
    equality = nearest(compared)
    repeated = []
    if equality is None or not (equality.equal and equality.public == "yes"):
        repeated = [_repeat(claim, list(compared)) for claim in claims]
    if equality is None:
        return BaseComparison(bases.status, not_compared)
    return BaseComparison(bases.status, not_compared, compared[equality], equality, tuple(repeated))


def _open(model: Model, stated: BaseOptions, claims: Sequence[BaseEquality], progress: Progress) -> Bases:
    """Without `--base`, the owner's word in the given runs stands for it."""
    inherited = [claim for claim in claims if claim.ground == "owner"]
    if stated.names or stated.none or not inherited:
        return open_bases(model, stated.names, no_base=stated.none, note=progress.note)
    try:
        bases = open_bases(model, [claim.base for claim in inherited], note=progress.note)
    except InputError as error:
        raise _not_repeatable(inherited[0]) from error
    # A relative path may lead to another model from here, which the owner never called public.
    vouched_for = {claim.base_fingerprint for claim in inherited}
    for base in bases.opened:
        if base.ancestor.named_by == "owner" and base.summary.fingerprint not in vouched_for:
            raise _not_repeatable(inherited[0])
    return bases


def _as_the_runs_knew_it(base: Base, stored: Sequence[BaseEquality]) -> Base:
    """The owner or the hub may have said in one of the given runs that these very weights are public."""
    for equality in stored:
        if not base.is_public and equality.public == "yes" and equality.base_fingerprint == base.summary.fingerprint:
            return Base.of(base, Ancestor.of(base.ancestor.name, base.ancestor.named_by, equality.ground))
    return base


def _repeat(claim: BaseEquality, compared: Sequence[BaseEquality]) -> BaseEquality:
    for equality in compared:
        if equality.base_fingerprint == claim.base_fingerprint:
            return equality
    raise _not_repeatable(claim)


def _not_repeatable(claim: BaseEquality) -> InputError:
    return InputError(
        f"A run that was given rests on the base {claim.base}, which was not found again, so the model's config and "
        "code cannot be compared with it",
        "Name that base with --base.",
    )
