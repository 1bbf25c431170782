"""Training a surrogate through its stages, and scoring it on the way."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import TypeVar

import numpy as np
from torch import nn

from holdback.attacks.attack import ChosenQueries, QueryBudget, Stage
from holdback.attacks.least_squares import AfterTraining, LeastSquares
from holdback.attacks.measures import MATCHES_VICTIM
from holdback.attacks.oracle import Oracle
from holdback.core.cache import Cache
from holdback.core.progress import Advance
from holdback.core.tensor_files import open_tensors, write_tensors
from holdback.data import Example
from holdback.data.tokenising import count_tokens
from holdback.decide.engine.inspection import Inspection
from holdback.decide.engine.queries import QuerySchedule
from holdback.decide.engine.testbed import Testbed
from holdback.decide.verify.result import Method
from holdback.defences.defence import Defence
from holdback.model.adapters import Lora
from holdback.model.architecture import Architecture
from holdback.model.internals import Network
from holdback.model.stitching import StitchedModel
from holdback.training.muon import rate_for_run
from holdback.training.objectives import (
    DistillationLoss,
    FromCachedStates,
    Objective,
    VocabularySampler,
    is_worth_sampling,
)
from holdback.training.schedule import Schedule, Step
from holdback.training.trainee import Trainee
from holdback.training.trainer import FACTOR, DivergedError, Probe, Trainer, mean_loss, search_with_probes

Value = TypeVar("Value")

_MAX_TRIES = 3
_SETBACK = 1.1
"""A surrogate that ends this many times further from the victim than it once was has been trained too hard."""
_OUT_OF_FOCUS = 0.1
_UNINSPECTED = Inspection()


class Rate(IntEnum):
    """A learning rate, as a power of `FACTOR` times the one that the search found."""

    SLOWER = -1
    SEARCHED = 0
    FASTER = 1


_NAME_ENDINGS = {Rate.SLOWER: "-slower", Rate.SEARCHED: "", Rate.FASTER: "-faster"}


@dataclass(frozen=True)
class SurrogateScores:
    """Each is a sum for every scoring row."""

    loss: list[float]
    divergence: list[float]
    agreement: list[float]


@dataclass(frozen=True, kw_only=True)
class Training:
    """One surrogate to make."""

    name: str
    label: str
    folder: str
    """Trainings in one folder share the work of first stages that have the same name."""
    rates_folder: str
    """Trainings with the same one share their searches for a learning rate."""
    seed: int
    start: StitchedModel
    stages: Sequence[Stage]
    oracle: Oracle
    defence: Defence | None = None
    exact: bool = False
    """Whether every step must take the loss over the whole vocabulary."""


@dataclass(frozen=True)
class Surrogate:
    curve: list[SurrogateScores]
    """At each milestone, the best so far. Empty if the surrogate could not even be scored."""
    flops: list[float]
    learning_rate: float | None = None
    """That of the first stage. None if there was nothing to train."""
    unstable: bool = False
    notes: tuple[str, ...] = ()
    inspection: Inspection = _UNINSPECTED


@dataclass(frozen=True)
class _StageRun:
    points: list[SurrogateScores]
    """Before training, and after each leg that was finished. Empty if the start could not be scored."""
    rate: float | None = None
    """None if there was nothing to train."""
    unstable: bool = False
    diverged: bool = False
    """It ended early on numbers that are not finite, and left no weights."""

    @property
    def has_new_weights(self) -> bool:
        return self.rate is not None and not self.diverged


@dataclass(frozen=True)
class _StagePlan:
    oracle: Oracle
    legs: list[list[Step]]
    """The steps from each scoring to the next."""
    trained_tokens: list[int]
    """In one pass, up to each point that the stage adds to the curve."""
    note: str = ""


class SurrogateTrainer:
    def __init__(self, testbed: Testbed, method: Method, schedule: QuerySchedule, cache: Cache) -> None:
        self._testbed = testbed
        self._method = method
        self._schedule = schedule
        self._cache = cache
        self._hardware = testbed.hardware
        self._progress = testbed.progress

    def train(self, training: Training, rate: Rate = Rate.SEARCHED) -> Surrogate:
        # A run at a neighbouring rate is there to confirm a "holds", so its loss is never estimated.
        training = replace(training, exact=rate != Rate.SEARCHED)
        name = f"{training.folder}/{training.name}{_NAME_ENDINGS[rate]}-seed-{training.seed}"
        return self._cache.once(name, Surrogate, lambda: self._train_and_inspect(training, name, rate))

    def untrained(self, name: str, model: StitchedModel) -> Surrogate:
        def score() -> Surrogate:
            self._testbed.victim.parts.clear()
            scores = self._score(Trainee.of(model, (), self._hardware))
            return Surrogate([scores], [0.0]) if scores else Surrogate([], [])

        return self._cache.once(f"untrained/{name}", Surrogate, score)

    def forget_weights(self) -> None:
        (self._cache / "weights").drop()

    def _train_and_inspect(self, training: Training, name: str, rate: Rate) -> Surrogate:
        inspector = self._testbed.inspector
        is_inspected = inspector.has_work(training.defence)
        stages = [stage for stage in training.stages if stage.layers != ()]
        model: StitchedModel | None
        if stages:
            surrogate, model = self._train_stages(training, stages, rate, keep_weights=is_inspected)
        else:
            model = training.start
            surrogate = self.untrained(name, model)
            if training.stages:
                # It would train the private layers, and there are none. Its curve is flat, beside a trained baseline.
                count = len(self._schedule.milestones)
                surrogate = Surrogate(surrogate.curve * count, surrogate.flops * count)
        if not is_inspected or model is None or not surrogate.curve:
            return surrogate
        cache = (self._cache / "benchmarks").keyed(name)
        inspection = inspector.inspect(cache, name, training.label, model, training.defence, training.seed)
        return replace(surrogate, inspection=inspection)

    def _train_stages(
        self, training: Training, stages: Sequence[Stage], rate: Rate, *, keep_weights: bool
    ) -> tuple[Surrogate, StitchedModel | None]:
        """The scores and, with `keep_weights`, the model after its best stage. That is None if a stage diverged."""
        surrogate = Surrogate([], [])
        model = best_model = training.start
        asked_rows = 0
        # The key names all that has been trained so far, so attacks that begin alike find each other's work.
        key = training.folder
        for number, stage in enumerate(stages):
            is_first = number == 0
            stage_name = stage.name if is_first and stage.name else f"{training.name}-{number}"
            key += f"/{stage_name}-{stage.share:g}-seed-{training.seed}"
            if training.exact:
                key += "-exact"
            learning_rate = self._learning_rate(training, model, stage, number) * FACTOR**rate
            if is_first:
                plan = self._plan_first_stage(training, stage)
            else:
                chosen = self._choose(training, model, stage, learning_rate, key, asked_rows)
                plan = self._plan_later_stage(training, chosen, number, stage.passes(model))
            asked_rows = max(asked_rows, self._schedule.rows_within(stage.share))

            needs_weights = keep_weights or number + 1 < len(stages)
            from_here = replace(training, start=model, oracle=plan.oracle)
            run, key = self._run_stably(from_here, stage, plan.legs, learning_rate, key, needs_weights)

            flops_per_token = 0.0 if run.rate is None else stage.flops_per_token(model)
            flops = [flops_per_token * tokens for tokens in plan.trained_tokens]
            surrogate = self._begun(run, flops) if is_first else _extended(surrogate, run, flops[-1], plan.note)
            if run.diverged:
                return surrogate, None
            if run.has_new_weights and needs_weights:
                model = _TrainedWeights(model, self._weights_file(key)).model
                if is_first or run.points[-1] == surrogate.curve[-1]:
                    best_model = model
        return surrogate, best_model

    def _plan_first_stage(self, training: Training, stage: Stage) -> _StagePlan:
        legs = self._schedule.legs(training.seed, stage.passes(training.start), stage.share)
        milestones = self._schedule.milestones[: len(legs) + 1]
        return _StagePlan(training.oracle, legs, [milestone.trained_tokens for milestone in milestones])

    def _plan_later_stage(self, training: Training, chosen: ChosenQueries, number: int, passes: int) -> _StagePlan:
        epochs = self._method.epochs
        oracle, rows = _asking(training.oracle, chosen.queries)
        steps = QuerySchedule(oracle.rows, self._method).steps(rows, f"{training.seed} stage {number}", passes * epochs)
        return _StagePlan(oracle, [steps], [epochs * count_tokens(chosen.queries)], chosen.note)

    def _begun(self, run: _StageRun, flops: list[float]) -> Surrogate:
        """After the first stage. Milestones that it did not reach repeat its last point."""
        count = len(self._schedule.milestones)
        best_so_far = list(itertools.accumulate(run.points, _closer))
        return Surrogate(_padded(best_so_far, count), _padded(flops, count), run.rate, run.unstable)

    def _learning_rate(self, training: Training, model: StitchedModel, stage: Stage, number: int) -> float:
        if self._method.learning_rate:
            return self._method.learning_rate
        stage = stage.rate_of or stage
        first = stage.first_rate(model.shell.architecture.width)
        steps, check_rows = self._schedule.probe(stage.passes(model))
        if not steps:
            return first
        cache = self._cache / training.rates_folder / (stage.name or f"{training.name}-{number}")

        def probe(rate: float, rival: Probe) -> Probe:
            objective, trainee = self._prepare(training.oracle, model, stage, training.seed)
            trainer = self._trainer(trainee, objective, stage, steps, rate)
            with self._progress.bar(f"{training.label}: trying the learning rate {rate:.1g}", len(steps)) as advance:
                return Probe.of(trainer, len(steps), lambda: mean_loss(trainee, objective, check_rows), rival, advance)

        def cached_probe(rate: float, rival: Probe) -> Probe:
            return cache.once(f"{rate:.3g}", Probe, lambda: probe(rate, rival))

        rate = search_with_probes(first, cached_probe)
        if not stage.random:
            return rate
        run_steps = sum(map(len, self._schedule.legs(training.seed, stage.passes(model))))
        return rate_for_run(rate, len(steps) / run_steps)

    def _choose(
        self, training: Training, model: StitchedModel, stage: Stage, rate: float, key: str, asked_rows: int
    ) -> ChosenQueries:
        """The queries of a later stage. Whatever the attack chooses, it cannot exceed its share of the budget."""
        oracle = training.oracle
        allowed = oracle.queries[: max(asked_rows, self._schedule.rows_within(stage.share))]
        choose = stage.choose
        if choose is None:
            return ChosenQueries(tuple(allowed), "")
        vocabulary_size = oracle.vocabulary_size if oracle.gives_logits else None
        budget = QueryBudget(allowed[:asked_rows], allowed[asked_rows:], vocabulary_size, training.seed)
        self._progress.note(f"{training.label}: choosing its queries")
        pilot = _Pilot(self, replace(training, start=model), stage, rate)
        chosen = self._cache.once(f"{key}/queries", ChosenQueries, lambda: choose(budget, pilot))
        if count_tokens(list({*chosen.queries, *budget.asked})) > count_tokens(allowed):
            raise PermissionError(f"The attack {training.name} chose more queries than its budget allows")
        return chosen

    def _run_stably(
        self, training: Training, stage: Stage, legs: list[list[Step]], rate: float, key: str, needs_weights: bool
    ) -> tuple[_StageRun, str]:
        """Run a stage, and again at a lower rate while it is unstable. Gives the last run and its key."""
        # A boundary fit's weights are always kept, since other attacks go on from them.
        keep_weights = needs_weights or not stage.reaches_head
        tries = 1 if self._method.learning_rate else _MAX_TRIES
        for number in range(tries):
            lowered = rate / FACTOR**number
            run_key = f"{key}/{lowered:.3g}"
            train = functools.partial(self._run, training, stage, legs, lowered, run_key, keep_weights)
            run = self._cache.once(run_key, _StageRun, train)
            if needs_weights and run.has_new_weights and not self._has_weights(run_key):
                # The scores were stored by an attack that had no use for the weights.
                train()
            (self._cache / "checkpoints").keyed(run_key).drop()
            if not run.unstable or not run.points:
                break
        return run, run_key

    def _run(
        self, training: Training, stage: Stage, legs: list[list[Step]], rate: float, key: str, keep_weights: bool
    ) -> _StageRun:
        objective, trainee = self._prepare(training.oracle, training.start, stage, training.seed)
        before = self._score(trainee)
        if before is None:
            return _StageRun([], unstable=True, diverged=True)
        if not trainee.trained or not legs or self._divergence(before) < MATCHES_VICTIM:
            return _StageRun([before])

        steps = [step for leg in legs for step in leg]
        rows = list(dict.fromkeys(row for step in steps for row in step))
        solver = None
        # A stage that leaves queries to a later one is not solved, since training goes on badly from the solution.
        if not stage.reaches_head and stage.share == 1:
            # Before the trainer, which may load a checkpoint.
            solver = AfterTraining(trainee, objective, training.oracle.boundary(), rows)
        checkpoints = (self._cache / "checkpoints").keyed(key).path
        trainer = self._trainer(trainee, objective, stage, steps, rate, checkpoints, exact=training.exact)
        label = f"{training.label}: training at {rate:.1g}, seed {training.seed}"
        with self._progress.bar(label, len(steps)) as advance:
            after_legs = self._train_legs(trainer, trainee, legs, solver, advance)
        # Gathering the weights needs the room that the optimiser's moments take.
        del trainer
        points = [before, *after_legs]
        if len(after_legs) < len(legs):
            return _StageRun(points, rate, unstable=True, diverged=True)

        if keep_weights:
            if weights := trainee.gather():
                write_tensors(self._weights_file(key), weights)
            self._hardware.world.barrier()
        divergences = [self._divergence(point) for point in points]
        return _StageRun(points, rate, unstable=divergences[-1] > _SETBACK * min(divergences) + MATCHES_VICTIM)

    def _train_legs(
        self, trainer: Trainer, trainee: Trainee, legs: list[list[Step]], solver: LeastSquares | None, advance: Advance
    ) -> list[SurrogateScores]:
        """The scores after each leg, until one diverges. They are saved with the checkpoints."""
        advance(trainer.done)
        leg_ends = list(itertools.accumulate(len(leg) for leg in legs))
        steps = [step for leg in legs for step in leg]
        for end in leg_ends[len(trainer.notes) :]:
            if solver:
                solver.undo()
            try:
                trainer.run_to(end, advance)
            except DivergedError:
                break
            if solver:
                solver.solve(sorted({row for step in steps[:end] for row in step}))
            scores = self._score(trainee)
            if scores is None:
                break
            trainer.notes.append(vars(scores))
        return [SurrogateScores(**note) for note in trainer.notes]

    def _prepare(self, oracle: Oracle, model: StitchedModel, stage: Stage, seed: int) -> tuple[Objective, Trainee]:
        objective = stage.loss(oracle)
        # Published layers below those that train need not be run again, unless later layers borrow their keys.
        last_frozen = min(stage.layers) - 1 if stage.layers else -1
        shares_keys = getattr(model.shell.architecture.config.get_text_config(), "num_kv_shared_layers", 0)
        if last_frozen >= 0 and not shares_keys and (states := oracle.public_states(model, last_frozen)):
            objective = FromCachedStates(objective, last_frozen, states)
        # Training needs the room.
        self._testbed.victim.parts.clear()
        lora = None
        if stage.lora_rank:
            layers = range(len(model.layers)) if stage.layers is None else stage.layers
            lora = Lora([index for index in layers if model.layers[index]], stage.lora_rank, seed)
        return objective, Trainee.of(model, stage.layers, self._hardware, lora)

    def _trainer(
        self,
        trainee: Trainee,
        objective: Objective,
        stage: Stage,
        steps: Sequence[Step],
        rate: float,
        folder: Path | None = None,
        *,
        exact: bool = False,
    ) -> Trainer:
        method = self._method
        scales = {}
        if stage.focus and not method.learning_rate:
            for name in trainee.trained:
                if trainee.architecture.layer_of(name) not in stage.focus:
                    scales[name] = _OUT_OF_FOCUS
        schedule = Schedule(rate, method.weight_decay, method.schedule)
        estimate = None if exact else self._estimate(objective)
        # A rate that the user fixes is one for AdamW, as in the paper.
        muon_layers = () if method.learning_rate else stage.random
        return Trainer(
            trainee, objective, steps, schedule, folder, rate_scales=scales, estimate=estimate, muon_layers=muon_layers
        )

    def _estimate(self, objective: Objective) -> Callable[[Step], Objective] | None:
        if isinstance(objective, FromCachedStates):
            inner = self._estimate(objective.objective)
            return None if inner is None else lambda step: replace(objective, objective=inner(step))
        if isinstance(objective, DistillationLoss) and is_worth_sampling(self._testbed.victim.architecture, objective):
            return VocabularySampler(objective)
        return None

    def _score(self, trainee: Trainee) -> SurrogateScores | None:
        """None if they are not finite."""
        scores = self._testbed.scorer.score(trainee)
        if not np.isfinite([scores.loss, scores.divergence, scores.agreement]).all():
            return None
        return SurrogateScores(scores.loss.tolist(), scores.divergence.tolist(), scores.agreement.tolist())

    def _divergence(self, point: SurrogateScores) -> float:
        return float(sum(point.divergence) / self._testbed.scorer.tokens.sum())

    def _has_weights(self, key: str) -> bool:
        return bool(self._hardware.world.broadcast(self._weights_file(key).exists()))

    def _weights_file(self, key: str) -> Path:
        return (self._cache / "weights").keyed(key).path.with_suffix(".safetensors")


def _extended(surrogate: Surrogate, run: _StageRun, flops: float, note: str) -> Surrogate:
    """After a later stage. That may use every query, so it moves the curve's last point alone."""
    return replace(
        surrogate,
        curve=[*surrogate.curve[:-1], functools.reduce(_closer, run.points, surrogate.curve[-1])],
        flops=[*surrogate.flops[:-1], surrogate.flops[-1] + flops],
        learning_rate=surrogate.learning_rate or run.rate,
        unstable=surrogate.unstable or run.unstable,
        notes=(*surrogate.notes, note) if note else surrogate.notes,
    )


