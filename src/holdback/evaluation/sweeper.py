"""One run of `sweep`: many sets of private layers, and whether the resilience score ranks them rightly."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from holdback.attacks.interface import PublicWeights
from holdback.evaluation.setting_up import open_study
from holdback.model.batches import Row
from holdback.model.check import not_finite
from holdback.model.opening import Model
from holdback.model.scoring import score_models, scored_tokens
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit
from holdback.results.copying import CopierResult
from holdback.results.layers import parse_layers
from holdback.results.sweep import Correlation, SweepResult, SweepTrial
from holdback.run.progress import Progress
from holdback.run.run import Run
from holdback.settings.verify import SweepSettings
from holdback.stats import correlations, ratio_over_seeds

_SCORE_SEEDS = 3


def run_sweep(settings: SweepSettings, run: Run) -> SweepResult:
    def choose_sets(victim: Model) -> list[PublicWeights]:
        depth = victim.architecture.depth
        ends = range(0, depth, settings.every)
        sets = [parse_layers(text, depth) for text in settings.private] or [
            tuple(range(0 if settings.prefixes else last, last + 1)) for last in ends
        ]
        return [PublicWeights(victim.weights, layers) for layers in dict.fromkeys(sets)]

    with open_study("sweep", settings, run, choose_sets, ("finetune",)) as opened:
        study, sets = opened.study, [published.private for published in opened.sets]
        scores = study.workshop.store.once(
            "scores",
            list[Any],
            lambda: _resilience(study.victim, sets, opened.texts.scoring, settings.seed, run.progress),
        )
        trials = [
            SweepTrial(**vars(study.trial(published)), score=score, score_stderr=stderr)
            for published, (score, stderr) in zip(opened.sets, scores, strict=True)
        ]
        return SweepResult(**opened.fields, sets=tuple(trials), correlations=tuple(correlate(trials)))


def _resilience(
    victim: Model, sets: Sequence[tuple[int, ...]], rows: Sequence[Row], seed: int, progress: Progress
) -> list[tuple[float, ...]]:
    whole, draws = (
        StitchedModel.whole(victim.weights),
        [RandomInit(victim.architecture, seed + n) for n in range(_SCORE_SEEDS)],
    )
    stitched_models = [whole.replacing(layers, fresh) for fresh in draws for layers in sets]
    with progress.bar("Scoring each set with random layers", len(stitched_models) * len(rows)) as advance:
        scores = score_models(stitched_models, rows, victim.parts, advance=advance)
    losses = np.array([[scores[whole.replacing(layers, fresh)].loss for fresh in draws] for layers in sets])
    if not np.isfinite(losses).all():
        raise not_finite("the model with random layers", victim.architecture.dtype)
    return [astuple(ratio_over_seeds(each, scored_tokens(rows)))[:2] for each in losses]


def correlate(trials: Sequence[SweepTrial]) -> Iterator[Correlation]:
    pairs: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for trial in trials:
        for copier in trial.copiers:
            for measure, value in _measures(copier).items():
                if value is not None:
                    pairs.setdefault((copier.name, measure), []).append((trial.score, value))
    for (name, measure), points in pairs.items():
        spearman, pearson = correlations(points) or (None, None)
        yield Correlation(copier=name, measure=measure, sets=len(points), spearman=spearman, pearson=pearson)


def _measures(copier: CopierResult) -> dict[str, float | None]:
    if copier.benchmarks is None:
        return {"recovery": copier.recovery}
    groups = {group.name: group.arr for group in copier.benchmarks.groups}
    return {"recovery": copier.recovery, "ARR": copier.benchmarks.arr, **groups}
