"""Training one copier's replicas, and scoring them on the way."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from holdback.attacks.interface import Approach
from holdback.attacks.measures import MATCHES_VICTIM
from holdback.evaluation import lm_eval as benchmarks
from holdback.evaluation.course import Course
from holdback.evaluation.finishing import Finisher
from holdback.evaluation.oracle import Oracle
from holdback.model.scoring import RowScores
from holdback.results.copying import Method
from holdback.run.cache import Cache
from holdback.run.progress import Advance, Progress
from holdback.training.fidelity import FidelityScorer
from holdback.training.rate_search import FACTOR, search_rate
from holdback.training.trainee import Hardware, Trainee
from holdback.training.trainer import DivergedError, Trainer, mean_loss

_MOST_TRIES = 3
_SETBACK = 1.1
"""A replica that ends this many times further from the victim than it once was has been trained too hard."""


@dataclass(frozen=True)
class Replica:
    curve: Sequence[RowScores]
    """At each mark of the course, the best so far. Empty if the replica could not even be scored."""
    learning_rate: float | None
    """None if there was nothing to train."""
    unstable: bool
    benchmarks: benchmarks.RowScores | None
    saved: str | None


@dataclass(frozen=True)
class Workshop:
    method: Method
    seeds: Sequence[int]
    course: Course
    hardware: Hardware
    oracle: Oracle
    examiner: FidelityScorer
    finisher: Finisher
    store: Cache
    progress: Progress

    def replicas(self, name: str, label: str, approach: Callable[[int], Approach], nudge: int = 0) -> list[Replica]:
        """One per seed. `name` is where their work is stored. `nudge` takes the next lower or higher rate."""
        rate = (self.method.learning_rate or self._search(name, label, approach(self.seeds[0]))) * FACTOR**nudge
        name += {-1: "-slower", 0: "", 1: "-faster"}[nudge]
        return [self._replica(f"{name}-seed-{seed}", label, approach(seed), seed, rate) for seed in self.seeds]

    def _search(self, name: str, label: str, approach: Approach) -> float:
        steps, check = self.course.probe(approach.passes)
        first = approach.first_rate * min(1, math.sqrt(512 / approach.stitched.shell.architecture.width))
        if not steps or approach.trained == ():
            return first

        def probe(rate: float) -> float:
            self.oracle.prepare(approach.objective, self.progress)
            trainee = Trainee.of(approach.stitched, approach.trained, self.hardware)
            with self.progress.bar(f"{label}: trying the learning rate {rate:.1g}", len(steps)) as advance:
                try:
                    Trainer(trainee, approach.objective, steps, self.course.schedule(rate)).run_to(len(steps), advance)
                except DivergedError:
                    return math.inf
            return mean_loss(trainee, approach.objective, check)

        return search_rate(first, lambda rate: self.store.once(f"{name}-probe-{rate:.3g}", float, lambda: probe(rate)))

    def _replica(self, name: str, label: str, approach: Approach, seed: int, rate: float) -> Replica:
        tries = 1 if self.method.learning_rate else _MOST_TRIES
        for number in range(tries):
            last = number == tries - 1
            train = functools.partial(self._train, name, label, approach, seed, rate / FACTOR**number, last)
            stored = self.store.once(f"{name}-try-{number}", dict[str, Any], train)
            (self.store / f"checkpoints/{name}").drop()
            if not stored["unstable"] or not stored["points"]:
                break
        points = [RowScores(*map(np.array, point)) for point in stored["points"]]
        best = list(itertools.accumulate(points, lambda *pair: min(pair, key=lambda point: point.divergence.sum())))
        curve = best + best[-1:] * (len(self.course.marks) - len(best))
        return Replica(curve, stored["rate"], stored["unstable"], stored["benchmarks"], stored["saved"])

    def _train(self, name: str, label: str, approach: Approach, seed: int, rate: float, last: bool) -> dict[str, Any]:
        trainee = Trainee.of(approach.stitched, approach.trained, self.hardware)
        points = self._point(trainee)
        trains = bool(points and trainee.trained and self._divergence(points[0]) >= MATCHES_VICTIM)
        if trains:
            self.oracle.prepare(approach.objective, self.progress)
            stages = self.course.stages(seed, approach.passes)
            steps = [step for stage in stages for step in stage]
            folder = self.store.path / f"checkpoints/{name}/{rate:.3g}"
            trainer = Trainer(trainee, approach.objective, steps, self.course.schedule(rate), folder)
            with self.progress.bar(f"{label}: training at {rate:.1g}, seed {seed}", len(steps)) as advance:
                self._follow(trainer, trainee, list(itertools.accumulate(map(len, stages))), advance)
            points += trainer.notes
            del trainer
        whole = bool(points) and (not trains or len(points) == len(self.course.marks))
        divergences = [self._divergence(point) for point in points]
        unstable = not whole or divergences[-1] > _SETBACK * min(divergences) + MATCHES_VICTIM
        outcome = {"points": points, "rate": rate if trains else None, "unstable": unstable}
        if whole and (last or not unstable):
            return outcome | self.finisher.finish(name, label, approach.stitched, trainee)
        return outcome | {"benchmarks": None, "saved": None}

    def _follow(self, trainer: Trainer, trainee: Trainee, stops: Sequence[int], advance: Advance) -> None:
        advance(trainer.done)
        for stop in stops[len(trainer.notes) :]:
            try:
                trainer.run_to(stop, advance)
            except DivergedError:
                return
            if not (point := self._point(trainee)):
                return
            trainer.notes += point

    def _point(self, trainee: Trainee) -> list[Any]:
        """The replica's scores as JSON, in a list that is empty if they are not finite."""
        point = self.hardware.world.broadcast([values.tolist() for values in astuple(self.examiner.score(trainee))])
        return [point] if np.isfinite(point).all() else []

    def _divergence(self, point: Any) -> float:
        return float(RowScores(*map(np.array, point)).divergence.sum() / self.examiner.tokens.sum())
