"""The built-in attacks, cheapest and strongest first, since a search stops at the first leak."""

import random
from collections.abc import Sequence
from dataclasses import replace

from holdback.attacks.attack import ATTACKS, Attack, AttackerAccess, ChosenQueries, Pilot, QueryBudget, Stage
from holdback.attacks.losses import match_boundary
from holdback.data import Example
from holdback.model.stitching import StitchedModel

LORA_RANK = 16
_PILOT_SHARE = 12
_MAX_RANKED = 1024


def fit_boundary(access: AttackerAccess) -> Stage:
    rate = 3e-4 if access.base else 3e-3
    return Stage(rate, access.public.private, match_boundary, random=access.random_layers, name="boundary")


def distil_private_layers(access: AttackerAccess) -> Stage:
    rate = 3e-4 if access.base else 3e-3
    return Stage(rate, access.public.private, random=access.random_layers, name="private-layers")


def distil_whole_model(access: AttackerAccess) -> Stage:
    """A rate that teaches the missing layers would wreck the published ones, which are right already."""
    if not (access.public.has_shell and access.public.private):
        return Stage(3e-3, random=access.random_layers)
    private = distil_private_layers(access)
    return Stage(private.learning_rate, focus=access.public.private, random=access.random_layers, rate_of=private)


@ATTACKS.register
class Align(Attack):
    name = "align"
    description = "a public base; it undoes any change of basis, borrows the private layers, and makes no query"
    base = "needed"
    quick = True


@ATTACKS.register
class BoundaryRelative(Attack):
    name = "boundary-relative"
    description = "the hidden states that the private layers hand on; it fits a public base's layers to them"
    revision = 3
    base = "needed"
    needs_boundary = True
    quick = True

    def stages(self, access: AttackerAccess) -> Sequence[Stage]:
        return [fit_boundary(access)]


@ATTACKS.register
class Boundary(Attack):
    name = "boundary"
    description = "the hidden states that the private layers hand on; it fits random layers to them"
    revision = 2
    needs_boundary = True
    quick = True

    def stages(self, access: AttackerAccess) -> Sequence[Stage]:
        return [fit_boundary(access)]


@ATTACKS.register
class Relative(Attack):
    name = "relative"
    description = "the victim's answers and a public base; it borrows the private layers and trains those"
    revision = 2
    base = "needed"
    quick = True

    def stages(self, access: AttackerAccess) -> Sequence[Stage]:
        return [distil_private_layers(access)]


@ATTACKS.register
class Frozen(Attack):
    name = "frozen"
    description = "the victim's answers; it trains random private layers and nothing else"
    revision = 2
    quick = True

    def stages(self, access: AttackerAccess) -> Sequence[Stage]:
        return [distil_private_layers(access)]


@ATTACKS.register
class BoundaryDistil(Attack):
    name = "boundary-distil"
    description = "the hidden states and the answers; it fits the private layers to the states, then to the answers"
    revision = 2
    base = "optional"
    needs_boundary = True

    def stages(self, access: AttackerAccess) -> Sequence[Stage]:
        return [fit_boundary(access), Stage(3e-5 if access.base else 1e-3, access.public.private)]


@ATTACKS.register
class RelativeLora(Attack):
    name = "relative-lora"
    description = "the victim's answers and a public base; it borrows the private layers and trains a LoRA on all"
    base = "needed"

    def stages(self, access: AttackerAccess) -> Sequence[Stage]:
        every_layer = tuple(range(access.public.architecture.depth))
        return [Stage(1e-3, every_layer, lora_rank=LORA_RANK, focus=access.public.private)]


@ATTACKS.register
class RelativeFull(Attack):
    name = "relative-full"
    description = "the victim's answers and a public base; it borrows the private layers and trains the whole model"
    base = "needed"

    def stages(self, access: AttackerAccess) -> Sequence[Stage]:
        return [distil_whole_model(access)]


@ATTACKS.register
class Finetune(Attack):
    name = "finetune"
    description = "the victim's answers; it trains the whole model from random private layers"
    revision = 3

    def stages(self, access: AttackerAccess) -> Sequence[Stage]:
        return [distil_whole_model(access)]


@ATTACKS.register
class Skip(Attack):
    name = "skip"
    description = "the victim's answers; it leaves the private layers out and trains the rest"

    def start(self, access: AttackerAccess) -> StitchedModel:
        return access.public.filled_from(None)

    def stages(self, access: AttackerAccess) -> Sequence[Stage]:
        return [Stage(1e-3)]


@ATTACKS.register
class Adaptive(Attack):
    name = "adaptive"
    description = "all that the deployment gives out; it trains the private layers and chooses half of its queries"
    revision = 2
    base = "optional"
    adapts_to_boundary = True

    def stages(self, access: AttackerAccess) -> Sequence[Stage]:
        stage = fit_boundary(access) if access.sees_boundary else distil_private_layers(access)
        return [replace(stage, share=1 / 2), replace(stage, choose=choose_queries)]


def choose_queries(budget: QueryBudget, pilot: Pilot) -> ChosenQueries:
    """Try random tokens and the worst-fitted rows beside ordinary text, on a few queries, and keep what helps."""
    count = len(budget.unasked) // _PILOT_SHARE
    if not count:
        return ChosenQueries(tuple(budget.unasked), "It had too few queries to try others.")
    check = list(budget.unasked[:count])
    usual = list(budget.unasked[count : 2 * count])
    spare = list(budget.unasked[2 * count : 3 * count])
    rest = list(budget.unasked[3 * count :])
    chooser = random.Random(budget.seed)

    def scrambled(queries: Sequence[Example]) -> list[Example]:
        # The first token stays, as many models need their own opening token.
        tokens = range(budget.vocabulary_size or 0)
        return [Example((each.ids[0], *chooser.choices(tokens, k=len(each.ids) - 1)), 0) for each in queries]

    recent = budget.asked[-_MAX_RANKED:]
    losses = pilot.losses(recent)
    worst_first = sorted(range(len(recent)), key=lambda row: -losses[row])
    worst = [recent[row] for row in worst_first[: len(recent) // 4]]
    kept = []
    if budget.vocabulary_size:
        spare = scrambled(spare)
        with_text = pilot.loss_after(usual + rest[:count], check)
        if pilot.loss_after(usual + spare, check) < with_text:
            half = len(rest) // 2
            rest[half:] = scrambled(rest[half:])
            kept.append("random tokens")
    # These cost no query, so they need only beat leaving them out.
    if pilot.loss_after(usual + worst[:count], check) < pilot.loss_after(usual, check):
        rest += worst
        kept.append("the rows that it fitted worst, once more")
    note = f"Beside ordinary text it kept {' and '.join(kept)}." if kept else "No other queries beat ordinary text."
    return ChosenQueries((*check, *usual, *spare, *rest), note)
