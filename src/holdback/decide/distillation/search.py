"""The best student of some answers: a search over how it is trained. Each try begins at the student's start."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from holdback.core.cache import Cache
from holdback.core.progress import Progress
from holdback.core.stats import Floats
from holdback.decide.distillation.answers import Answer
from holdback.decide.distillation.measures import Measure
from holdback.decide.distillation.result import Recipe
from holdback.decide.distillation.student import Student, cheaper_objective, objective_for
from holdback.model.adapters import Lora
from holdback.model.stitching import StitchedModel
from holdback.training.schedule import Schedule, steps_by_tokens
from holdback.training.trainee import Hardware, Trainee
from holdback.training.trainer import FACTOR, DivergedError, Trainer

LORA_RANK = 16
_LARGE_LORA_RANK = 128
_LORA_RATE = 3e-3
_RATE_BY_RANK = {LORA_RANK: 1, _LARGE_LORA_RANK: 1 / 3, 0: 1 / 9}
"""About how the best learning rates compare. Rank 0 is the whole model."""
_MOST_PASSES = 32
_MOST_MOVES = 6
"""In one direction."""
_WORTHWHILE_GAIN = 0.005
"""A try must close this much more of the start's gap for the search to go on in its direction."""
FEWEST_BATCH_TOKENS = 128
STEPS_IN_A_PASS = 256


def first_recipe(student: Student, passes: int) -> Recipe:
    rate = _LORA_RATE * min(1, math.sqrt(512 / student.weights.architecture.width))
    return Recipe(lora_rank=LORA_RANK, learning_rate=float(f"{rate:.3g}"), passes=passes)


@dataclass(frozen=True)
class Try:
    recipe: Recipe
    gaps: Floats | None
    """For each scoring row. None if the training diverged."""

    @property
    def gap(self) -> float:
        return math.inf if self.gaps is None else float(self.gaps.sum())


