"""What an attacker gets for the same queries with nothing published. An attack leaks only by beating these."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from holdback.attacks.attack import Stage
from holdback.attacks.oracle import Oracle
from holdback.attacks.suite import LORA_RANK
from holdback.core.words import name_layers
from holdback.decide.engine.release import Release
from holdback.decide.engine.surrogates import Rate, Surrogate, SurrogateTrainer, Training
from holdback.decide.engine.testbed import Testbed
from holdback.decide.engine.verdicts import Baseline
from holdback.model.base_models import BaseModel
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit

_SEED_OFFSET = 2**32
"""A baseline's random weights differ from an attack's, as another person's would."""


@dataclass(frozen=True)
class _Recipe:
    """One way to train with nothing published."""

    name: str
    description: str
    base: BaseModel | None
    stages: tuple[Stage, ...]


def start_name(base: BaseModel | None) -> str:
    return base.start_name if base else "a fresh model"


class Baselines:
    def __init__(
        self,
        testbed: Testbed,
        trainer: SurrogateTrainer,
        oracle: Oracle,
        seeds: Sequence[int],
        frequency_divergence: float,
    ) -> None:
        self._testbed = testbed
        self._trainer = trainer
        self._oracle = oracle
        self._seeds = seeds
        self._frequency_divergence = frequency_divergence

    def for_attack(
        self, release: Release, start: BaseModel | None, stages: Sequence[Stage], other_rates: Sequence[Rate] = ()
    ) -> list[Baseline]:
        """The baselines of an attack that begins at `start`. They get its effort and its choice of queries.

        The best recipe is also trained at `other_rates`.
        """
        bases = _allowed_bases(release, start)
        if not stages:
            return [Baseline(f"{start_name(base)}, untrained", self.untrained(base)) for base in [*bases, None]]

        trained = {recipe: self._train(recipe, Rate.SEARCHED) for recipe in self._recipes(release, bases)}
        best = min(trained, key=lambda recipe: trained[recipe].divergence)
        baselines = list(trained.values())
        baselines += [self._train(best, rate) for rate in other_rates]
        if any(stage.choose for stage in stages):
            choosing = _on_chosen_queries(best, stages)
            baselines += [self._train(choosing, rate) for rate in (Rate.SEARCHED, *other_rates)]
        return baselines

    def untrained(self, base: BaseModel | None) -> list[Surrogate]:
        """The base, or else a fresh model, as it scores before any training. There is one for each seed."""
        surrogates = []
        for seed in self._seeds:
            name = self._testbed.base_key(base) if base else f"fresh-{seed}"
            surrogates.append(self._trainer.untrained(name, self._start(base, seed)))
        return surrogates

    def is_useful(self, base: BaseModel) -> bool:
        """Whether it beats a model of token frequencies with no training."""
        curve = self.untrained(base)[0].curve
        if not curve:
            return False
        divergence = sum(curve[0].divergence) / self._testbed.scorer.tokens.sum()
        return bool(divergence < self._frequency_divergence)

    def _recipes(self, release: Release, bases: Sequence[BaseModel]) -> list[_Recipe]:
        private = release.public.private
        recipes = []
        for base in bases:
            key = self._testbed.base_key(base)
            every_layer = tuple(range(base.weights.architecture.depth))
            recipes.append(_from_base(base, "trained whole", Stage(1e-4, name=key)))
            lora = Stage(1e-3, every_layer, lora_rank=LORA_RANK, name=f"{key}-lora")
            recipes.append(_from_base(base, "with a LoRA", lora))
            if private and private[-1] in every_layer and release.equality_with(base).equal:
                # If all published tensors are the base's, anyone can tell which layers hold the fine-tune.
                only_private = Stage(3e-4, private, name=f"{key}-{release.folder}")
                recipes.append(_from_base(base, f"with only {name_layers(private)} trained", only_private))
        if not any(self.is_useful(base) for base in bases):
            fresh = Stage(3e-3, random=tuple(range(self._testbed.victim.architecture.depth)), name="fresh")
            recipes.append(_Recipe("fresh", "a fresh model, trained whole", None, (fresh,)))
        return recipes

    def _train(self, recipe: _Recipe, rate: Rate) -> Baseline:
        surrogates = []
        for seed in self._seeds:
            training = Training(
                name=recipe.name,
                label=f"Baseline from {recipe.description}",
                folder="baseline",
                rates_folder="rates/baseline",
                seed=seed,
                start=self._start(recipe.base, seed),
                stages=recipe.stages,
                oracle=self._oracle,
            )
            surrogates.append(self._trainer.train(training, rate))
        return Baseline(recipe.description, surrogates)

    def _start(self, base: BaseModel | None, seed: int) -> StitchedModel:
        if base:
            return base.start
        return StitchedModel.whole(RandomInit(self._testbed.victim.architecture, _SEED_OFFSET + seed))


def _allowed_bases(release: Release, start: BaseModel | None) -> list[BaseModel]:
    """The public bases, and the attack's own. A baseline from any other would hide a leak to outsiders, who lack it.

    If none is known to be public they all count: the policy then lets nothing hold, and a leak is still a leak.
    """
    if not any(base.is_public for base in release.bases):
        return list(release.bases)
    return [base for base in release.bases if base.is_public or base is start]


def _from_base(base: BaseModel, how: str, stage: Stage) -> _Recipe:
    return _Recipe(stage.name, f"{base.start_name}, {how}", base, (stage,))


def _on_chosen_queries(recipe: _Recipe, attack_stages: Sequence[Stage]) -> _Recipe:
    """The recipe in two stages, of which the second chooses its queries as the attack does."""
    (stage,) = recipe.stages
    choose = next(each.choose for each in attack_stages if each.choose)
    stages = (replace(stage, share=attack_stages[0].share), replace(stage, choose=choose))
    return _Recipe(f"{recipe.name}-choosing", f"{recipe.description}, on chosen queries", recipe.base, stages)