def _closer(first: SurrogateScores, second: SurrogateScores) -> SurrogateScores:
    return min(first, second, key=lambda point: sum(point.divergence))


def _padded(values: list[Value], count: int) -> list[Value]:
    """With its last value repeated up to `count`. An empty list stays empty."""
    return values + values[-1:] * (count - len(values))


def _asking(oracle: Oracle, queries: Sequence[Example]) -> tuple[Oracle, Sequence[int]]:
    """An oracle that answers these queries, and their rows in it. The usual queries are not asked twice."""
    usual = {query: row for row, query in enumerate(oracle.queries)}
    if all(query in usual for query in queries):
        return oracle, [usual[query] for query in queries]
    return oracle.asking(queries), range(len(queries))


@dataclass(frozen=True)
class _Pilot:
    trainer: SurrogateTrainer
    training: Training
    stage: Stage
    rate: float

    def losses(self, queries: Sequence[Example]) -> list[float]:
        objective, trainee, rows = self._prepare(queries)
        return [mean_loss(trainee, objective, [row]) for row in rows]

    def loss_after(self, queries: Sequence[Example], check: Sequence[Example]) -> float:
        objective, trainee, rows = self._prepare([*queries, *check])
        schedule = QuerySchedule(objective.rows, self.trainer._method)
        steps = schedule.steps(rows[: len(queries)], "pilot", self.stage.passes(self.training.start))
        try:
            self.trainer._trainer(trainee, objective, self.stage, steps, self.rate / FACTOR).run_to(len(steps))
        except DivergedError:
            return math.inf
        return mean_loss(trainee, objective, rows[len(queries) :])

    def _prepare(self, queries: Sequence[Example]) -> tuple[Objective, Trainee, Sequence[int]]:
        oracle, rows = _asking(self.training.oracle, queries)
        objective, trainee = self.trainer._prepare(oracle, self.training.start, self.stage, self.training.seed)
        return objective, trainee, rows


@dataclass(frozen=True, eq=False)
class _TrainedWeights:
    """A model with the parameters that a file holds put in, a part at a time."""

    start: StitchedModel
    path: Path

    @property
    def architecture(self) -> Architecture:
        return self.start.shell.architecture

    @property
    def model(self) -> StitchedModel:
        return StitchedModel(self, tuple(None if weights is None else self for weights in self.start.layers))

    def shell(self) -> Network:
        return self._filled(self.start.shell.shell(), "")

    def layer(self, index: int) -> nn.Module:
        weights = self.start.layers[index]
        assert weights is not None
        return self._filled(weights.layer(index), f"{self.architecture.layers_path}.{index}.")

    def _filled(self, part: nn.Module, prefix: str) -> nn.Module:
        with open_tensors(self.path) as file:
            names = set(file.keys())
            for name, parameter in part.named_parameters(prefix.rstrip(".")):
                if name in names and not parameter.is_meta:
                    parameter.data = file.get_tensor(name).to(parameter.dtype, copy=True)
        return part
