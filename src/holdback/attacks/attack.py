"""What every attack is: a model to start from, and the stages that train it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Protocol

from holdback.attacks.losses import match_answers, match_boundary
from holdback.attacks.oracle import Oracle
from holdback.core.errors import InputError
from holdback.core.plugins import Registry
from holdback.data import Example
from holdback.defences.defence import PublicWeights
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit, Weights
from holdback.training.objectives import Objective

_MAX_PASSES = 4


@dataclass(frozen=True)
class AttackerAccess:
    """All that an attack has before it queries the victim."""

    public: PublicWeights
    base: Weights | None = None
    """A public base model, already in the basis of the published weights. None unless the attack uses one."""
    sees_boundary: bool = False
    seed: int = 0

    @property
    def random(self) -> RandomInit:
        return RandomInit(self.public.architecture, self.seed)

    @property
    def random_layers(self) -> tuple[int, ...]:
        """Those of an attack's default start."""
        return () if self.base else self.public.private


class Pilot(Protocol):
    """Measurements on the surrogate as the earlier stages left it, for choosing a stage's queries."""

    def losses(self, queries: Sequence[Example]) -> list[float]:
        """Per token, for each query."""

    def loss_after(self, queries: Sequence[Example], check: Sequence[Example]) -> float:
        """On `check`, after a copy of the surrogate has trained on `queries`."""


@dataclass(frozen=True)
class QueryBudget:
    asked: Sequence[Example]
    """What earlier stages asked, which is free to use again."""
    unasked: Sequence[Example]
    """The rest of the usual queries. Others may be asked in their place, token for token."""
    vocabulary_size: int | None
    """None where the victim answers with text, so that only the usual queries have answers."""
    seed: int


@dataclass(frozen=True)
class ChosenQueries:
    queries: tuple[Example, ...]
    note: str
    """What was chosen, for the report."""


@dataclass(frozen=True)
class Stage:
    learning_rate: float
    """Where the search for a rate begins, for a model up to 512 wide."""
    layers: tuple[int, ...] | None = None
    """The layers that train. None is the whole model."""
    loss: Callable[[Oracle], Objective] = match_answers
    lora_rank: int = 0
    """Train an adapter of this rank on `layers`, and not their own weights."""
    focus: tuple[int, ...] = ()
    """Unless the user fixes the rate, all but these layers train at a fraction of it."""
    random: tuple[int, ...] = ()
    """The layers that began as random weights. Unless the user fixes the rate, their matrices train with Muon."""
    share: float = 1
    """Of the queries, that it and the stages before it may ask."""
    choose: Callable[[QueryBudget, Pilot], ChosenQueries] | None = None
    name: str = ""
    """Attacks whose first stages have one name must start alike, and then share that stage's work."""
    rate_of: "Stage | None" = None
    """Take the learning rate that the search finds for this other stage."""

    @property
    def reaches_head(self) -> bool:
        return self.loss is not match_boundary

    def first_rate(self, width: int) -> float:
        """Where the search begins for a model of this width."""
        return self.learning_rate * min(1, math.sqrt(512 / width))

    def passes(self, model: StitchedModel) -> int:
        """Queries are what is scarce, so a fit that stops short of the head repeats them, up to a baseline's cost."""
        if self.reaches_head or not self.layers:
            return 1
        whole = replace(self, layers=None, lora_rank=0)
        return max(1, min(_MAX_PASSES, int(whole._flops_of_pass(model) // self._flops_of_pass(model))))

    def flops_per_token(self, model: StitchedModel) -> float:
        return self.passes(model) * self._flops_of_pass(model)

    def _flops_of_pass(self, model: StitchedModel) -> float:
        """Two per weight for each of the forward pass, the gradient of the input and the gradient of the weight."""
        architecture = model.shell.architecture
        pairs = zip(architecture.layer_parameters, model.layers, strict=True)
        sizes = [size if weights else 0 for size, weights in pairs]
        sizes.append(architecture.vocabulary_size * architecture.width)
        if self.layers is None:
            return 6.0 * sum(sizes)
        if not self.layers:
            return 0.0
        forward = sizes if self.reaches_head else sizes[: max(self.layers) + 1]
        backward = forward[min(self.layers) :]
        trained = 0 if self.lora_rank else sum(sizes[index] for index in self.layers)
        return 2.0 * (sum(forward) + sum(backward) + trained)


class Attack:
    name: ClassVar[str]
    description: ClassVar[str] = "nothing else"
    """For the report, after "It has the published weights and"."""
    revision: ClassVar[int] = 1
    """Raise it with each change of behaviour, so that a run folder's older work is refused."""
    base: ClassVar[Literal["needed", "optional", "unused"]] = "unused"
    """With several public bases, an attack that uses one is run from each."""
    needs_boundary: ClassVar[bool] = False
    """Whether it cannot run without the hidden states."""
    adapts_to_boundary: ClassVar[bool] = False
    """Whether it learns from the hidden states where a deployment gives them out, and from the answers elsewhere."""
    quick: ClassVar[bool] = False
    """Whether it is worth trying on a fraction of the budget, when a run may stop at the first leak."""

    def __init_subclass__(cls) -> None:
        if cls.base not in ("needed", "optional", "unused"):
            cause = f"The attack {cls.__name__} has base = {cls.base!r}"
            raise InputError(cause, 'Set it to "needed", "optional" or "unused".')

    def start(self, access: AttackerAccess) -> StitchedModel:
        """By default the published weights, with the base's layers or else random ones for the private layers."""
        return access.public.filled_from(access.base or access.random)

    def stages(self, access: AttackerAccess) -> Sequence[Stage]:
        """With none, the attack makes no query."""
        return ()


ATTACKS: Registry[Attack] = Registry("holdback.attacks", "attack", "--attacks")