@dataclass(frozen=True, kw_only=True)
class Tutor:
    """Trains one student, and scores it by one measure."""

    student: Student
    measure: Measure
    hardware: Hardware
    cache: Cache
    progress: Progress
    seed: int
    samples_vocabulary: bool = False

    def start_gaps(self) -> Floats:
        def score() -> list[float]:
            trainee = Trainee.of(StitchedModel.whole(self.student.weights), (), self.hardware)
            return [float(gap) for gap in self.measure.gaps(trainee)]

        return np.array(self.cache.once("start", list[float], score))

    def attempt(self, answers: Sequence[Answer], tokens: int, recipe: Recipe) -> Try:
        """`tokens` is the quota that gave these answers."""

        def train_and_score() -> list[float]:
            with suppress(DivergedError):
                gaps = self.measure.gaps(self.train(answers, tokens, recipe))
                if np.isfinite(gaps).all():
                    return [float(gap) for gap in gaps]
            return []

        gaps = self._folder(tokens, recipe).once("gaps", list[float], train_and_score)
        self.forget_checkpoints(tokens, recipe)
        return Try(recipe, np.array(gaps) if gaps else None)

    def forget_checkpoints(self, tokens: int, recipe: Recipe) -> None:
        (self._folder(tokens, recipe) / "checkpoints").drop()

    def _folder(self, tokens: int, recipe: Recipe) -> Cache:
        # A rate that the search reaches by two routes differs only by rounding.
        return self.cache.keyed(tokens, recipe.lora_rank, f"{recipe.learning_rate:.6g}", recipe.passes)

    def train(self, answers: Sequence[Answer], tokens: int, recipe: Recipe) -> Trainee:
        """It goes on from its last checkpoint. Raises `DivergedError`."""
        model = StitchedModel.whole(self.student.weights)
        self.student.model.parts.clear()
        if recipe.lora_rank:
            layers = range(len(model.layers))
            trainee = Trainee.of(model, layers, self.hardware, Lora(layers, recipe.lora_rank, self.seed))
        else:
            trainee = Trainee.of(model, None, self.hardware)

        objective = objective_for(answers)
        # Small batches learn most from few tokens, and large ones keep many tokens quick.
        batch_tokens = max(FEWEST_BATCH_TOKENS, tokens // STEPS_IN_A_PASS)
        steps = []
        for number in range(recipe.passes):
            steps += steps_by_tokens(objective.rows, range(len(answers)), batch_tokens, f"{self.seed} {number}")
        checkpoints = self._folder(tokens, recipe) / "checkpoints"
        estimate = cheaper_objective(trainee, answers) if self.samples_vocabulary else None
        trainer = Trainer(
            trainee, objective, steps, Schedule(recipe.learning_rate), checkpoints.path, estimate=estimate
        )
        what = "a LoRA" if recipe.lora_rank else "the whole student"
        label = f"Training {what} on {tokens:,} tokens, {recipe.passes}× at {recipe.learning_rate:.1g}"
        with self.progress.bar(label, len(steps)) as advance:
            advance(trainer.done)
            trainer.run_to(len(steps), advance)
        return trainee


class Search:
    """From one recipe, it goes in each direction for as long as that helps."""

    def __init__(self, tutor: Tutor, answers: Sequence[Answer], tokens: int, first: Recipe) -> None:
        self._tutor = tutor
        self._answers = answers
        self._tokens = tokens
        self._start_gap = float(tutor.start_gaps().sum())
        self.best = tutor.attempt(answers, tokens, first)

    @property
    def beats_start(self) -> bool:
        return self.best.gap < self._start_gap

    def vary_rate(self) -> None:
        self.best = self._with_best_rate(self.best)

    def vary_passes(self) -> None:
        before = self.best
        self.best = self._follow(self.best, _more_passes(self.best.recipe))
        if self.best is before:
            self.best = self._follow(self.best, _fewer_passes(self.best.recipe))

    def vary_trained_part(self, *, whole_fits: bool) -> None:
        """Try the whole model, or else a large LoRA, in place of a small LoRA, or the reverse, at its own best rate."""
        recipe = self.best.recipe
        rank = LORA_RANK
        if recipe.lora_rank == LORA_RANK:
            rank = 0 if whole_fits else _LARGE_LORA_RANK
        other = _scaled(replace(recipe, lora_rank=rank), _RATE_BY_RANK[rank] / _RATE_BY_RANK[recipe.lora_rank])
        rival = self._with_best_rate(self._tutor.attempt(self._answers, self._tokens, other))
        self.best = min(self.best, rival, key=lambda each: each.gap)

    def _with_best_rate(self, best: Try) -> Try:
        slower = self._follow(best, _rates(best.recipe, 1 / FACTOR))
        if self._is_worthwhile(slower, best):
            return slower
        return min(slower, self._follow(best, _rates(best.recipe, FACTOR)), key=lambda each: each.gap)

    def _is_worthwhile(self, attempt: Try, best: Try) -> bool:
        return attempt.gap < best.gap - _WORTHWHILE_GAIN * self._start_gap

    def _follow(self, best: Try, recipes: Iterator[Recipe]) -> Try:
        for recipe in recipes:
            attempt = self._tutor.attempt(self._answers, self._tokens, recipe)
            # Two rates that both do harm say nothing of a lower one.
            is_slower = recipe.learning_rate < best.recipe.learning_rate
            both_failed = is_slower and min(attempt.gap, best.gap) >= self._start_gap
            is_worthwhile = self._is_worthwhile(attempt, best)
            best = min(best, attempt, key=lambda each: each.gap)
            if not is_worthwhile and not both_failed:
                break
        return best


def _scaled(recipe: Recipe, factor: float) -> Recipe:
    return replace(recipe, learning_rate=recipe.learning_rate * factor)


def _rates(recipe: Recipe, factor: float) -> Iterator[Recipe]:
    return (_scaled(recipe, factor**move) for move in range(1, _MOST_MOVES + 1))


def _more_passes(recipe: Recipe) -> Iterator[Recipe]:
    while recipe.passes < _MOST_PASSES:
        recipe = replace(recipe, passes=2 * recipe.passes)
        yield recipe


def _fewer_passes(recipe: Recipe) -> Iterator[Recipe]:
    while recipe.passes > 1:
        recipe = replace(recipe, passes=recipe.passes // 2)
        yield recipe
