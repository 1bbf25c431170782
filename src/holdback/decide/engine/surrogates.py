"""Training a surrogate through its stages, and scoring it on the way."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import nn

from holdback.attacks.attack import ChosenQueries, QueryBudget, Stage
from holdback.attacks.measures import MATCHES_VICTIM
from holdback.attacks.oracle import Oracle
from holdback.core.cache import Cache
from holdback.core.tensor_files import open_tensors, write_tensors
from holdback.data import Example
from holdback.decide.engine.inspection import Inspection
from holdback.decide.engine.queries import QuerySchedule, count_tokens
from holdback.decide.engine.testbed import Testbed
from holdback.decide.verify.result import Method
from holdback.defences.defence import Defence
from holdback.model.adapters import Lora
from holdback.model.architecture import Architecture
from holdback.model.internals import Network
from holdback.model.stitching import StitchedModel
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

_MAX_TRIES = 3
_SETBACK = 1.1
"""A surrogate that ends this many times further from the victim than it once was has been trained too hard."""
_OUT_OF_FOCUS = 0.1
_UNINSPECTED = Inspection()

Scores = list[list[float]]
"""The loss, the divergence and the agreement, each summed over every scoring row."""
LOSS, DIVERGENCE, AGREEMENT = range(3)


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
    curve: list[Scores]
    """At each milestone, the best so far. Empty if the surrogate could not even be scored."""
    flops: list[float]
    learning_rate: float | None = None
    """That of the first stage. None if there was nothing to train."""
    unstable: bool = False
    notes: tuple[str, ...] = ()
    inspection: Inspection = _UNINSPECTED


@dataclass(frozen=True)
class _StageRun:
    points: list[Scores]
    """Before training, and after each leg that was finished."""
    trained: bool
    unstable: bool


class SurrogateTrainer:
    def __init__(self, testbed: Testbed, method: Method, schedule: QuerySchedule, cache: Cache) -> None:
        self._testbed, self._method, self._schedule, self._cache = testbed, method, schedule, cache
        self._hardware, self._progress = testbed.hardware, testbed.progress

    def train(self, training: Training, nudge: int = 0) -> Surrogate:
        """`nudge` takes the next lower or higher learning rate. Such a run confirms a "holds", so it is exact."""
        training = replace(training, exact=bool(nudge))
        name = f"{training.folder}/{training.name}{('', '-faster', '-slower')[nudge]}-seed-{training.seed}"
        return self._cache.once(name, Surrogate, lambda: self._train(training, name, nudge))

    def untrained(self, name: str, model: StitchedModel) -> Surrogate:
        def score() -> Surrogate:
            self._testbed.victim.parts.clear()
            points = self._score(Trainee.of(model, (), self._hardware))
            return Surrogate(points, [0.0] * len(points))

        return self._cache.once(f"untrained/{name}", Surrogate, score)

    def forget_weights(self) -> None:
        (self._cache / "weights").drop()

    def _train(self, training: Training, name: str, nudge: int) -> Surrogate:
        inspector, milestones = self._testbed.inspector, self._schedule.milestones
        inspected = inspector.has_work(training.defence)
        stages = [stage for stage in training.stages if stage.layers != ()]
        model = best = training.start
        surrogate = Surrogate([], []) if stages else self.untrained(name, model)
        key, asked = training.folder, 0
        for number, stage in enumerate(stages):
            stage_name = (stage.name if number == 0 else "") or f"{training.name}-{number}"
            key += f"/{stage_name}-{stage.share:g}-seed-{training.seed}" + "-exact" * training.exact
            oracle, passes = training.oracle, stage.passes(model)
            rate = self._learning_rate(training, model, stage, number) * FACTOR**nudge
            if number == 0:
                legs = self._schedule.legs(training.seed, passes, stage.share)
                spent = [each.trained_tokens for each in milestones[: len(legs) + 1]]
            else:
                chosen = self._choose(training, model, stage, rate, key, asked)
                surrogate = replace(
                    surrogate, notes=(*surrogate.notes, chosen.note) if chosen.note else surrogate.notes
                )
                oracle, rows = _asking(oracle, chosen.queries)
                schedule, epochs = QuerySchedule(oracle.rows, self._method), self._method.epochs
                legs = [schedule.steps(rows, f"{training.seed} stage {number}", passes * epochs)]
                spent = [epochs * count_tokens(chosen.queries)]
            asked = max(asked, self._schedule.rows_within(stage.share))
            needed = inspected or number + 1 < len(stages)
            run, rate = self._run_stably(replace(training, start=model, oracle=oracle), stage, legs, rate, key, needed)
            flops = [stage.flops_per_token(model) * tokens * run.trained for tokens in spent]
            surrogate = self._extended(surrogate, run, flops, rate) if number else self._begun(run, flops, rate)
            key += f"/{rate:.3g}"
            if not run.points or (run.trained and len(run.points) <= len(legs)):
                return surrogate
            if run.trained and needed:
                model = _TrainedWeights(model, self._weights_file(key)).model
                best = model if number == 0 or run.points[-1] == surrogate.curve[-1] else best
        if not stages and training.stages:
            surrogate = Surrogate(surrogate.curve * len(milestones), surrogate.flops * len(milestones))
        if not (inspected and surrogate.curve):
            return surrogate
        cache = (self._cache / "benchmarks").keyed(name)
        inspection = inspector.inspect(cache, name, training.label, best, training.defence, training.seed)
        return replace(surrogate, inspection=inspection)

    def _begun(self, run: _StageRun, flops: list[float], rate: float) -> Surrogate:
        curve = list(itertools.accumulate(run.points, _closer))
        count = len(self._schedule.milestones)
        curve, flops = (each + each[-1:] * (count - len(each)) for each in (curve, flops))  # type: ignore[assignment]
        return Surrogate(curve, flops, rate if run.trained else None, run.unstable)

    def _extended(self, surrogate: Surrogate, run: _StageRun, flops: list[float], rate: float) -> Surrogate:
        """A later stage may use every query, so it moves the curve's last point alone."""
        return replace(
            surrogate,
            curve=[*surrogate.curve[:-1], functools.reduce(_closer, run.points, surrogate.curve[-1])],
            flops=[*surrogate.flops[:-1], surrogate.flops[-1] + flops[-1]],
            learning_rate=surrogate.learning_rate or (rate if run.trained else None),
            unstable=surrogate.unstable or run.unstable,
        )

    def _learning_rate(self, training: Training, model: StitchedModel, stage: Stage, number: int) -> float:
        if self._method.learning_rate:
            return self._method.learning_rate
        stage = stage.rate_of or stage
        steps, check = self._schedule.probe(stage.passes(model))
        first = stage.learning_rate * min(1, math.sqrt(512 / model.shell.architecture.width))
        folder = self._cache / training.rates_folder / (stage.name or f"{training.name}-{number}")

        def probe(rate: float, rival: Probe) -> Probe:
            objective, trainee = self._prepare(training.oracle, model, stage, training.seed)
            trainer = self._trainer(trainee, objective, stage, steps, rate)
            with self._progress.bar(f"{training.label}: trying the learning rate {rate:.1g}", len(steps)) as advance:
                return Probe.of(trainer, len(steps), lambda: mean_loss(trainee, objective, check), rival, advance)

        if not steps:
            return first
        return search_with_probes(
            first, lambda rate, rival: folder.once(f"{rate:.3g}", Probe, lambda: probe(rate, rival))
        )

    def _choose(
        self, training: Training, model: StitchedModel, stage: Stage, rate: float, key: str, asked: int
    ) -> ChosenQueries:
        oracle = training.oracle
        allowed = oracle.queries[: max(asked, self._schedule.rows_within(stage.share))]
        if (choose := stage.choose) is None:
            return ChosenQueries(tuple(allowed), "")
        size = oracle.vocabulary_size if oracle.gives_logits else None
        budget = QueryBudget(allowed[:asked], allowed[asked:], size, training.seed)
        self._progress.note(f"{training.label}: choosing its queries")
        pilot = _Pilot(self, replace(training, start=model), stage, rate)
        chosen = self._cache.once(f"{key}/queries", ChosenQueries, lambda: choose(budget, pilot))
        if count_tokens(list({*chosen.queries, *budget.asked})) > count_tokens(allowed):
            raise PermissionError(f"The attack {training.name} chose more queries than its budget allows")
        return chosen

    def _run_stably(
        self, training: Training, stage: Stage, legs: list[list[Step]], rate: float, key: str, needed: bool
    ) -> tuple[_StageRun, float]:
        """With `needed`, the trained weights are left in a file. So are a boundary fit's, for attacks that go on."""
        for lowered in (rate / FACTOR**n for n in range(1 if self._method.learning_rate else _MAX_TRIES)):
            name = f"{key}/{lowered:.3g}"
            train = functools.partial(self._run, training, stage, legs, lowered, name, needed or not stage.reaches_head)
            run = self._cache.once(name, _StageRun, train)
            complete = run.trained and len(run.points) > len(legs)
            if needed and complete and not self._hardware.world.broadcast(self._weights_file(name).exists()):
                train()
            (self._cache / "checkpoints").keyed(name).drop()
            if not (run.unstable and run.points):
                break
        return run, lowered

    def _run(
        self, training: Training, stage: Stage, legs: list[list[Step]], rate: float, name: str, keep: bool
    ) -> _StageRun:
        objective, trainee = self._prepare(training.oracle, training.start, stage, training.seed)
        points = self._score(trainee)
        if not (points and trainee.trained and legs) or self._divergence(points[0]) < MATCHES_VICTIM:
            return _StageRun(points, False, not points)
        steps, folder = [step for leg in legs for step in leg], (self._cache / "checkpoints").keyed(name).path
        trainer = self._trainer(trainee, objective, stage, steps, rate, folder, exact=training.exact)
        with self._progress.bar(
            f"{training.label}: training at {rate:.1g}, seed {training.seed}", len(steps)
        ) as advance:
            advance(trainer.done)
            for stop in list(itertools.accumulate(map(len, legs)))[len(trainer.notes) :]:
                try:
                    trainer.run_to(stop, advance)
                except DivergedError:
                    break
                if not (point := self._score(trainee)):
                    break
                trainer.notes += point
        points += trainer.notes
        del trainer
        if len(points) <= len(legs):
            return _StageRun(points, True, True)
        if keep:
            if weights := trainee.gather():
                write_tensors(self._weights_file(name), weights)
            self._hardware.world.barrier()
        divergences = [self._divergence(point) for point in points]
        return _StageRun(points, True, divergences[-1] > _SETBACK * min(divergences) + MATCHES_VICTIM)

    def _prepare(self, oracle: Oracle, model: StitchedModel, stage: Stage, seed: int) -> tuple[Objective, Trainee]:
        objective, below = stage.loss(oracle), min(stage.layers or [0]) - 1
        shares_keys = getattr(model.shell.architecture.config.get_text_config(), "num_kv_shared_layers", 0)
        if below >= 0 and not shares_keys and (states := oracle.public_states(model, below)):
            objective = FromCachedStates(objective, below, states)
        # Training needs the room.
        self._testbed.victim.parts.clear()
        layers = range(len(model.layers)) if stage.layers is None else stage.layers
        lora = Lora([i for i in layers if model.layers[i]], stage.lora_rank, seed) if stage.lora_rank else None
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
        method, layer_of = self._method, trainee.architecture.layer_of
        slowed = trainee.trained if stage.focus and not method.learning_rate else ()
        scales = {name: _OUT_OF_FOCUS for name in slowed if layer_of(name) not in stage.focus}
        schedule = Schedule(rate, method.weight_decay, method.schedule)
        estimate = None if exact else self._estimate(objective)
        return Trainer(trainee, objective, steps, schedule, folder, rate_scales=scales, estimate=estimate)

    def _estimate(self, objective: Objective) -> Callable[[Step], Objective] | None:
        if isinstance(objective, FromCachedStates):
            inner = self._estimate(objective.objective)
            return None if inner is None else lambda step: replace(objective, objective=inner(step))
        if isinstance(objective, DistillationLoss) and is_worth_sampling(self._testbed.victim.architecture, objective):
            return VocabularySampler(objective)
        return None

    def _score(self, trainee: Trainee) -> list[Scores]:
        """In a list that is empty if they are not finite."""
        scores = self._testbed.scorer.score(trainee)
        point = [scores.loss.tolist(), scores.divergence.tolist(), scores.agreement.tolist()]
        return [point] if np.isfinite(point).all() else []

    def _divergence(self, point: Scores) -> float:
        return float(sum(point[DIVERGENCE]) / self._testbed.scorer.tokens.sum())

    def _weights_file(self, name: str) -> Path:
        return (self._cache / "weights").keyed(name).path.with_suffix(".safetensors")


def _closer(first: Scores, second: Scores) -> Scores:
    return min(first, second, key=lambda point: sum(point[DIVERGENCE]))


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
        return *self.trainer._prepare(oracle, self.training.start, self.stage, self.training.seed), rows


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
        return StitchedModel(self, tuple(weights and self for weights in self.start.layers))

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
