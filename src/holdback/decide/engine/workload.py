"""The steps that a run of attacks will take, and how long they take."""

from collections.abc import Sequence
from dataclasses import replace

from holdback.attacks.attack import Attack, Stage
from holdback.core.countdown import Work
from holdback.decide.engine.queries import LEAST_PROBE_STEPS, PROBE_SHARE
from holdback.decide.engine.release import Release
from holdback.decide.engine.testbed import Testbed
from holdback.decide.step_times import StepTimes
from holdback.decide.verify.result import Method
from holdback.model.stitching import StitchedModel
from holdback.training.objectives import head_costs
from holdback.training.queries import TextSampler
from holdback.training.trainer import USUAL_PROBES

SAMPLING = "sampling"
BASELINES = "baselines"

_SCORINGS_OF_A_FIRST_STAGE = 6
_SCORINGS_OF_A_LATER_STAGE = 2
_PILOT_SHARE = 1 / 2
"""Choosing a stage's queries costs as much as training on this share of the budget."""
_SAMPLED_SHARE_OF_VOCABULARY = 0.15
_MUON_TOKENS_PER_WIDTH = 4.5
"""Muon's step for a layer takes as long as a forward pass of this many tokens for each unit of its width."""
_SOLVING_PASSES = 1.5
"""What the closed-form solves of a boundary fit cost in all, in passes of training."""


def kind_of(attack: Attack, trial: int) -> str:
    """Trials are numbered from zero, in the order in which they run."""
    return f"{attack.name} in trial {trial}"


def trains(attack: Attack, release: Release) -> bool:
    return any(stage.layers != () for stage in _stages(attack, release))


class Workload:
    """Training is counted in steps, and sampling in tokens, as their bars are."""

    def __init__(self, testbed: Testbed, method: Method, times: StepTimes) -> None:
        self._testbed = testbed
        self._method = method
        self._times = times
        self._architecture = testbed.victim.architecture
        self._model = StitchedModel.whole(testbed.victim.weights)
        rows = testbed.texts.for_queries
        mean_row_tokens = sum(len(row.ids) for row in rows) / len(rows)
        self._step_tokens = method.batch_tokens or (method.batch_rows or 1) * mean_row_tokens
        self._counted: set[object] = set()
        """Trainings and searches that are shared are counted once."""

    def of_run(self, sampler: TextSampler, releases: Sequence[Release], attacks: Sequence[Attack]) -> dict[str, Work]:
        """Without the runs at other rates, which only an attack that holds needs."""
        work = {SAMPLING: Work(), BASELINES: Work()}
        if self._method.sampled_tokens:
            work[SAMPLING] = Work(sampler.tokens, self._times.sampling(sampler.tokens, sampler.expected_steps))
        for trial, release in enumerate(releases):
            for attack in attacks:
                stages = _stages(attack, release)
                bases = _bases_used(attack, release)
                work[kind_of(attack, trial)] = self._surrogate(stages, (trial, bases)) * max(1, bases)
                if stages:
                    work[BASELINES] += self._baselines(stages, len(release.bases))
        return work

    def at_another_rate(self, stages: Sequence[Stage]) -> tuple[Work, Work]:
        """The further work of an attack, and of its baselines. It takes the loss over the whole vocabulary."""
        of_attack = Work()
        for stage, share in _with_shares(stages):
            of_attack += self._stage(stage, share, _SCORINGS_OF_A_FIRST_STAGE, exact=True)
        of_baselines = Work()
        if self._is_new("baseline at other rates", any(stage.choose for stage in stages)):
            of_baselines = self._stage(Stage(0), 1, _SCORINGS_OF_A_FIRST_STAGE, exact=True)
        return of_attack, of_baselines

    def _baselines(self, attack_stages: Sequence[Stage], bases: int) -> Work:
        every_layer = tuple(range(self._architecture.depth))
        whole = Stage(0, random=() if bases else every_layer, name="whole")
        work = self._surrogate([whole], BASELINES) * max(1, bases)
        lora = Stage(0, every_layer, lora_rank=1, name="lora")
        work += self._surrogate([lora], BASELINES) * bases
        if any(stage.choose for stage in attack_stages) and self._is_new("baseline on chosen queries"):
            choosing = [replace(whole, share=stage.share, choose=stage.choose) for stage in attack_stages]
            work += self._surrogate(choosing, BASELINES)
        if self._is_new("answers"):
            work += Work(0, self._method.query_tokens * self._times.forward)
        return work

    def _surrogate(self, stages: Sequence[Stage], start: object) -> Work:
        """Surrogates with the same `start` share the work of stages that have the same name."""
        work = Work()
        for number, (stage, share) in enumerate(_with_shares(stages)):
            searched = stage.rate_of or stage
            if not self._method.learning_rate and (not searched.name or self._is_new("rate", start, searched.name)):
                work += self._search(searched)
            if number > 0:
                work += self._stage(stage, share, _SCORINGS_OF_A_LATER_STAGE)
            elif not stage.name or self._is_new("stage", start, stage.name, stage.share):
                work += self._stage(stage, share, _SCORINGS_OF_A_FIRST_STAGE)
            if stage.choose:
                # The pilots have no bar.
                work += Work(0, self._training(stage, _PILOT_SHARE * self._method.query_tokens).seconds)
        return work

    def _search(self, stage: Stage) -> Work:
        budget = self._method.query_tokens
        tokens = min(budget, max(PROBE_SHARE * budget, LEAST_PROBE_STEPS * self._step_tokens))
        return self._training(stage, tokens) * USUAL_PROBES

    def _stage(self, stage: Stage, share: float, scorings: int, *, exact: bool = False) -> Work:
        method = self._method
        # A head that has been trained is not the victim's, so scoring takes the products of both.
        heads = 2 if stage.layers is None else 1
        scoring = Work(0, scorings * method.scoring_tokens * (self._times.forward + heads * self._times.head))
        training = self._training(stage, share * method.epochs * method.query_tokens, exact=exact)
        if not stage.reaches_head:
            training += Work(0, training.seconds * _SOLVING_PASSES / stage.passes(self._model))
        # Each pass up to a scoring ends with a step that is not full.
        short_steps = Work((scorings - 1) * stage.passes(self._model) / 2, 0)
        return (training + short_steps + scoring) * method.seeds

    def _training(self, stage: Stage, query_tokens: float, *, exact: bool = False) -> Work:
        architecture = self._architecture
        times = self._times
        depth = architecture.depth
        layers = range(depth) if stage.layers is None else stage.layers
        run = ((depth if stage.reaches_head else max(layers) + 1) - min(layers)) / depth
        trained = 0 if stage.lora_rank else len(layers) / depth
        per_token = (
            times.training(run=run, passing=run, trained=trained) + self._head_products(stage, exact) * times.head
        )
        updated = architecture.parameters if stage.layers is None else trained * sum(architecture.layer_parameters)
        tokens = query_tokens * stage.passes(self._model)
        steps = tokens / self._step_tokens
        per_step = updated * times.update
        if not self._method.learning_rate:
            per_step += _MUON_TOKENS_PER_WIDTH * architecture.width * times.forward * len(stage.random) / depth
        return Work(steps, tokens * per_token + steps * per_step)

    def _head_products(self, stage: Stage, exact: bool) -> float:
        if not stage.reaches_head:
            return 0
        # The logits and the gradient of the states, and then that of the head's own weights.
        products = 3 if stage.layers is None else 2
        if self._testbed.options.outputs != "logits":
            return products
        is_sampled = not exact and head_costs(self._architecture, 1)
        return (products + 1) * (_SAMPLED_SHARE_OF_VOCABULARY if is_sampled else 1)

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._counted
        self._counted.add(key)
        return is_new


def _bases_used(attack: Attack, release: Release) -> int:
    return 0 if attack.base == "unused" else len(release.bases)


def _stages(attack: Attack, release: Release) -> Sequence[Stage]:
    """Random weights stand in for a base, since only the work is counted."""
    access = release.access()
    if attack.base == "needed" or _bases_used(attack, release):
        access = replace(access, base=access.random)
    return attack.stages(access)


def _with_shares(stages: Sequence[Stage]) -> list[tuple[Stage, float]]:
    """The stages that train, each with the share of the budget that it trains on."""
    shares = []
    asked = 0.0
    for stage in stages:
        if stage.layers != ():
            shares.append((stage, stage.share - asked if stage.choose else stage.share))
            asked = stage.share
    return shares
